"""What the terminal shows while cells run: each new finding, and how much is left."""

import time
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from torchconform.plan.catalog import Case
from torchconform.plan.selection import Offer
from torchconform.reports.analysis import findings
from torchconform.reports.format.results import CellId, CellResult
from torchconform.reports.text import one_line, plural

# About how long a cell takes in each mode, in eager cells. Inductor's come last, so a count of cells would mislead.
_COSTS = {"eager": 1, "dynamo": 2, "aot_eager": 3, "export": 4, "aoti": 50}
_COST_OF_INDUCTOR = 6
# A case with ranks trains a model. A subject with ranks makes each case slower.
_COST_OF_A_MODEL, _SLOWDOWN_OF_RANKS = 16, 6
# Where there is no terminal, as in CI, a line is printed this often.
_SECONDS_BETWEEN_LINES = 15


def _cost(cell: CellId, case: Case, offer: Offer) -> int:
    slowdown = _SLOWDOWN_OF_RANKS if offer.subjects[cell.subject].ranks > 1 else 1
    return _COSTS.get(cell.mode, _COST_OF_INDUCTOR) * slowdown + _COST_OF_A_MODEL * (case.settings.ranks > 1)


class RunProgress:
    def __init__(self, cells: Mapping[CellId, Case], offer: Offer, is_shown: bool) -> None:
        self._costs = {cell: _cost(cell, case, offer) for cell, case in cells.items()}
        self._total, self._spent, self._done = sum(self._costs.values()), 0, 0
        self._found: set[object] = set()
        self._started = self._last_line = time.monotonic()
        # A subject's text stays text.
        self._console = Console(
            markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_shown, force_jupyter=False
        )
        columns = BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=self._total)

    def __enter__(self) -> RunProgress:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def add(self, cell: CellResult) -> None:
        self._done, self._spent = self._done + 1, self._spent + self._costs[cell.id]
        if cell.failed and not cell.expected and findings.key(cell) not in self._found:
            self._found.add(findings.key(cell))
            self._console.print(one_line(f"Found in {cell.id}: {findings.title(cell)}", 400))
        now = time.monotonic()
        seconds = (now - self._started) * (self._total / self._spent - 1)
        left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        counts = f"{self._done:,} of {plural(len(self._costs), 'cell')}, {plural(len(self._found), 'finding')}"
        text = f"{counts}, about {left} left"
        self._bar.update(self._task, completed=self._spent, description=text)
        if not self._console.is_terminal and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._console.print(text)
            self._last_line = now
