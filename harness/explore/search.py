"""Running many programs, and turning each different failure into a shortest program with a verdict."""

import re
import zlib
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from torchconform.engine.engine import Engine
from torchconform.explore.generate import generate
from torchconform.explore.ops import OPS
from torchconform.explore.program import RULE, Program
from torchconform.plan.catalog import Case
from torchconform.reports.format.results import BREAKS_ITS_RULE, FAILURES, CellId, CellResult, Outcome
from torchconform.verdict.judge import SECOND_ROUND
from torchconform.verdict.records import Control, Problem, Purpose, TrialKey, without_details

# Failures that look alike may have different causes, so a few of each look are shrunk.
SHRUNK_PER_SIGNATURE = 3


class Signature(NamedTuple):
    """What a failure looks like. Shrinking keeps it."""

    outcome: Outcome
    op: str = ""
    words: str = ""

    @classmethod
    def of(cls, program: Program, found: Problem | CellResult) -> Signature:
        # The pool's messages begin with the tensor that is wrong, and end with the step that was checked.
        subject = re.split(r":| has ", found.message.removeprefix(SECOND_ROUND))[0]
        named = re.findall(r"\bt\d+\b", subject)
        op = next((step.op for step in program.steps if step.result in named[-1:]), "")
        words = subject if found.check == "assertion" else found.cause or found.check
        return cls(found.outcome, op, without_details(re.sub(r"\b[tx]\d+\b", "t", words)))


class Exploration:
    """One subject in one mode."""

    def __init__(self, engine: Engine, subject: str, mode: str, device: str, seed: int) -> None:
        self.engine, self.seed = engine, seed
        self._folder = engine.new_path()
        self._folder.mkdir()
        self.cell = CellId(subject, "explore.programs", "", device, mode)
        self.tried = 0
        self.findings: dict[tuple[Signature, str], CellResult] = {}
        self._outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self._clean_refusals: set[str] = set()
        self._shrunk: Counter[Signature] = Counter()

    def advance(self, count: int, dtypes: list[str]) -> None:
        """Run `count` more programs."""
        programs = generate(count, f"{self.seed}/{self.tried}", tuple(dtypes), self.cell.mode != "eager")
        for program in programs:
            # A subject that refuses many ops would otherwise end most programs before their second step.
            if (signature := self._signature(program)).outcome == "unsupported":
                signature = self._signature(program := self._without_refusals(program))
            worth_a_look = signature.outcome in FAILURES and self._shrunk[signature] < SHRUNK_PER_SIGNATURE
            outcome = self._investigate(program, signature) if worth_a_look else signature.outcome
            self._outcomes[program.dtype][outcome] += 1
        self.tried += count

    def results(self) -> list[CellResult]:
        """A cell for each finding, and one for each dtype that counts its programs."""
        totals = []
        for dtype, outcomes in sorted(self._outcomes.items()):
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
            outcome: Outcome = "pass" if outcomes["pass"] else "unsupported" if outcomes["unsupported"] else "not_run"
            note = f"{outcomes.total()} programs in {dtype}, {self.cell.mode}, from seed {self.seed}: {counts}"
            totals.append(CellResult(*self.cell._replace(dtype=dtype), outcome, rule=RULE, message=note, note=note))
        return [*self.findings.values(), *totals]

    def _as_case(self, program: Program) -> Case:
        source = program.source()
        path = self._folder / f"program_{zlib.crc32(source.encode()):x}_{len(source)}.py"
        if not path.exists():
            path.write_text(source)
        return Case("explore.program", path, "test_program", rule=RULE)

    def _signature(self, program: Program) -> Signature:
        """In eager mode this is from one trial, without the controls. What it suspects is judged before it counts."""
        found = self._first_problem(program) if self.cell.mode == "eager" else self._judge(program)
        return Signature.of(program, found) if found else Signature("pass")

    def _first_problem(self, program: Program, control: Control | None = None) -> Problem | None:
        cell, case = self.cell._replace(dtype=program.dtype), self._as_case(program)
        problems = self.engine.run_trial(cell, case, TrialKey("eager", control), False, rounds=1).problems
        # Watching is slow, so a refusal is taken to be clean once it has been seen to be.
        if problems and problems[0].check == "refusal" and problems[0].message not in self._clean_refusals:
            watched = TrialKey("eager", None, Purpose.WATCH_REFUSAL)
            problems = self.engine.run_trial(cell, case, watched, False, rounds=1).problems
            self._clean_refusals.update(problem.message for problem in problems if problem.check == "refusal")
        return next(iter(problems), None)

    def _without_refusals(self, program: Program) -> Program:
        problem = self._first_problem(program.unfused())
        if problem and problem.outcome == "unsupported":
            rest = program.without_line(problem.line)
            if rest != program and any(OPS[step.op].compiled for step in rest.steps):
                return self._without_refusals(rest)
        return program

    def _judge(self, program: Program, with_script: bool = False) -> CellResult:
        case = self._as_case(program)
        result = self.engine.judge(self.cell._replace(case=case.name, dtype=program.dtype), case)
        if with_script and result.failed:
            result.script = self.engine.repro(case, result).script
        return result

    def _investigate(self, program: Program, signature: Signature) -> Outcome:
        if not (verdict := self._judge(program)).failed:
            return verdict.outcome
        self._shrunk[signature] += 1
        shortest = self._shrink(program, signature)
        result = self._judge(shortest, with_script=True)
        if not result.failed:
            # Shrinking led to a limit of PyTorch's that looks the same.
            shortest, result = program, self._judge(program, with_script=True)
        ops = "_".join(step.op for step in shortest.steps)
        if result.failed and (signature, ops) not in self.findings:
            earlier = sum(known == ops for _, known in self.findings)
            steps = "; ".join(f"{step.result} = {step.expression}" for step in shortest.steps)
            self.findings[signature, ops] = replace(
                result,
                case=f"explore.{ops}" + (f"-{earlier + 1}" if earlier else ""),
                options=[],
                message=f"{result.message}\nProgram: {steps}",
                cause=result.cause.replace(BREAKS_ITS_RULE + RULE.rstrip("."), f"The steps {ops} go wrong"),
            )
        return verdict.outcome

    def _shrink(self, program: Program, signature: Signature) -> Program:
        valid = (c for c in dict.fromkeys(program.shorter()) if not self._first_problem(c, Control.PLAIN))
        alike = (candidate for candidate in valid if self._signature(candidate) == signature)
        return self._shrink(shorter, signature) if (shorter := next(alike, None)) else program
