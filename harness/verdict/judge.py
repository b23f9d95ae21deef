"""From a cell's trials to its outcome. An outcome that does not fail the run needs evidence; the rest fail."""

import re
from dataclasses import replace
from typing import NamedTuple

from torchconform.plan.catalog import Case
from torchconform.reports.format.results import STAGES, CellId, CellResult
from torchconform.verdict.compiling import COMPILER_CHECKS, add_events, problems_of
from torchconform.verdict.hints import hint_for
from torchconform.verdict.limits import control_that_fails_alike, inductor_bug
from torchconform.verdict.records import Control, Problem, Purpose, TrialKey, Trials, without_details

# The outcome is the first of these that one of the cell's problems earns.
_PRECEDENCE = ("timeout", "crash", "wrong", "error", "unsupported", "torch_limit", "not_run")
SECOND_ROUND = "with a second set of inputs, "
PYTORCH_BUG = "a bug in PyTorch"


class Verdict(NamedTuple):
    result: CellResult
    # For a bug in Inductor, a script that shows it with torch alone.
    torch_script: str = ""


def judge(cell: CellId, case: Case, trials: Trials) -> Verdict:
    """Raises `Missing` for the first trial that it needs and `trials` lacks."""
    trial = trials[TrialKey(cell.mode)]
    result = CellResult(*cell, "pass", rule=case.rule, graphs=trial.graphs, note=trial.note)
    assessed = [_assess(problem, cell.mode, case, trials) for problem in _problems(cell.mode, case, trials)]
    script = ""
    if assessed:
        # Among equals the first is taken, and a trial lists the checks on values first.
        problem, stage = min(assessed, key=lambda pair: _PRECEDENCE.index(pair[0].outcome))
        again = SECOND_ROUND if problem.round and problem.check not in COMPILER_CHECKS else ""
        result.outcome, result.check, result.message = problem.outcome, problem.check, again + problem.message
        result.cause = problem.cause
        if result.failed:
            script = _explain_failure(result, problem, stage, case, trials)
    else:
        result.only_inspected = not trial.computed
    if result.outcome not in ("unsupported", "not_run"):
        add_events(result, case.settings, trials)
    return Verdict(result, script)


def _problems(mode: str, case: Case, trials: Trials) -> list[Problem]:
    found = problems_of(TrialKey(mode), case.settings, trials)
    return [
        _watched(problem, trials) if mode == "eager" and problem.check == "refusal" else problem for problem in found
    ]


def _watched(refusal: Problem, trials: Trials) -> Problem:
    """What an exception that looks like a refusal turns out to be, when the subject's code is watched."""
    for seen in trials[TrialKey("eager", None, Purpose.WATCH_REFUSAL)].problems:
        if seen.line == refusal.line:
            return seen
    message = f"it refused, and did not when the case ran again: {refusal.message}"
    return replace(refusal, outcome="error", check="unsteady refusal", message=message)


def _assess(problem: Problem, mode: str, case: Case, trials: Trials) -> tuple[Problem, str]:
    """The problem with the outcome that it deserves, and the first mode that shows it."""
    if problem.outcome == "timeout":
        return problem, ""
    if problem.outcome == "not_run" or (problem.outcome == "unsupported" and problem.check != "refusal"):
        return problem, ""
    if problem.in_twin and any(map(problem.is_like, trials[TrialKey("eager", Control.PLAIN)].problems)):
        message = f"the case is broken, since it fails for plain tensors too: {problem.message}"
        return replace(problem, outcome="error", check="broken case", message=message, cause=case.name), "eager"
    if problem.outcome in ("unsupported", "error") or problem.check in COMPILER_CHECKS:
        # The compiler passes an exception on in many forms, a break among them. Eager mode shows what it is.
        for eager in _problems("eager", case, trials):
            same_call = problem.check in COMPILER_CHECKS or problem.line == eager.line
            if same_call and (eager.outcome in ("unsupported", "error") or eager.check == "damaged inputs"):
                problem = eager
        if problem.outcome == "unsupported":
            if problem in _problems("eager", case, trials):
                return problem, "eager"
            message = f"it works in eager mode, and is refused under compile: {problem.message}"
            return replace(problem, outcome="error", message=message), _first_stage(problem, mode, case, trials)
    stage = _first_stage(problem, mode, case, trials)
    # A limit of a later stage does not excuse what already fails before it.
    stages = dict.fromkeys([stage] if stage == "eager" else [stage, mode])
    if all(alike := [control_that_fails_alike(problem, each, case.settings, trials) for each in stages]) and alike[-1]:
        control, theirs = alike[-1]
        message = f"{control.value} fails here too: {theirs.message}"
        return replace(problem, outcome="torch_limit", message=message, cause=_cause(theirs, stage, case)), stage
    return problem, stage


def _first_stage(problem: Problem, mode: str, case: Case, trials: Trials) -> str:
    modes = list(STAGES)
    for earlier in modes[: modes.index(mode)] if mode in modes else ["eager"]:
        if any(map(problem.is_like, _problems(earlier, case, trials))):
            return earlier
    return mode


def _explain_failure(result: CellResult, problem: Problem, stage: str, case: Case, trials: Trials) -> str:
    """Add the stage, the cause and a hint. Returns the script that shows a bug in Inductor, if that is the cause."""
    result.stage, result.traceback = stage, problem.traceback
    result.cause, result.hint = _cause(problem, stage, case), hint_for(problem, stage, case)
    compares = problem.outcome == "wrong" and problem.check != "damaged inputs"
    if compares and stage == "eager" and case.settings.ranks == 1:
        if call := trials[TrialKey("eager", None, Purpose.FIND_WRONG_CALL)].wrong_call:
            result.cause = f"{call}() gives a wrong result"
    elif stage == "inductor" and (bug := inductor_bug(problem, trials)):
        result.cause = f"{PYTORCH_BUG}: {bug[0].cause}"
        result.message += f"\nThe bug is PyTorch's, and not the subject's. With plain tensors alone, {bug[0].message}"
        result.hint = "Report it to PyTorch: the repro needs only torch. Until it is fixed, compute this another way."
        return bug[1]
    return ""


def _cause(problem: Problem, stage: str, case: Case) -> str:
    if problem.cause:
        return problem.cause
    topic = case.name.partition(".")[0]
    if problem.check == "assertion":
        # Words alone name one defect wherever it shows. Numbers do not, so the topic narrows those down.
        words = without_details(problem.message)
        what, colon, _ = words.partition(": ")
        return words if not re.search(r"\d", problem.message) else f"{topic}: {what}{colon and ' is wrong'}"
    if problem.check in ("checked nothing", "compiled nothing"):
        return problem.message
    return f"{topic}: wrong {problem.check}, from {STAGES.get(stage, stage)} on"
