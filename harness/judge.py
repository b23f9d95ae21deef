"""From trials to a verdict: whose fault a problem is, and at which stage it first appears."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

from torchconform.catalog import Case
from torchconform.control import CONTROLS, PLAIN
from torchconform.hints import hint_for
from torchconform.reports.results import STAGES, CellId, CellResult, CompilerEvent, Counts
from torchconform.trial import Problem, Trial, without_figures

# The verdict is the first of these that the cell has.
_PRECEDENCE = ("timeout", "crash", "wrong", "error", "unsupported", "torch_limit")
COMPILER_CHECKS = ("graph break", "recompile", "compiled nothing")
SECOND_ROUND = "with a second set of inputs, "


class Judge:
    """Judges one cell. `run(who, mode)` gives the trial of the subject or of a control, and runs when needed."""

    def __init__(self, cell: CellId, case: Case, run: Callable[[str, str], Trial]) -> None:
        self.cell, self.case, self.run = cell, case, functools.cache(run)

    def result(self) -> CellResult:
        trial = self.run(self.cell.subject, self.cell.mode)
        result = CellResult(*self.cell, "pass", rule=self.case.rule, graphs=trial.graphs, note=trial.note)
        verdicts = [(problem, *self._assign(problem)) for problem in self._problems(self.cell.mode)]
        if verdicts:
            # Among equals, the checks on values come first, as the trial lists them.
            problem, verdict, stage = min(verdicts, key=lambda v: _PRECEDENCE.index(v[1].outcome))
            result.outcome, result.message, result.check = verdict.outcome, verdict.message, verdict.check
            if problem.round and problem.check not in COMPILER_CHECKS:
                result.message = SECOND_ROUND + result.message
            if result.outcome == "unsupported":
                result.cause = without_figures(verdict.message)
            elif result.failed:
                result.stage, result.traceback = stage, verdict.traceback
                result.hint = hint_for(verdict, stage, self.case)
                result.cause = verdict.cause or self._cause(verdict, stage)
        if trial.events.graph_breaks or trial.events.recompiles:
            self._add_events(result, trial)
        return result

    def _assign(self, problem: Problem) -> tuple[Problem, str]:
        """The problem with the outcome that it deserves, and the first mode that shows it."""
        mode = self.cell.mode
        if problem.outcome == "timeout":
            return problem, ""
        if problem.outcome in ("unsupported", "error") or problem.check in COMPILER_CHECKS:
            # The compiler passes an exception on in many forms, a break among them. Eager mode shows what it is.
            for eager in self._problems("eager"):
                same_call = problem.check in COMPILER_CHECKS or problem.place == eager.place
                if eager.outcome in ("unsupported", "error") and same_call:
                    problem = eager
            if problem.outcome == "unsupported" and problem in self._problems("eager"):
                return problem, "eager"
        stage = self._first_stage(problem)
        for control in CONTROLS:
            # What already fails in eager mode is not excused by a limit of the compiler.
            for theirs in self._problems("eager" if stage == "eager" else mode, control):
                if theirs.is_like(problem):
                    message = f"{control} fails here too: {theirs.message}"
                    return replace(problem, outcome="torch_limit", message=message), stage
        if problem.outcome == "unsupported":
            message = f"it works in eager mode, and is refused under compile: {problem.message}"
            return replace(problem, outcome="error", message=message, cause=without_figures(problem.message)), stage
        return problem, stage

    def _first_stage(self, problem: Problem) -> str:
        modes = list(STAGES)
        for mode in modes[: modes.index(self.cell.mode)] if self.cell.mode in modes else ["eager"]:
            if any(problem.is_like(earlier) for earlier in self._problems(mode)):
                return mode
        return self.cell.mode

    def _problems(self, mode: str, who: str = "") -> list[Problem]:
        trial = self.run(who or self.cell.subject, mode)
        found = list(trial.problems)
        if not who and trial.finished and not trial.used_subject:
            return [Problem("wrong", "checked nothing", "the case never built the subject, so it checked nothing")]
        if mode == "eager":
            return found
        if any(problem.outcome == "unsupported" for problem in found):
            # Dynamo breaks the graph at a refused op, and then the op is refused again.
            return found
        breaks = [] if self.case.settings.counts_only else self._graph_breaks(trial, mode, who)
        if trial.finished and not trial.graphs and not breaks:
            found.append(Problem("wrong", "compiled nothing", "nothing was compiled, so nothing was checked"))
        # A break makes graphs of its own, which are not a second fault.
        explained = breaks and not trial.events.recompiles
        return found + breaks + ([] if explained else self._recompiles(trial, mode, who))

    def _graph_breaks(self, trial: Trial, mode: str, who: str) -> list[Problem]:
        problems = []
        # Dynamo reports an op that is refused for fake tensors as a break, and then runs it uncompiled.
        refused = any(event.reason.startswith("NotImplementedError") for event in trial.events.graph_breaks)
        # A break is logged at the case's line first, and then at the subject's own, which says more.
        for event in reversed(trial.events.graph_breaks):
            shared = bool(who) or self._control_breaks_too(event, trial, mode)
            if shared and self.case.settings.may_break and trial.graphs:
                continue
            message = f"graph break at {event.location}: {event.reason}"
            place = _kind(event) if shared else (event.reason, event.location)
            cause = f"graph break: {without_figures(event.reason)}"
            problems.append(Problem("error" if refused else "wrong", "graph break", message, place, cause=cause))
        return problems

    def _control_breaks_too(self, event: CompilerEvent, trial: Trial, mode: str) -> bool:
        for control in CONTROLS:
            theirs = self.run(control, mode).events.graph_breaks
            alike = [other for other in theirs if _kind(other) == _kind(event)]
            ours = [other for other in trial.events.graph_breaks if _kind(other) == _kind(event)]
            # The same break can be located inside the subject's __torch_function__, so counts decide first.
            if len(ours) <= len(alike) or any(other.location == event.location for other in alike):
                return True
        return False

    def _recompiles(self, trial: Trial, mode: str, who: str) -> list[Problem]:
        events = trial.events.recompiles
        reason = f"{events[-1].reason} (at {events[-1].location})" if events else "other frames were compiled"
        cause = f"recompile: {without_figures(events[-1].reason)}" if events else reason
        if not who and (events or trial.first_graphs > trial.regions):
            budget = 0
            for control in CONTROLS:
                budget = max(budget, self.run(control, mode).first_graphs + self.case.settings.spare_graphs)
                if trial.first_graphs <= budget:
                    break
            else:
                message = f"{trial.first_graphs} graphs, where the controls allow {budget}: {reason}"
                return [Problem("wrong", "recompile", message, "budget", cause=cause)]
        if trial.graphs > trial.first_graphs:
            message = f"it compiled again for a second, equivalent input: {reason}"
            return [Problem("wrong", "recompile", message, "second round", cause=cause, round=1)]
        return []

    def _cause(self, problem: Problem, stage: str) -> str:
        topic = self.case.name.partition(".")[0]
        if problem.check == "assertion":
            # Words alone name one defect wherever it shows. Figures do not, so the topic narrows those down.
            words = without_figures(problem.message)
            what, colon, _ = words.partition(": ")
            return words if not re.search(r"\d", problem.message) else f"{topic}: {what}{colon and ' is wrong'}"
        return f"{topic}: wrong {problem.check}, from {STAGES.get(stage, stage)} on"

    def _add_events(self, result: CellResult, trial: Trial) -> None:
        if result.outcome == "unsupported":
            return
        mode = self.cell.mode
        plain = self.run(PLAIN, mode)
        result.plain = Counts(plain.graphs, len(plain.events.graph_breaks), len(plain.events.recompiles))
        result.graph_breaks = [
            replace(event, in_control=self._control_breaks_too(event, trial, mode))
            for event in trial.events.graph_breaks
        ]
        over_budget = bool(self._recompiles(trial, mode, ""))
        result.recompiles = [
            replace(event, in_control=not over_budget or event in plain.events.recompiles)
            for event in trial.events.recompiles
        ]


def _kind(event: CompilerEvent) -> str:
    return event.reason.partition(": ")[0]
