"""From a cell's trials to its outcome. An outcome that does not fail the run needs evidence; the rest fail."""

from dataclasses import replace
from typing import NamedTuple

from torchconform.plan.catalog import Case
from torchconform.plan.modes import OTHER_MODES
from torchconform.reports.format.results import STAGES, CellId, CellResult
from torchconform.reports.text import headline
from torchconform.verdict.causes import wording
from torchconform.verdict.compiling import COMPILER_CHECKS, add_events, problems_of
from torchconform.verdict.hints import hint_for, rule_for, tolerance_advice
from torchconform.verdict.limits import control_that_fails_alike, inductor_bug
from torchconform.verdict.records import (
    Control,
    Problem,
    Purpose,
    TrialKey,
    Trials,
    TrialsOfSample,
)

# The outcome is the first of these that one of the cell's problems earns.
_PRECEDENCE = ("timeout", "crash", "wrong", "error", "unsupported", "torch_limit", "not_run")
SECOND_ROUND = "with a second set of inputs, "


class Verdict(NamedTuple):
    result: CellResult
    # For a bug in Inductor, a script that shows it with torch alone.
    torch_script: str = ""
    # The problem that decided the outcome.
    problem: Problem | None = None


def judge(cell: CellId, case: Case, trials: Trials) -> Verdict:
    """Raises `Missing` for the first trial that it needs and `trials` lacks."""
    trial = trials[TrialKey(cell.mode)]
    result = CellResult(*cell, "pass", rule=case.rule, graphs=trial.graphs, note=trial.note)
    assessed = [_assess(problem, cell, case, trials) for problem in _problems(cell.mode, case, trials)]
    script, problem = "", None
    if assessed:
        # Among equals the first is taken, and a trial lists the checks on values first.
        problem, stage = min(assessed, key=lambda pair: _PRECEDENCE.index(pair[0].outcome))
        again = SECOND_ROUND if problem.round and problem.check not in COMPILER_CHECKS else ""
        result.outcome, result.check, result.message = problem.outcome, problem.check, again + problem.message
        result.cause, result.refused_op = problem.cause, problem.refused_op
        result.title = problem.title or (headline(problem.message) if problem.outcome == "unsupported" else "")
        if result.failed:
            script = _explain_failure(result, problem, stage, case, _about(problem, cell.mode, trials))
    else:
        result.only_inspected, result.refused_op = not trial.computed, trial.refused_op
    if result.outcome not in ("unsupported", "not_run"):
        add_events(result, case.settings, trials)
    return Verdict(result, script, problem)


def _about(problem: Problem, mode: str, trials: Trials) -> Trials:
    """Another mode or a control says something of a sample only if it is given that very sample."""
    return TrialsOfSample(trials, problem.sample, TrialKey(mode)) if problem.sample else trials


def _problems(mode: str, case: Case, trials: Trials) -> list[Problem]:
    found = problems_of(TrialKey(mode), case.settings, trials)
    return [
        _watched(problem, trials) if mode == "eager" and problem.check == "refusal" else problem for problem in found
    ]


def _watched(refusal: Problem, trials: Trials) -> Problem:
    """What an exception that looks like a refusal turns out to be, when the subject's code is watched."""
    for seen in _about(refusal, "eager", trials)[TrialKey("eager", None, Purpose.WATCH_REFUSAL)].problems:
        if seen.line == refusal.line:
            return seen
    message = f"it refused, and did not when the case ran again: {refusal.message}"
    return replace(refusal, outcome="error", check="unsteady refusal", message=message)


