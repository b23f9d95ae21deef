"""Many runs: their totals, and when each cell changed."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from torchconform.reports.analysis import uses
from torchconform.reports.analysis.command_lines import bisect_command
from torchconform.reports.analysis.diff import MISSING, classify, settled_outcome
from torchconform.reports.analysis.findings import simplicity, verdict
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES, OUTCOMES, CellId, CellResult, Results
from torchconform.reports.format.uses import UseResult
from torchconform.reports.text import plural

# A cell is flaky when it goes back and forth this many times within this many runs. Two changes are not
# enough: that is a regression and its fix.
FLAKY_CHANGES = 3
FLAKY_WINDOW = 14

# A run keeps one byte for each cell, an index into this.
_STATES = (MISSING, *OUTCOMES, "flaky")
_CODES = {state: code for code, state in enumerate(_STATES)}
_UNCHECKED = (MISSING, "not_run")

Status = Literal["broken", "unchecked", "flaky", "fixed", "other"]


class _Seen(NamedTuple):
    position: int
    outcome: str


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
    bisect: str


@dataclass
class Timeline:
    """Cells of one subject that changed together, simplest first, each as it last failed or was refused."""

    cells: list[CellResult]
    # Each state, with the number of runs that it lasted.
    spans: list[tuple[str, int]]
    transitions: list[Transition]
    # The runs in which it failed once, and not again.
    flakes: list[int]
    status: Status

    @property
    def last_change(self) -> int:
        return max([*(transition.position for transition in self.transitions), *self.flakes])


@dataclass
class History:
    runs: list[Run]
    timelines: list[Timeline]
    # Each with the run that first showed it, the newest first.
    use_changes: list[tuple[Run, uses.UseChange]]

    @property
    def stopped_uses(self) -> set[str]:
        """Those that once worked for some subject and mode, and no longer do."""
        worked = {change.now.key for _, change in self.use_changes if change.has_stopped}
        latest = {change.now.key: change.now for _, change in reversed(self.use_changes)}
        return {latest[key].use for key in worked if latest[key].status != "works"}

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
        stopped = f"; {plural(len(self.stopped_uses), 'use')} stopped working" if self.stopped_uses else ""
        return f"{changed} in {plural(len(self.runs), 'run')}" + (f": {parts}" if parts else "") + stopped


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
    if len({run.label for run in runs}) < len(runs):
        for run in runs:
            run.label += f"{run.results.start_time: %H:%M}" if run.results.started else ""
    return History(runs, _timelines(runs, [cell for _, cell in examples]), _use_changes(runs))


def _use_changes(runs: list[Run]) -> list[tuple[Run, uses.UseChange]]:
    last_decided: dict[tuple[str, str, str], UseResult] = {}
    found: list[tuple[Run, uses.UseChange]] = []
    for run in runs:
        found[:0] = [(run, change) for change in uses.changes(last_decided.values(), run.results.uses)]
        last_decided.update({result.key: result for result in run.results.uses if result.status != "not_run"})
    return found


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
    seen = [
        _Seen(position, "pass" if state == "flaky" else state)
        for position, (run, state) in enumerate(zip(runs, states, strict=True))
        if state != MISSING or (run.counts and not run.results.problems)
    ]
    checked = [each for each in seen if each.outcome not in _UNCHECKED]
    flips = [(old, new) for old, new in pairwise(checked) if old.outcome != new.outcome]
    environments = [run.results.environment for run in runs]
    bisects = {
        new.position: bisect_command(cells[0], environments[old.position], environments[new.position])
        for old, new in flips
        if classify(old.outcome, new.outcome) == "regressions"
    }
    transitions = [
        Transition(new.position, old.outcome, new.outcome, bisects.get(new.position, ""))
        for old, new in pairwise(seen)
        if old.outcome != new.outcome
    ]
    flakes = [position for position, state in enumerate(states) if state == "flaky"]
    spans = [(state, len(list(same))) for state, same in groupby(states)]
    return Timeline(cells, spans, transitions, flakes, _status(seen, flips, flakes))


def _status(seen: list[_Seen], flips: list[tuple[_Seen, _Seen]], flakes: list[int]) -> Status:
    now = seen[-1]
    outcomes = {each.outcome for each in seen}
    unsteady = flakes + _back_and_forth(flips)
    if now.outcome in _UNCHECKED and "pass" in outcomes:
        return "unchecked"
    if now.outcome in FAILURES or (now.outcome != "pass" and "pass" in outcomes):
        # Having been flaky must not excuse a failure that came later, or one that has stayed.
        since = flips[-1][1].position if flips else -1
        return "flaky" if since in unsteady and now.position - since < FLAKY_WINDOW else "broken"
    if unsteady:
        return "flaky"
    return "fixed" if flips and now.outcome == "pass" else "other"


def _back_and_forth(flips: list[tuple[_Seen, _Seen]]) -> list[int]:
    """The runs that end a quick series of changes in which some outcome came back."""
    windows = (flips[start : start + FLAKY_CHANGES] for start in range(len(flips) - FLAKY_CHANGES + 1))
    return [
        window[-1][1].position
        for window in windows
        if window[-1][1].position - window[0][1].position < FLAKY_WINDOW
        and len({each.outcome for flip in window for each in flip}) <= FLAKY_CHANGES
    ]
