"""Running many programs, and turning each different failure into a shortest program with a verdict."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torchconform.catalog import Case, cases_in
from torchconform.explore.generate import generate
from torchconform.explore.ops import OPS
from torchconform.explore.program import RULE, Program
from torchconform.isolation import Died, isolated
from torchconform.judge import SECOND_ROUND
from torchconform.loading import load_subject
from torchconform.reports.results import FAILURES, CellId, CellResult, Outcome
from torchconform.runner import Runner
from torchconform.trial import Problem, run_trial, without_figures

# Failures that look alike may have different causes, so a few of each look are shrunk.
SHRUNK_PER_SYMPTOM = 3


class Symptom(NamedTuple):
    """What a failure looks like. Shrinking keeps it."""

    outcome: Outcome
    op: str = ""
    words: str = ""

    @classmethod
    def of(cls, program: Program, found: Problem | CellResult) -> "Symptom":
        # The pool's messages begin with the tensor that is wrong, and end with the step that was checked.
        subject = re.split(r":| has ", found.message.removeprefix(SECOND_ROUND))[0]
        named = re.findall(r"\bt\d+\b", subject)
        op = next((step.op for step in program.steps if step.result in named[-1:]), "")
        words = subject if found.check == "assertion" else found.cause or found.check
        return cls(found.outcome, op, without_figures(re.sub(r"\b[tx]\d+\b", "t", words)))


@contextmanager
def _as_case(program: Program) -> Iterator[Case]:
    with tempfile.TemporaryDirectory(prefix="torchconform-") as folder:
        path = Path(folder, "explore.py")
        path.write_text(program.source())
        yield cases_in(path)[0]


class Search:
    """One subject in one mode."""

    def __init__(self, runner: Runner, subject: str, mode: str, device: str, seed: int) -> None:
        self.runner, self.seed = runner, seed
        self.cell = CellId(subject, "explore.programs", "", device, mode)
        self.tried = 0
        self.findings: dict[tuple[Symptom, str], CellResult] = {}
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._shrunk: Counter[Symptom] = Counter()

    def advance(self, count: int, dtypes: list[str]) -> None:
        """Run `count` more programs."""
        self.runner.warm_up(self.cell.mode)
        programs = generate(count, f"{self.seed}/{self.tried}", tuple(dtypes), self.cell.mode != "eager")
        tried = list(zip(programs, self._symptoms(programs), strict=True))
        # A subject that refuses many ops would otherwise end most programs before their second step.
        if refused := [program for program, symptom in tried if symptom.outcome == "unsupported"]:
            with suppress(Died):
                trimmed = isolated(lambda: list(map(self._without_refusals, refused)), self.runner.timeout)
                tried = [pair for pair in tried if pair[1].outcome != "unsupported"]
                tried += zip(trimmed, self._symptoms(trimmed), strict=True)
        for program, symptom in tried:
            worth_a_look = symptom.outcome in FAILURES and self._shrunk[symptom] < SHRUNK_PER_SYMPTOM
            outcome = self._investigate(program, symptom) if worth_a_look else symptom.outcome
            self._outcomes[program.dtype][outcome] += 1
        self.tried += count

    def results(self) -> list[CellResult]:
        """A cell for each finding, and one for each dtype that counts its programs."""
        totals = []
        for dtype, outcomes in sorted(self._outcomes.items()):
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
            outcome: Outcome = "pass" if outcomes["pass"] else "unsupported"
            note = f"{outcomes.total()} programs in {dtype}, {self.cell.mode}, from seed {self.seed}: {counts}"
            totals.append(CellResult(*self.cell._replace(dtype=dtype), outcome, rule=RULE, message=note, note=note))
        return [*self.findings.values(), *totals]

    def _symptoms(self, programs: list[Program]) -> Iterator[Symptom]:
        """In eager mode the programs share a process, unless one of them kills it."""
        if self.cell.mode == "eager":
            with suppress(Died):
                return iter(
                    isolated(lambda: [self._glance(p, self.cell.subject) for p in programs], self.runner.timeout)
                )
        return (Symptom.of(program, self._judge(program)) for program in programs)

    def _first_problem(self, program: Program, subject: str) -> Problem | None:
        with _as_case(program) as case:
            trial = run_trial(case, load_subject(subject), program.dtype, self.cell.device, "eager", rounds=1)
        return next(iter(trial.problems), None)

    def _glance(self, program: Program, subject: str) -> Symptom:
        """One eager run, without the controls. Whatever it suspects is judged in full before it counts."""
        problem = self._first_problem(program, subject)
        return Symptom.of(program, problem) if problem else Symptom("pass")

    def _without_refusals(self, program: Program) -> Program:
        problem = self._first_problem(program.unfused(), self.cell.subject)
        if problem and problem.outcome == "unsupported":
            rest = program.without_line(problem.place)
            if rest != program and any(OPS[step.op].compiled for step in rest.steps):
                return self._without_refusals(rest)
        return program

    def _judge(self, program: Program, with_script: bool = False) -> CellResult:
        with _as_case(program) as case:
            result = self.runner.judge(self.cell._replace(case=case.name, dtype=program.dtype), case)
            if with_script and result.failed:
                result.script = self.runner.script(case, result)
        return result

    def _investigate(self, program: Program, symptom: Symptom) -> Outcome:
        if not (verdict := self._judge(program)).failed:
            return verdict.outcome
        self._shrunk[symptom] += 1
        shortest = self._shrink(program, symptom)
        result = self._judge(shortest, with_script=True)
        if not result.failed:
            # Shrinking led to a limit of PyTorch's that looks the same.
            shortest, result = program, self._judge(program, with_script=True)
        ops = "_".join(step.op for step in shortest.steps)
        if result.failed and (symptom, ops) not in self.findings:
            earlier = sum(known == ops for _, known in self.findings)
            steps = "; ".join(f"{step.result} = {step.expression}" for step in shortest.steps)
            self.findings[symptom, ops] = replace(
                result,
                case=f"explore.{ops}" + (f"-{earlier + 1}" if earlier else ""),
                message=f"{result.message}\nProgram: {steps}",
                cause=result.cause.replace("explore: ", f"{ops}: ", 1),
            )
        return verdict.outcome

    def _shrink(self, program: Program, symptom: Symptom) -> Program:
        candidates = list(dict.fromkeys(program.shorter()))
        valid = isolated(
            lambda: [c for c in candidates if self._glance(c, "dense").outcome == "pass"], self.runner.timeout
        )
        alike = (c for c, seen in zip(valid, self._symptoms(valid), strict=True) if seen == symptom)
        return self._shrink(shorter, symptom) if (shorter := next(alike, None)) else program
