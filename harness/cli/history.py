import argparse
from pathlib import Path

from torchconform.reports.analysis.history import collect
from torchconform.reports.render.history_page import write_history
from torchconform.reports.storage import distinct_files, load_results, run_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results", type=Path, nargs="+", metavar="RESULTS", help="a results.json or its folder; one per run"
    )
    parser.add_argument("--report", type=Path, required=True, metavar="DIR", help="where to write index.html")


def main(arguments: argparse.Namespace) -> int:
    files = distinct_files(arguments.results)
    history = collect(map(load_results, files), list(map(run_name, files)))
    page = write_history(history, arguments.report)
    print(f"{history.verdict}.\nReport: {page}")
    return 0