def _assess(problem: Problem, cell: CellId, case: Case, trials: Trials) -> tuple[Problem, str]:
    """The problem with the outcome that it deserves, and the first mode that shows it."""
    mode, trials = cell.mode, _about(problem, cell.mode, trials)
    if problem.outcome in ("timeout", "not_run") or (problem.outcome == "unsupported" and problem.check != "refusal"):
        return problem, ""
    if problem.in_twin and any(map(problem.is_like, trials[TrialKey("eager", Control.PLAIN)].problems)):
        message = f"the case is broken, since it fails for plain tensors too: {problem.message}"
        return replace(
            problem,
            outcome="error",
            check="broken case",
            message=message,
            cause=f"The case {case.name} fails for plain tensors too",
        ), "eager"
    problem = _as_in_eager(problem, case, trials)
    if problem.outcome == "unsupported" and problem in _problems("eager", case, trials):
        return problem, "eager"
    stage, at_that_stage = _first_stage(problem, mode, case, trials)
    if problem.outcome == "unsupported":
        in_eager = "fails sooner" if _problems("eager", case, trials) else "works"
        message = f"it {in_eager} in eager mode, and is refused under compile: {problem.message}"
        cause = f"Compiled code needs {problem.refused_op or 'an op'}, which the subclass refuses"
        return replace(problem, outcome="error", message=message, cause=cause), stage
    # A sweep of plain tensors is there to test the backend, so the same tensors cannot excuse that.
    if cell.subject == "dense" and case.settings.own_twin and stage not in ("eager", "dynamo"):
        return problem, stage
    # A limit of a later stage does not excuse what already fails before it.
    alike = control_that_fails_alike(at_that_stage, stage, case.settings, trials)
    if alike and stage not in ("eager", mode):
        alike = control_that_fails_alike(problem, mode, case.settings, trials)
    if not alike:
        return problem, stage
    control, theirs = alike
    message, words = f"{control.value} fails here too: {theirs.message}", wording(theirs, stage, case)
    return replace(problem, outcome="torch_limit", message=message, cause=words.cause, title=words.title), stage


def _as_in_eager(problem: Problem, case: Case, trials: Trials) -> Problem:
    """The compiler passes an exception on in many forms, a graph break among them. Eager mode shows what it is."""
    if problem.outcome in ("unsupported", "error") or problem.check in COMPILER_CHECKS:
        for eager in _problems("eager", case, trials):
            same_call = problem.check in COMPILER_CHECKS or problem.line == eager.line
            if same_call and (eager.outcome in ("unsupported", "error") or eager.check == "damaged inputs"):
                return eager
    return problem


def _first_stage(problem: Problem, mode: str, case: Case, trials: Trials) -> tuple[str, Problem]:
    """The first mode that shows the problem, and the problem as it is there, where its words may differ."""
    modes = list(STAGES)
    before_others = ["eager"] if mode in OTHER_MODES else ["eager", "dynamo"]
    for earlier in modes[: modes.index(mode)] if mode in modes else before_others:
        for other in filter(problem.is_like, _problems(earlier, case, trials)):
            return earlier, other
    return mode, problem


def _explain_failure(result: CellResult, problem: Problem, stage: str, case: Case, trials: Trials) -> str:
    """Add the stage, the cause and a hint. Returns the script that shows a bug in Inductor, if that is the cause."""
    is_searched = stage == "eager" and not problem.is_deliberate and not problem.in_twin
    is_searched &= problem.check.startswith("raised") or (problem.outcome == "wrong" and not problem.cause)
    words = wording(
        problem, stage, case, trials[TrialKey("eager", None, Purpose.FIND_WRONG_CALL)] if is_searched else None
    )
    result.stage, result.traceback, result.output = stage, problem.traceback, trials[TrialKey(result.mode)].output
    result.cause, result.title, result.harm = words.cause, words.title, words.harm
    result.rule, result.hint = rule_for(problem, case), hint_for(problem, stage, case, words.culprit)
    if stage == "inductor" and (bug := inductor_bug(problem, trials)):
        result.cause, result.title = f"The bug is PyTorch's: {bug[0].cause}", ""
        result.message += f"\nThe bug is PyTorch's, and not the subject's. With plain tensors alone, {bug[0].message}"
        result.hint = "Report it to PyTorch: the repro needs only torch. Until it is fixed, compute this another way."
        return bug[1]
    if (
        is_searched
        and not problem.sample
        and (advice := tolerance_advice(trials[TrialKey("eager")].problems, words.culprit))
    ):
        result.message += f"\n{advice}"
        result.cause, result.title, result.hint = "Its products are slightly off, by more than its tolerance", "", ""
    elif words.remark:
        result.message += f"\n{words.remark}"
    return ""
