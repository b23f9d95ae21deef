"""The evidence that a problem is PyTorch's, and not the subject's."""

import math

from torchconform.plan.catalog import Settings
from torchconform.verdict.compiling import problems_of
from torchconform.verdict.records import BREAKPOINT, FLAT_CONTROLS, Control, Problem, Purpose, TrialKey, Trials

# These say that the trial broke down or checked nothing, and a control that does the same proves no more.
_NEVER_EXCUSED = ("crash", "timeout", "out of memory", "checked nothing", "compiled nothing", "broken case", BREAKPOINT)


def control_that_fails_alike(
    problem: Problem, mode: str, settings: Settings, trials: Trials
) -> tuple[Control, Problem] | None:
    """A control that fails in the same way in this mode, and its problem."""
    if problem.in_twin or problem.check in _NEVER_EXCUSED:
        return None
    # In eager mode only the wrapper's own code computes, so a wrong result is never PyTorch's.
    if (mode == "eager" or problem.check.startswith("raised")) and not problem.raised_by_torch:
        return None
    for control in Control if mode != "eager" and problem.check.startswith("raised") else FLAT_CONTROLS:
        for theirs in problems_of(TrialKey(mode, control), settings, trials):
            if theirs.in_twin or not theirs.is_like(problem):
                continue
            # A case that fails for plain tensors in eager mode asks for something that tensors do not do.
            if any(map(problem.is_like, trials[TrialKey("eager", Control.PLAIN)].problems)):
                return None
            if mode != "eager" and any(map(problem.is_like, trials[TrialKey("eager", control)].problems)):
                continue
            if _same_wrong_values(problem, mode, control, trials) if problem.sketch else theirs.gist == problem.gist:
                return control, theirs
    return None


def _same_wrong_values(problem: Problem, mode: str, control: Control, trials: Trials) -> bool:
    """Whether the control, given the subject's own values, gets the subject's wrong result."""
    keys = TrialKey(mode, None, Purpose.RECORD_VALUES), TrialKey(mode, control, Purpose.REPLAY_VALUES)
    ours, theirs = (next((p.sketch for p in trials[key].problems if p.is_like(problem)), None) for key in keys)
    if ours is None or theirs is None:
        return False
    # A sketch gives a distance only roughly, hence the factor.
    return math.dist(ours.projections, theirs.projections) <= 2 * ours.tolerance * math.hypot(*theirs.projections)


def inductor_bug(problem: Problem, trials: Trials) -> tuple[Problem, str] | None:
    """How one of the cell's graphs fails under Inductor with plain tensors alone, and the script that shows it."""
    if problem.in_twin or problem.check in (*_NEVER_EXCUSED, "graph break", "recompile"):
        return None
    tried = trials[TrialKey("inductor", Control.PLAIN, Purpose.TRY_GRAPHS)]
    for theirs, script in zip(tried.problems, tried.scripts, strict=False):
        if theirs.outcome == problem.outcome == "wrong" or theirs.check == problem.check:
            return theirs, script
    return None
