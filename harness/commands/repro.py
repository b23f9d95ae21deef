import argparse
import sys

from torchconform.options import add_own_cases, add_timeout, all_case_files
from torchconform.reports.errors import UsageError
from torchconform.selection import Selection
from torchconform.server import private_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL_ID")
    add_own_cases(parser.add_argument)
    add_timeout(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.of(cell=[arguments.cell])
    with private_runner(selection, arguments.cell_timeout) as runner:
        ((cell, case),) = runner.ask("plan", all_case_files(arguments.cases))
        result = runner.ask("judge", cell, case)
        if result.outcome == "not_run":
            raise UsageError(f"{cell} cannot run here: {result.message}")
        print(runner.ask("script", case, result).rstrip())
    if not result.failed:
        print(f"torchconform: here this cell is {result.outcome}, and does not fail", file=sys.stderr)
    return 0
