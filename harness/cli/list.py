import argparse
import ast
import contextlib
from pathlib import Path

from torchconform.engine.engine import Engine
from torchconform.plan.catalog import topic_of
from torchconform.plan.options import Isolation, add_own_cases, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection, add_filters
from torchconform.published import BUILT_IN, description
from torchconform.reports.errors import UsageError
from torchconform.reports.format.uses import USES
from torchconform.reports.text import headline, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=["cells", "subjects", "topics", "uses"], default="cells")
    add_filters(parser.add_argument)
    add_own_cases(parser.add_argument)


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    files = all_case_files(arguments.cases)
    if arguments.what != "cells":
        lines = _descriptions(arguments.what, files)
        print("\n".join(printable(f"{name:<{max(map(len, lines))}}  {text}").rstrip() for name, text in lines.items()))
        return 0
    with contextlib.closing(Engine(selection, Isolation(), will_judge=False)) as engine:
        plan = Plan.of(selection, engine, files)
        if problems := engine.setup.problems:
            raise UsageError(problems[0])
    print("\n".join(sorted(map(str, plan.this_shard()))), flush=True)
    return 0


def _descriptions(what: str, files: list[Path]) -> dict[str, str]:
    if what == "subjects":
        return {name: description(subject) for name, subject in BUILT_IN.items()}
    if what == "uses":
        return {name: f"The weight can {meaning}." for name, meaning in USES.items()}
    return {topic_of(file): _first_line(file) for file in files}


def _first_line(file: Path) -> str:
    try:
        return headline(ast.get_docstring(ast.parse(file.read_bytes())) or "")
    except SyntaxError as error:
        raise UsageError(f"cannot read the cases in {file}: {error}") from error
