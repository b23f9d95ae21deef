import argparse
import contextlib

from torchconform.engine.engine import Engine
from torchconform.plan.options import Isolation, add_own_cases, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection, add_filters
from torchconform.reports.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser.add_argument)
    add_own_cases(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    files = all_case_files(arguments.cases)
    with contextlib.closing(Engine(selection, Isolation(), will_judge=False)) as engine:
        plan = Plan.of(selection, engine, files)
        if problems := engine.setup.problems:
            raise UsageError(problems[0])
    print("\n".join(sorted(map(str, plan.this_shard()))), flush=True)
    return 0
