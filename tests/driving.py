"""Running torchconform as its users do."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

from packaging.version import Version

from torchconform.engine.engine import Engine
from torchconform.plan.options import Isolation, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.storage import load_results

ONE_CELL = ["--case=linear.plain", "--mode=eager", "--dtype=float32"]


def torch_is_at_least(release):
    return Version(importlib.metadata.version("torch")).release >= Version(release).release


def python(*arguments, cwd, **variables):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)


def torchconform(*arguments, cwd, **variables):
    return python("-m", "torchconform", *arguments, cwd=cwd, **variables)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def block(start, page="your-own-subclass.md"):
    """The code in a guide that begins so."""
    guide = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.search(rf"```\w*\n({re.escape(start)}.*?)```", guide, re.DOTALL)[1]


def outcomes(folder):
    """By cell id, from a report or from the folder in which a run left the default one."""
    report = folder / "conformance-report"
    return {str(cell.id): cell.outcome for cell in load_results(report if report.exists() else folder).cells}


class Judged:
    """One engine for many cells, which saves importing torch for each."""

    def __init__(self, engine, own_cases):
        self.engine = engine
        plan = Plan.of(engine.selection, engine, all_case_files(own_cases))
        self.cases = {str(cell): (cell, plan.cells[cell]) for cell in plan.in_order()}

    def __call__(self, cell_id):
        return self.engine.judge(*self.cases[cell_id])

    def script(self, result):
        return self.engine.repro(self.cases[str(result.id)][1], result).script


@contextlib.contextmanager
def judging(folder, isolation=Isolation(), own_cases=(), **filters):  # noqa: B008
    """Subjects are imported from the folder."""
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        engine = Engine(Selection.of(**filters), isolation)
    with contextlib.closing(engine):
        yield Judged(engine, list(own_cases))
