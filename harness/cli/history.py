import argparse
from pathlib import Path

from torchconform.reports.analysis.history import collect
from torchconform.reports.render.history_page import write_history
from torchconform.reports.storage import distinct_files, load_results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, nargs="+", metavar="RESULTS", help="a results.json or its folder; one per run"
    )
    parser.add_argument("--report", type=Path, required=True, metavar="DIR", help="where to write index.html")


def main(arguments: argparse.Namespace) -> int:
    history = collect(map(load_results, distinct_files(arguments.results)))
    page = write_history(history, arguments.report)
    print(f"{history.verdict}.\nReport: {page}")
    return 0
