"""Judging the compiler's behaviour: graph breaks, and the number of graphs, against the controls'."""

import re
from dataclasses import replace

from torchconform.plan.catalog import Settings
from torchconform.plan.modes import OTHER_MODES, abilities
from torchconform.reports.format.results import CellResult, CompilerEvent, Counts
from torchconform.verdict.records import FLAT_CONTROLS, Control, Problem, TrialKey, Trials, without_details

COMPILER_CHECKS = ("graph break", "recompile", "compiled nothing")
OPAQUE = "Dynamo breaks the graph, since the subclass has no __tensor_flatten__"
_GUARDS = {
    "metadata of __tensor_flatten__": "the metadata of __tensor_flatten__ differs",
    "size mismatch": "a size differs, which the subclass has fixed to one value",
    "stride mismatch": "a stride differs, which the subclass has fixed to one value",
}
# What stands before an attribute, unless that is a number, a quoted class or torch itself.
_VARIABLE = r"(?<![\w.'])(?!torch\.|\d)\w+(\.\w+|\[[^]]*\])*(?=\.\w+\b)"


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
        _shared_with(event, _control_that_breaks_too(event, key, trials)) for event in events.graph_breaks
    ]
    over_budget = bool(_recompiles(key, settings, trials))
    is_excused = not over_budget and all(event.in_control for event in result.graph_breaks)
    plain = trials[_yardsticks(result.mode)[0] if is_excused else TrialKey(result.mode, Control.PLAIN)]
    result.plain = Counts(plain.graphs, len(plain.events.graph_breaks), len(plain.events.recompiles))
    needed = trials[key].first_graphs - settings.spare_graphs
    as_dear = (each.control for each in _yardsticks(result.mode) if trials[each].first_graphs >= needed)
    control = None if over_budget or not events.recompiles else next(as_dear, Control.PLAIN)
    result.recompiles = [
        _shared_with(event, Control.PLAIN if event in plain.events.recompiles else control)
        for event in events.recompiles
    ]


def _shared_with(event: CompilerEvent, control: Control | None) -> CompilerEvent:
    return replace(event, in_control=control is not None, control=control.value if control else "")


def _yardsticks(mode: str) -> list[TrialKey]:
    """The controls' trials that can excuse a break or a graph, the cheapest first.

    A backend can only add to Dynamo's breaks and guards. So what a plain tensor needs with none, it needs with any.
    """
    without_a_backend = [] if mode in OTHER_MODES else [TrialKey("dynamo", Control.PLAIN)]
    return [*without_a_backend, *(TrialKey(mode, control) for control in FLAT_CONTROLS)]


def _graph_breaks(key: TrialKey, settings: Settings, trials: Trials) -> list[Problem]:
    trial, problems = trials[key], []
    # Dynamo reports an op that is refused for fake tensors as a break, and then runs it uncompiled.
    refused = any(event.reason.startswith("NotImplementedError") for event in trial.events.graph_breaks)
    # A break is logged at the case's line first, and then at the subject's own, which says more.
    for event in reversed(trial.events.graph_breaks):
        shared = key.control is not None or _control_that_breaks_too(event, key, trials)
        # Breaks that leave nothing compiled are not excused. An exception is a reason of its own for that.
        if shared and settings.may_break and (trial.graphs or not trial.finished):
            continue
        problem = Problem(
            "error" if refused else "wrong",
            "graph break",
            f"graph break at {event.location}: {event.reason}",
            origin=_kind(event) if shared else f"{event.reason} at {event.location}",
            cause=f"Dynamo breaks the graph: {without_details(event.reason)}",
            title=f"Dynamo breaks the graph at {event.location}: {event.reason}",
        )
        # It then breaks at each use, in other words for each method.
        problems.append(replace(problem, cause=OPAQUE, title="") if trial.is_opaque and not shared else problem)
    return problems


def _control_that_breaks_too(event: CompilerEvent, key: TrialKey, trials: Trials) -> Control | None:
    def alike(key: TrialKey) -> list[CompilerEvent]:
        return [other for other in trials[key].events.graph_breaks if _kind(other) == _kind(event)]

    for yardstick in _yardsticks(key.mode):
        theirs = alike(yardstick)
        # The same break can be located inside the subject's __torch_function__, so counts decide first.
        if len(alike(key)) <= len(theirs) or any(other.location == event.location for other in theirs):
            return yardstick.control
    return None


def _recompiles(key: TrialKey, settings: Settings, trials: Trials) -> list[Problem]:
    trial = trials[key]
    events = trial.events.recompiles
    reason = f"{events[-1].reason} (at {events[-1].location})" if events else "other frames were compiled"
    cause = _cause_of_recompile(events[-1].reason) if events else "Dynamo compiles the subclass's own functions"
    if key.control is None and (events or trial.first_graphs > trial.regions):
        budget = graph_budget(key.mode, settings, trials, enough=trial.first_graphs)
        if trial.first_graphs > budget:
            message = f"{trial.first_graphs} graphs, where the controls allow {budget}: {reason}"
            if trial.graphs > trial.first_graphs:
                message += f"\nA second set of inputs then brought that to {trial.graphs} in all."
            return [Problem("wrong", "recompile", message, origin="budget", cause=cause)]
    if trial.graphs > trial.first_graphs:
        message = f"it compiled again for a second, equivalent input: {reason}"
        return [Problem("wrong", "recompile", message, origin="second round", gist=cause, cause=cause, round=1)]
    return []


def _cause_of_recompile(guard: str) -> str:
    """A guard names the case's own variables, so it reads otherwise in each case that one defect fails."""
    for words, what in _GUARDS.items():
        if words in guard:
            return f"Dynamo compiles again because {what}"
    return f"Dynamo compiles again because this guard fails: {without_details(re.sub(_VARIABLE, 'it', guard))}"


def _kind(event: CompilerEvent) -> str:
    return event.reason.partition(": ")[0]
