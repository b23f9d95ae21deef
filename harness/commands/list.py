import argparse
import contextlib

from torchconform.options import DEFAULT_TIMEOUT, add_own_cases, all_case_files
from torchconform.selection import Selection, add_filters
from torchconform.server import RemoteRunner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser.add_argument)
    add_own_cases(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    files = all_case_files(arguments.cases)
    with contextlib.closing(RemoteRunner(selection, DEFAULT_TIMEOUT)) as runner:
        runner.ask("check_selection")
        plan = runner.ask("plan", files)
    print("\n".join(sorted(str(cell) for cell, _ in plan)), flush=True)
    return 0
