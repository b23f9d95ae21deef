import argparse

from torchconform.options import DEFAULT_TIMEOUT, add_own_cases, all_case_files
from torchconform.selection import Selection, add_filters
from torchconform.server import private_runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser.add_argument)
    add_own_cases(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    files = all_case_files(arguments.cases)
    with private_runner(selection, DEFAULT_TIMEOUT, will_judge=False) as runner:
        plan = runner.ask("plan", files)
    print("\n".join(sorted(str(cell) for cell, _ in plan)), flush=True)
    return 0
