import argparse
from pathlib import Path

from torchconform.reports.analysis.diff import compare
from torchconform.reports.render.diff_page import write_diff
from torchconform.reports.render.diff_text import to_text
from torchconform.reports.storage import load_results, run_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD", help="a results.json, or the folder that holds it")
    parser.add_argument("new", type=Path, metavar="NEW", help="the same, for the later run")
    parser.add_argument("--report", type=Path, metavar="DIR", help="also write index.html and summary.md here")


def main(arguments: argparse.Namespace) -> int:
    diff = compare(load_results(arguments.old), load_results(arguments.new))
    diff.names = run_name(arguments.old), run_name(arguments.new)
    page = write_diff(diff, arguments.report) if arguments.report else None
    print(to_text(diff))
    if page:
        print(f"Report: {page}")
    return int(diff.regressed)
