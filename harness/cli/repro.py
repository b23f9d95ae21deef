import argparse
import contextlib
import sys

from torchconform.engine.engine import Engine
from torchconform.plan.options import Isolation, add_own_cases, add_promise, add_timeout, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.analysis.command_lines import command_line
from torchconform.reports.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL_ID")
    add_own_cases(parser.add_argument)
    add_promise(parser.add_argument)
    add_timeout(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.of(cell=[arguments.cell], use=arguments.use)
    files = all_case_files(arguments.cases)
    with contextlib.closing(Engine(selection, Isolation.from_options(arguments))) as engine:
        ((cell, case),) = Plan.of(selection, engine, files).cells.items()
        result = engine.judge(cell, case)
        if result.outcome == "not_run":
            raise UsageError(f"{cell} cannot run here: {result.message}")
        script, fails = engine.repro(case, result)
    print(script.rstrip())
    if not result.failed:
        print(f"torchconform: here this cell is {result.outcome}, and does not fail", file=sys.stderr)
    elif not fails:
        advice = f"`{command_line('debug', result)}` runs the cell itself"
        print(f"torchconform: this script was run, and does not fail as the cell does: {advice}", file=sys.stderr)
    return 0
