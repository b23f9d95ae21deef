"""What all searches over candidates share: trying each, and checking the ends and the answer."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import msgspec

from torchconform.bisect.observation import Observation, Symptom, Verdict
from torchconform.builds.environment import Environment, Unusable
from torchconform.reports.errors import UsageError
from torchconform.reports.files import write_atomically
from torchconform.reports.text import duration, plural


@dataclass
class Answer:
    # The last candidate known to behave as the older end does.
    before: str
    # Oldest first. The last has the change. Any others could not be judged, so may have it too.
    suspects: list[str]
    is_fix: bool


class Candidates(Protocol):
    good: str
    bad: str
    # Preparing a candidate costs much more than running it, so each gets its second run at once.
    slow_to_prepare: bool
    # What to look at when the ends behave alike.
    hint: str

    def describe(self, name: str) -> str: ...

    def prepare(self, name: str) -> AbstractContextManager[Environment]: ...

    def narrow(self, judge: Judge) -> Answer: ...


class Judge(Protocol):
    def __call__(self, name: str, remaining: int) -> Verdict: ...


class Search:
    def __init__(
        self,
        candidates: Candidates,
        observe: Callable[[Environment], Observation],
        folder: Path,
        script: Callable[[Environment], str] = lambda environment: "",
    ) -> None:
        self.candidates = candidates
        self._observe, self._script = observe, script
        self._journal = folder / "observations.json"
        self.seen: dict[str, Observation] = {}
        self._confirmed: set[str] = set()
        # A journal that cannot be read only costs the time to try its candidates again.
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self.seen = msgspec.json.decode(self._journal.read_bytes(), type=dict[str, Observation])
            progress(f"Resuming, with {plural(len(self.seen), 'candidate')} already tried.\n")

    def run(self) -> Answer:
        self.symptom = self._check_ends()
        answer = self.candidates.narrow(self._judge)
        # This catches a flake that slipped past the ends, and a subject that was edited before a resume.
        for name in (answer.before, answer.suspects[-1]):
            if name not in self._confirmed:
                self._try(name, "Confirming", runs=1)
        return answer

    def _check_ends(self) -> Symptom:
        cells = []
        for end, name in (("bad", self.candidates.bad), ("good", self.candidates.good)):
            seen = self.seen.get(name) or self._try(name, f"Checking the {end} end", runs=2)
            if seen.cell is None:
                raise UsageError(f"the {end} end, {self.candidates.describe(name)}, {seen.obstacle}")
            cells.append(seen.cell)
        bad, good = cells
        if symptom := Symptom.between(good, bad):
            return symptom
        at_good, at_bad = self.seen[self.candidates.good], self.seen[self.candidates.bad]
        if at_good.behaviour == at_bad.behaviour:
            raise UsageError(f"the ends do not differ: both give {at_bad}{self.candidates.hint}")
        advice = "swap --good and --bad" if Symptom.between(bad, good) else "choose a good end that passes"
        raise UsageError(f"the good end gives {at_good}, and the bad end gives {at_bad}: {advice}")

    def _judge(self, name: str, remaining: int) -> Verdict:
        if name not in self.seen:
            steps = plural(math.ceil(math.log2(remaining)), "step")
            runs = 2 if self.candidates.slow_to_prepare else 1
            self._try(name, f"{remaining:,} candidates, about {steps} left", runs, self.symptom)
        return self.symptom.judge(self.seen[name].cell)

    def _try(self, name: str, step: str, runs: int, symptom: Symptom | None = None) -> Observation:
        progress(f"{step}: {self.candidates.describe(name)} ... ")
        started = time.monotonic()
        try:
            with self.candidates.prepare(name) as environment:
                observations = [self._observe(environment) for _ in range(runs)]
                if name == self.candidates.bad and name not in self.seen and observations[-1].cell:
                    observations[-1].script = self._script(environment)
        except Unusable as error:
            observations = [Observation(obstacle=str(error))]
        seen = observations[-1]
        verdict = f"{symptom.judge(seen.cell)}: " if symptom else ""
        progress(f"{verdict}{seen} [{duration(time.monotonic() - started)}]\n")
        self._require_agreement(name, [*([self.seen[name]] if name in self.seen else []), *observations])
        if runs > 1:
            self._confirmed.add(name)
        self.seen.setdefault(name, seen)
        write_atomically(self._journal, [msgspec.json.encode(self.seen).decode()])
        return seen

    def _require_agreement(self, name: str, observations: Sequence[Observation]) -> None:
        first, last = observations[0], observations[-1]
        if first.behaviour != last.behaviour:
            raise UsageError(
                f"the cell is flaky, or its code changed during the search: "
                f"{self.candidates.describe(name)} gave {first}, and then {last}"
            )
        if last.cell and last.cell.flaky:
            raise UsageError(f"the cell is flaky on {self.candidates.describe(name)}")


def narrow_list(names: Sequence[str], is_fix: bool, judge: Judge) -> Answer:
    """Search candidates that are ordered oldest first, and whose ends are known to differ."""
    low, high = 0, len(names) - 1
    skipped: set[int] = set()
    while True:
        # Broken builds come in streaks, so the next try is the middle of the longest untried stretch.
        marks = [low, *sorted(index for index in skipped if low < index < high), high]
        start, end = max(pairwise(marks), key=lambda gap: gap[1] - gap[0])
        if end - start == 1:
            return Answer(names[low], list(names[low + 1 : high + 1]), is_fix)
        middle = (start + end) // 2
        verdict = judge(names[middle], high - low - (len(marks) - 2))
        if verdict == "can't tell":
            skipped.add(middle)
        elif (verdict == "good") == is_fix:
            high = middle
        else:
            low = middle


def progress(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
