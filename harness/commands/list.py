import argparse
import contextlib
from dataclasses import replace

from torchconform.catalog import Case
from torchconform.options import DEFAULT_TIMEOUT, add_own_cases, all_case_files
from torchconform.selection import Selection, add_filters
from torchconform.server import RemoteRunner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser.add_argument)
    add_own_cases(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    files = all_case_files(arguments.cases)
    # Listing compiles nothing, so it needs no C++ compiler.
    modes = tuple(mode for mode in selection.modes if mode != "inductor")
    with contextlib.closing(RemoteRunner(replace(selection, modes=modes), DEFAULT_TIMEOUT)) as runner:
        runner.ask("prepare")
        offer = runner.ask("offer")
        cases: list[Case] = [
            case for file in files if selection.may_want(file) for case in runner.ask("cases", file)
        ]
    cells = [cell for case in cases for cell in selection.cells_of(case, offer)]
    print("\n".join(map(str, sorted(selection.arrange(cells, cases, files)))), flush=True)
    return 0
