"""Many runs: their totals, and when each cell changed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from torchconform.reports.command_lines import bisect_command
from torchconform.reports.diff import MISSING, Kind, classify, settled_outcome
from torchconform.reports.errors import UsageError
from torchconform.reports.files import locked, refuse_run_folder
from torchconform.reports.findings import simplicity, verdict
from torchconform.reports.rendering import write_page
from torchconform.reports.results import FAILURES, OUTCOMES, CellId, CellResult, Results
from torchconform.reports.text import plural

# A cell is flaky when it goes back and forth this many times within this many runs. Two changes are not
# enough: that is a regression and its fix.
FLAKY_CHANGES = 3
FLAKY_WINDOW = 14

# A run keeps one byte for each cell, an index into this.
_STATES = (MISSING, *OUTCOMES, "flaky")
_CODES = {state: code for code, state in enumerate(_STATES)}
_UNCHECKED = (MISSING, "not_run")


@dataclass
class Run:
    # Without its cells, so that a year of runs is small.
    results: Results
    label: str
    ok: bool
    verdict: str
    counts: Counter[str]
    states: bytearray


class Transition(NamedTuple):
    position: int
    before: str
    after: str
    kind: Kind
    bisect: str


@dataclass
class Timeline:
    """Cells of one subject that changed together, simplest first. Each is its last result but a pass."""

    cells: list[CellResult]
    # Each state, with the number of runs that it lasted.
    spans: list[tuple[str, int]]
    transitions: list[Transition]
    flakes: list[int]
    flaky: bool

    @property
    def status(self) -> str:
        if self.flaky:
            return "flaky"
        now = self.transitions[-1].after
        has_passed = any(transition.before == "pass" for transition in self.transitions)
        if now in FAILURES or (has_passed and now not in ("pass", *_UNCHECKED)):
            return "broken"
        if has_passed and now in _UNCHECKED:
            return "unchecked"
        was_fixed = any(transition.kind == "fixes" for transition in self.transitions)
        return "fixed" if now == "pass" and was_fixed else "other"

    @property
    def last_change(self) -> int:
        return max([*(transition.position for transition in self.transitions), *self.flakes])


@dataclass
class History:
    runs: list[Run]
    timelines: list[Timeline]

    @property
    def verdict(self) -> str:
        counts: Counter[str] = Counter()
        for timeline in self.timelines:
            counts[timeline.status] += len(timeline.cells)
        words = {
            "broken": "still broken",
            "unchecked": "no longer checked",
            "flaky": "flaky",
            "fixed": "fixed",
        }
        parts = ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])
        changed = f"{plural(counts.total(), 'cell') if counts else 'No cell'} changed"
        return f"{changed} in {plural(len(self.runs), 'run')}" + (f": {parts}" if parts else "")


def collect(all_results: Iterable[Results]) -> History:
    """Runs are put in order of time, or left in the order given when one has no time."""
    runs = []
    slots: dict[CellId, int] = {}
    examples: list[tuple[tuple[bool, float], CellResult]] = []
    for number, results in enumerate(all_results, 1):
        time = results.start_time
        states = bytearray(len(slots) + len(results.cells))
        for cell in results.cells:
            slot = slots.setdefault(cell.id, len(slots))
            states[slot] = _CODES["flaky" if _flaked(cell) else cell.outcome]
            rank = cell.outcome not in ("pass", "not_run"), time.timestamp() if time else number
            if slot == len(examples):
                examples.append((rank, cell))
            elif rank[0] and rank >= examples[slot][0]:
                examples[slot] = rank, cell
        label = f"{time:%Y-%m-%d}" if time else f"run {number}"
        counts = Counter(map(settled_outcome, results.cells))
        runs.append(Run(replace(results, cells=[]), label, results.ok, verdict(results), counts, states))
    if len({run.results.shard for run in runs}) > 1:
        raise UsageError("some of these are shards: merge each run's shards with `torchconform report` first")
    if all(run.results.started for run in runs):
        runs.sort(key=lambda run: run.results.start_time or 0)
    return History(runs, _timelines(runs, [cell for _, cell in examples]))


def write_history(history: History, folder: Path) -> Path:
    """Write index.html, and return its path."""
    outcomes = [outcome for outcome in OUTCOMES if any(run.counts[outcome] for run in history.runs)]
    with locked(folder):
        refuse_run_folder(folder)
        return write_page(folder, "history.html", history=history, runs=history.runs, outcomes=outcomes)


def _flaked(cell: CellResult) -> bool:
    return cell.flaky and settled_outcome(cell) == "pass"


def _timelines(runs: list[Run], cells: list[CellResult]) -> list[Timeline]:
    table = b"".join(run.states[: len(cells)].ljust(len(cells), b"\0") for run in runs)
    groups = defaultdict(list)
    for slot, cell in enumerate(cells):
        codes = table[slot :: len(cells)]
        if len(set(codes)) > 1 or codes[0] == _CODES["flaky"]:
            groups[cell.subject, cell.cause or (cell.case if cell.failed else ""), codes].append(cell)
    timelines = [
        _timeline(runs, sorted(members, key=simplicity), [_STATES[code] for code in codes])
        for (_, _, codes), members in groups.items()
    ]
    changed = [timeline for timeline in timelines if timeline.transitions or timeline.flakes]
    return sorted(changed, key=lambda timeline: (-timeline.last_change, -len(timeline.cells)))


def _timeline(runs: list[Run], cells: list[CellResult], states: list[str]) -> Timeline:
    # A run that broke off says nothing about the cells that it never reached.
    observed = [
        (position, "pass" if state == "flaky" else state)
        for position, (run, state) in enumerate(zip(runs, states, strict=True))
        if state != MISSING or (run.counts and not run.results.problems)
    ]
    checked = [(position, state) for position, state in observed if state not in _UNCHECKED]
    flips = [(earlier, later) for earlier, later in pairwise(checked) if earlier[1] != later[1]]
    bisects = {
        bad: bisect_command(cells[0], runs[good].results.environment, runs[bad].results.environment)
        for (good, before), (bad, after) in flips
        if classify(before, after) == "regressions"
    }
    transitions = [
        Transition(position, before, after, classify(before, after), bisects.get(position, ""))
        for (_, before), (position, after) in pairwise(observed)
        if before != after
    ]
    flakes = [position for position, state in enumerate(states) if state == "flaky"]
    spans = [(state, len(list(same))) for state, same in groupby(states)]
    return Timeline(cells, spans, transitions, flakes, bool(flakes) or _flips_back_and_forth(flips))


def _flips_back_and_forth(flips: list[tuple[tuple[int, str], tuple[int, str]]]) -> bool:
    for start in range(len(flips) - FLAKY_CHANGES + 1):
        window = flips[start : start + FLAKY_CHANGES]
        positions = [position for _, (position, _) in window]
        states = {state for flip in window for _, state in flip}
        if positions[-1] - positions[0] < FLAKY_WINDOW and len(states) <= FLAKY_CHANGES:
            return True
    return False
