"""Judging the compiler's behaviour: graph breaks, and the number of graphs, against the controls'."""

from dataclasses import replace

from torchconform.plan.catalog import Settings
from torchconform.plan.modes import OTHER_MODES, abilities
from torchconform.reports.format.results import CellResult, CompilerEvent, Counts
from torchconform.verdict.records import Control, Problem, TrialKey, Trials, without_details

COMPILER_CHECKS = ("graph break", "recompile", "compiled nothing")


def problems_of(key: TrialKey, settings: Settings, trials: Trials) -> list[Problem]:
    """The trial's own problems, and those of how it was compiled."""
    trial = trials[key]
    # Dynamo breaks the graph at a refused op, and then the op is refused again.
    if key.mode == "eager" or any(problem.outcome in ("unsupported", "not_run") for problem in trial.problems):
        return trial.problems
    found = [] if settings.counts_only else _graph_breaks(key, settings, trials)
    if trial.finished and not trial.graphs and not found:
        advice = "" if trial.regions else ": call cell.run or cell.compile, or mark the case @eager_only"
        found.append(Problem("error", "compiled nothing", f"nothing was compiled, so nothing was checked{advice}"))
    # A break makes graphs of its own, which are not a second fault.
    if abilities(key.mode).just_in_time and (not found or trial.events.recompiles):
        found += _recompiles(key, settings, trials)
    return trial.problems + found


def graph_budget(mode: str, settings: Settings, trials: Trials, enough: float = float("inf")) -> int:
    """The most graphs that a control needs. The later controls are not asked once one needs `enough`."""
    budget = 0
    for key in _yardsticks(mode):
        budget = max(budget, trials[key].first_graphs + settings.spare_graphs)
        if budget >= enough:
            break
    return budget


def add_events(result: CellResult, settings: Settings, trials: Trials) -> None:
    """Give the result its graph breaks and recompiles, each marked as the subject's or not."""
    key = TrialKey(result.mode)
    events = trials[key].events
    if not (events.graph_breaks or events.recompiles):
        return
    result.graph_breaks = [
        replace(event, in_control=_control_breaks_too(event, key, trials)) for event in events.graph_breaks
    ]
    over_budget = bool(_recompiles(key, settings, trials))
    is_excused = not over_budget and all(event.in_control for event in result.graph_breaks)
    plain = trials[_yardsticks(result.mode)[0] if is_excused else TrialKey(result.mode, Control.PLAIN)]
    result.plain = Counts(plain.graphs, len(plain.events.graph_breaks), len(plain.events.recompiles))
    result.recompiles = [
        replace(event, in_control=not over_budget or event in plain.events.recompiles) for event in events.recompiles
    ]


def _yardsticks(mode: str) -> list[TrialKey]:
    """The controls' trials that can excuse a break or a graph, the cheapest first.

    A backend can only add to Dynamo's breaks and guards. So what a plain tensor needs with none, it needs with any.
    """
    without_a_backend = [] if mode in OTHER_MODES else [TrialKey("dynamo", Control.PLAIN)]
    return [*without_a_backend, *(TrialKey(mode, control) for control in Control)]


def _graph_breaks(key: TrialKey, settings: Settings, trials: Trials) -> list[Problem]:
    trial, problems = trials[key], []
    # Dynamo reports an op that is refused for fake tensors as a break, and then runs it uncompiled.
    refused = any(event.reason.startswith("NotImplementedError") for event in trial.events.graph_breaks)
    # A break is logged at the case's line first, and then at the subject's own, which says more.
    for event in reversed(trial.events.graph_breaks):
        shared = key.control is not None or _control_breaks_too(event, key, trials)
        if shared and settings.may_break and trial.graphs:
            continue
        problems.append(
            Problem(
                "error" if refused else "wrong",
                "graph break",
                f"graph break at {event.location}: {event.reason}",
                origin=_kind(event) if shared else f"{event.reason} at {event.location}",
                cause=f"graph break: {without_details(event.reason)}",
            )
        )
    return problems


def _control_breaks_too(event: CompilerEvent, key: TrialKey, trials: Trials) -> bool:
    def alike(key: TrialKey) -> list[CompilerEvent]:
        return [other for other in trials[key].events.graph_breaks if _kind(other) == _kind(event)]

    for theirs in map(alike, _yardsticks(key.mode)):
        # The same break can be located inside the subject's __torch_function__, so counts decide first.
        if len(alike(key)) <= len(theirs) or any(other.location == event.location for other in theirs):
            return True
    return False


def _recompiles(key: TrialKey, settings: Settings, trials: Trials) -> list[Problem]:
    trial = trials[key]
    events = trial.events.recompiles
    reason = f"{events[-1].reason} (at {events[-1].location})" if events else "other frames were compiled"
    cause = f"recompile: {without_details(events[-1].reason)}" if events else reason
    if key.control is None and (events or trial.first_graphs > trial.regions):
        budget = graph_budget(key.mode, settings, trials, enough=trial.first_graphs)
        if trial.first_graphs > budget:
            message = f"{trial.first_graphs} graphs, where the controls allow {budget}: {reason}"
            return [Problem("wrong", "recompile", message, origin="budget", cause=cause)]
    if trial.graphs > trial.first_graphs:
        message = f"it compiled again for a second, equivalent input: {reason}"
        return [Problem("wrong", "recompile", message, origin="second round", gist=cause, cause=cause, round=1)]
    return []


def _kind(event: CompilerEvent) -> str:
    return event.reason.partition(": ")[0]
