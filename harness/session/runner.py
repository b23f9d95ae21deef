"""One pass over the selected cells, outside pytest. `run`, `--watch` and `check_subclass` share it."""

import contextlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue

from torchconform.engine.engine import Engine
from torchconform.engine.pool import cores
from torchconform.plan import expectations
from torchconform.plan.planning import Plan
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId, CellResult, Results
from torchconform.session.ledger import Ledger
from torchconform.session.progress import RunProgress

_POLL_SECONDS = 0.05


class Outdated(Exception):
    """The code under test changed while the cells ran."""


@dataclass
class Pass:
    files: list[Path]
    known: list[expectations.Entry] = field(default_factory=list)
    workers: int = field(default_factory=cores)
    # These run before the others, or with `only_those`, in their place.
    first: Collection[CellId] = ()
    only_those: bool = False
    # With `only_those`, cells that passed before. One runs where all the others have turned into refusals.
    witnesses: Collection[CellId] = ()
    stops_at_a_failure: bool = False
    shows_progress: bool = True

    def run(self, engine: Engine, ledger: Ledger, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """Whatever ends it, the ledger has the cells that finished."""
        plan = Plan.of(engine.selection, engine, self.files)
        ledger.describe_run(*engine.about_the_run())
        ledger.results.selection = plan.digest
        chosen = [cell for cell in plan.this_shard() if cell in self.first or not self.only_those]
        if not chosen:
            raise UsageError("--last-failed: none of the cells that failed is among those selected")
        cells = {cell: plan.cells[cell] for cell in sorted(chosen, key=lambda cell: cell not in self.first)}
        ledger.planned = len(cells)
        threads, finished = ThreadPoolExecutor(self.workers), SimpleQueue[Future[CellResult]]()
        try:
            for cell, case in cells.items():
                threads.submit(engine.judge, cell, case).add_done_callback(finished.put)
            with RunProgress(cells, engine.offer(), self.shows_progress) as progress:
                while len(ledger) < len(cells) and not ledger.was_stopped:
                    if is_outdated():
                        raise Outdated
                    with contextlib.suppress(Empty):
                        result = finished.get(timeout=_POLL_SECONDS).result()
                        expectations.mark(result, self.known, ledger.results.environment["torch"])
                        ledger.add(result)
                        progress.add(result)
                        ledger.was_stopped = self.stops_at_a_failure and result.unexpected
            for cell in (cell for cell in self.witnesses if cell in plan.cells and not ledger.was_stopped):
                so_far = Results({}, list(ledger.cells.values()))
                if (cell.subject, cell.mode, cell.device) in so_far.unproven and not any(
                    c.failed for c in so_far.cells
                ):
                    ledger.add(engine.judge(cell, plan.cells[cell]))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
