"""Running torchconform as its users do."""

import contextlib
import subprocess
import sys
from unittest import mock

from torchconform.options import all_case_files
from torchconform.selection import Selection
from torchconform.server import private_runner


def python(*arguments, cwd, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=900, **options)


def torchconform(*arguments, cwd, **options):
    return python("-m", "torchconform", *arguments, cwd=cwd, **options)


class Judged:
    """One runner for many cells, which saves importing torch for each."""

    def __init__(self, runner):
        self.runner = runner
        self.cases = {str(cell): (cell, case) for cell, case in runner.ask("plan", all_case_files([]))}

    def __call__(self, cell_id):
        return self.runner.ask("judge", *self.cases[cell_id])

    def script(self, result):
        return self.runner.ask("script", self.cases[str(result.id)][1], result)


@contextlib.contextmanager
def judging(folder, timeout=300, **filters):
    """Subjects are imported from the folder."""
    with contextlib.ExitStack() as stack:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            runner = stack.enter_context(private_runner(Selection.of(**filters), timeout))
        yield Judged(runner)
