"""Gathering a run's results, and ending it with a report. The command line and the pytest plugin share this."""

import importlib
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

from torchconform.plan import expectations
from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.format.environment import identity
from torchconform.reports.format.results import CellId, CellResult, Results
from torchconform.reports.render.terminal import MAX_ITEMS, summary


class Ledger:
    def __init__(self, shard: str = "") -> None:
        self.results = Results({}, [], started=datetime.now(UTC).isoformat(timespec="seconds"), shard=shard)
        # What the terminal ends with.
        self.closing_words = ""
        # How many cells should come, and whether the rest were given up on purpose.
        self.planned, self.was_stopped = 0, False
        self.cells: dict[CellId, CellResult] = {}
        self._clock = time.monotonic()
        # The report needs pandas, which can load while the cells run.
        self._loading = threading.Thread(target=importlib.import_module, args=["torchconform.reports.analysis.tables"])

    def __len__(self) -> int:
        return len(self.cells)

    def describe_run(self, environment: dict[str, str], problems: list[str]) -> None:
        """Each of xdist's workers says this, and one on another machine may have other versions."""
        earlier = identity(self.results.environment) if self.results.environment else {}
        problems = problems + [
            f"The workers differ: the {name} is {earlier[name]} on one and {value} on another."
            for name, value in identity(environment).items()
            if earlier.get(name, value) != value
        ]
        self.results.environment = environment | self.results.environment
        self.results.problems += [text for text in problems if text not in self.results.problems]

    def add(self, cell: CellResult, is_rerun: bool = False) -> None:
        """A cell can come twice. A rerun replaces the earlier result. Between workers, a failure stands."""
        if self._loading.ident is None:
            self._loading.start()
        if earlier := self.cells.get(cell.id):
            if is_rerun:
                cell.flaky = cell.flaky or (earlier.failed and not cell.failed)
            elif (earlier.unexpected, earlier.failed) >= (cell.unexpected, cell.failed):
                return
        self.cells[cell.id] = cell

    def settle(self) -> Results:
        """The results of the cells that have come so far."""
        results = self.results
        results.cells = [self.cells[cell] for cell in sorted(self.cells)]
        results.uses = [] if results.shard else judge_uses(results.cells)
        results.seconds = round(time.monotonic() - self._clock, 3)
        if len(self) < self.planned:
            how = "stopped at its first failure" if self.was_stopped else "was interrupted"
            results.problems.append(f"The run {how}: {len(self)} of {self.planned} cells finished.")
        return results

    def finish(self, report: Path, accept_into: Path | None = None, most_findings: int = MAX_ITEMS) -> None:
        from torchconform.reports.render.page import write_report

        results = self.settle()
        try:
            if accept_into and not results.problems:
                from torchconform.plan.accept import accept

                entries = accept(accept_into, results.cells, results.environment["torch"])
                for cell in results.cells:
                    expectations.mark(cell, entries, results.environment["torch"])
        finally:
            # What was found is shown and kept, even if a file cannot be written.
            self.closing_words = summary(results, most_findings)
            self.closing_words += f"\nReport: {write_report(results, report)}"
