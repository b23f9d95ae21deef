"""Many runs: their totals, and when each cell changed."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from torchconform.reports.analysis import uses
from torchconform.reports.analysis.command_lines import bisect_commands
from torchconform.reports.analysis.diff import MISSING, classify, settled_outcome, way_of_failing
from torchconform.reports.analysis.findings import simplicity, title, verdict
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES, CellId, CellResult, Results
from torchconform.reports.format.uses import UseResult
from torchconform.reports.text import plural

# A cell is flaky when it goes back and forth this many times within this many runs. Two changes are not
# enough: that is a regression and its fix.
FLAKY_CHANGES = 3
FLAKY_WINDOW = 14

_UNCHECKED = (MISSING, "not_run")

Status = Literal["broken", "unchecked", "flaky", "fixed", "other"]


class State(NamedTuple):
    """What a cell was in one run. Failing for another cause is another state."""

    # An outcome, "missing" or "flaky".
    name: str
    failure: tuple[str, str] = ("", "")


class _Seen(NamedTuple):
    position: int
    state: State

    @property
    def outcome(self) -> str:
        return self.state.name


@dataclass
class Run:
    # Without its cells, so that a year of runs is small.
    results: Results
    label: str
    ok: bool
    verdict: str
    counts: Counter[str]
    # The code of each cell's state.
    codes: array[int]


class Transition(NamedTuple):
    position: int
    before: str
    after: str
    # Why it then failed or was refused.
    title: str
    bisects: list[str]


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


def collect(all_results: Iterable[Results], names: Sequence[str] = ()) -> History:
    """Runs are put in order of time, or left in the order given when one has no time."""
    runs: list[Run] = []
    slots: dict[CellId, int] = {}
    states = {State(MISSING): 0}
    # A cell as it last was in each of its states, by its slot and that state's code.
    examples: dict[tuple[int, int], CellResult] = {}
    for results in all_results:
        codes = array("I", [0]) * (len(slots) + len(results.cells))
        for cell in results.cells:
            state = State("flaky") if _flaked(cell) else State(cell.outcome, way_of_failing(cell))
            slot = slots.setdefault(cell.id, len(slots))
            codes[slot] = states.setdefault(state, len(states))
            examples[slot, codes[slot]] = cell
        counts, name = Counter(map(settled_outcome, results.cells)), names[len(runs)] if names else ""
        runs.append(Run(replace(results, cells=[]), name, results.ok, verdict(results), counts, codes))
    if len({run.results.shard for run in runs}) > 1:
        raise UsageError("some of these are shards: merge each run's shards with `torchconform report` first")
    if all(run.results.started for run in runs):
        runs.sort(key=lambda run: run.results.start_time or 0)
    _complete_labels(runs)
    return History(runs, _timelines(runs, len(slots), list(states), examples), _use_changes(runs))


def _complete_labels(runs: list[Run]) -> None:
    """Each gets as much of its time as tells the runs apart, and its number where nothing else does."""
    times = [run.results.start_time for run in runs]
    for pattern in ("%Y-%m-%d", "%Y-%m-%d %H:%M", "%Y-%m-%d %H:%M:%S"):
        dates = [f"{time:{pattern}}" if time else "" for time in times]
        if are_distinct := len(set(dates)) == len(runs) and all(dates):
            break
    for number, (run, date) in enumerate(zip(runs, dates, strict=True), 1):
        name = run.label or ("" if are_distinct else f"run {number}")
        run.label = f"{name} ({date})" if name and date else name or date


def _use_changes(runs: list[Run]) -> list[tuple[Run, uses.UseChange]]:
    last_decided: dict[tuple[str, str, str], UseResult] = {}
    found: list[tuple[Run, uses.UseChange]] = []
    for run in runs:
        found[:0] = [(run, change) for change in uses.changes(last_decided.values(), run.results.uses)]
        last_decided.update({result.key: result for result in run.results.uses if result.status != "not_run"})
    return found


def _flaked(cell: CellResult) -> bool:
    return cell.flaky and settled_outcome(cell) == "pass"


def _timelines(
    runs: list[Run], count: int, states: list[State], examples: dict[tuple[int, int], CellResult]
) -> list[Timeline]:
    table = array("I")
    for run in runs:
        table += run.codes[:count] + array("I", [0]) * (count - len(run.codes))
    groups = defaultdict(list)
    for slot in range(count):
        codes = tuple(table[slot::count])
        if len(set(codes)) > 1 or states[codes[0]].name == "flaky":
            by_state = {states[code]: examples[slot, code] for code in codes if code}
            said = [by_state[states[code]] for code in codes if code]
            # The last result that says more than that it passed.
            cell = next((cell for cell in reversed(said) if cell.outcome not in ("pass", "not_run")), said[-1])
            groups[cell.subject, cell.cause or (cell.case if cell.failed else ""), codes].append((cell, by_state))
    timelines = []
    for (_, _, codes), members in groups.items():
        members.sort(key=lambda member: simplicity(member[0]))
        timelines.append(
            _timeline(runs, [cell for cell, _ in members], [states[code] for code in codes], members[0][1])
        )
    changed = [timeline for timeline in timelines if timeline.transitions or timeline.flakes]
    return sorted(changed, key=lambda timeline: (-timeline.last_change, -len(timeline.cells)))


def _timeline(
    runs: list[Run], cells: list[CellResult], states: list[State], example: dict[State, CellResult]
) -> Timeline:
    """`example` has the first of the cells in each of its states."""
    # A run that broke off says nothing about the cells that it never reached.
    seen = [
        _Seen(position, State("pass") if state.name == "flaky" else state)
        for position, (run, state) in enumerate(zip(runs, states, strict=True))
        if state.name != MISSING or (run.counts and not run.results.problems)
    ]
    checked = [each for each in seen if each.outcome not in _UNCHECKED]
    flips = [(old, new) for old, new in pairwise(checked) if old.state != new.state]
    environments = [run.results.environment for run in runs]
    bisects = {
        new.position: bisect_commands(example[new.state], environments[old.position], environments[new.position])
        for old, new in flips
        if old.outcome != new.outcome and classify(old.outcome, new.outcome) == "regressions"
    }
    titles = {state: title(cell) for state, cell in example.items() if state.name != "pass"}
    transitions = [
        Transition(new.position, old.outcome, new.outcome, titles.get(new.state, ""), bisects.get(new.position, []))
        for old, new in pairwise(seen)
        if old.state != new.state
    ]
    flakes = [position for position, state in enumerate(states) if state.name == "flaky"]
    spans = [(state.name, len(list(same))) for state, same in groupby(states)]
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
    """The runs that end a quick series of changes in which one failure came back. Two regressions are no flake."""
    ends = []
    for start in range(len(flips) - FLAKY_CHANGES + 1):
        window = flips[start : start + FLAKY_CHANGES]
        failures = [each.state for each in (window[0][0], *(new for _, new in window)) if each.outcome != "pass"]
        if window[-1][1].position - window[0][1].position < FLAKY_WINDOW and len(set(failures)) < len(failures):
            ends.append(window[-1][1].position)
    return ends
