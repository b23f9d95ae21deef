"""Running a cell in a candidate's environment, and telling which end the result resembles."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torchconform.builds.environment import Environment, Unusable, last_line
from torchconform.reports.errors import UsageError
from torchconform.reports.files import RESULTS_FILE
from torchconform.reports.format.results import CellId, CellResult, Results
from torchconform.reports.storage import load_results
from torchconform.reports.text import headline, one_line, plural

Verdict = Literal["good", "bad", "can't tell"]

# The runner times a cell itself. This is for a candidate that hangs before the runner has started.
_SECONDS_FOR_ONE_CELL = 3600


@dataclass
class Observation:
    """The cell's result, or why there is none."""

    cell: CellResult | None = None
    obstacle: str = ""
    environment: dict[str, Any] = field(default_factory=dict)
    # The standalone repro, which is made at the bad end only.
    script: str = ""
    # What was installed beside the candidate.
    beside: dict[str, str] = field(default_factory=dict)

    @property
    def behaviour(self) -> tuple[str, str, int, int] | None:
        """What two runs must share to agree. Messages and reasons are left out: builds reword them."""
        if self.cell is None:
            return None
        return (
            self.cell.outcome,
            broken_check(self.cell),
            len(self.cell.graph_breaks),
            len(self.cell.recompiles),
        )

    def __str__(self) -> str:
        if self.behaviour is None:
            return self.obstacle
        outcome, check, graph_breaks, recompiles = self.behaviour
        events = [
            plural(count, noun) for count, noun in ((graph_breaks, "graph break"), (recompiles, "recompile")) if count
        ]
        return ", ".join([f"{outcome} ({one_line(check)})" if check else outcome, *events])


@dataclass
class Symptom:
    """What the bad end shows and the good end does not."""

    good: CellResult
    bad: CellResult
    # Set when the ends have the same outcome, and the bad one has more of these.
    events: Literal["graph_breaks", "recompiles"] | None = None

    @classmethod
    def between(cls, good: CellResult, bad: CellResult) -> Symptom | None:
        if not _same_way(good, bad):
            return None if good.failed or bad.outcome == "pass" else cls(good, bad)
        if len(bad.graph_breaks) > len(good.graph_breaks):
            return cls(good, bad, "graph_breaks")
        if len(bad.recompiles) > len(good.recompiles):
            return cls(good, bad, "recompiles")
        return None

    def judge(self, cell: CellResult | None) -> Verdict:
        if cell is None or cell.flaky:
            return "can't tell"
        is_good = cell.outcome == "pass" or _same_way(cell, self.good)
        is_bad = _same_way(cell, self.bad)
        if self.events:
            count, good, bad = (len(getattr(result, self.events)) for result in (cell, self.good, self.bad))
            is_good, is_bad = is_good and count <= good, is_bad and count == bad
        return "bad" if is_bad else "good" if is_good else "can't tell"


def observe(environment: Environment, cell_id: CellId, options: Sequence[str]) -> Observation:
    try:
        results = run_cells(environment, [f"--cell={cell_id}", *options], _SECONDS_FOR_ONE_CELL)
    except Unusable as error:
        return Observation(obstacle=str(error))
    cell = next((cell for cell in results.cells if cell.id == cell_id), None)
    if cell and cell.outcome != "not_run" and not results.problems:
        return Observation(cell, environment=results.environment, beside=dict(environment.beside))
    why = results.problems[0] if results.problems else cell.message if cell else "there is no such cell"
    return Observation(obstacle=f"did not run the cell: {headline(why)}", environment=results.environment)


def repro_script(environment: Environment, cell_id: CellId, options: Sequence[str]) -> str:
    process = environment.run("-m", "torchconform", "repro", str(cell_id), *options)
    return "" if process.returncode else process.stdout


def run_cells(environment: Environment, options: Sequence[str], timeout: float | None = None) -> Results:
    """Each run reports into a new folder, so that no earlier result can be taken for its own."""
    with tempfile.TemporaryDirectory(prefix="torchconform-") as folder:
        try:
            process = environment.run("-m", "torchconform", "run", *options, "--report", folder, timeout=timeout)
        except subprocess.TimeoutExpired as error:
            raise Unusable(f"did not run: no result after {error.timeout:.0f} s") from error
        if process.returncode not in (0, 1) or not Path(folder, RESULTS_FILE).exists():
            raise Unusable(f"did not run: {last_line(process)}")
        try:
            return load_results(Path(folder))
        except UsageError as error:
            raise Unusable(f"did not run: {error}") from error


def broken_check(cell: CellResult) -> str:
    """The check that the cell breaks, whether the subject or PyTorch is to blame."""
    return cell.check if cell.failed or cell.outcome == "torch_limit" else ""


def _same_way(one: CellResult, other: CellResult) -> bool:
    return (one.outcome, broken_check(one)) == (other.outcome, broken_check(other))
