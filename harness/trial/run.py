"""Running a case once, in this process, with one subject in one mode, and noting what went wrong."""

import contextlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from torchconform.plan.catalog import Case
from torchconform.subjects import Subject
from torchconform.trial import building, pinning
from torchconform.trial.assertions import Reached
from torchconform.trial.case_files import function_of
from torchconform.trial.cell import Built, Cell, Setting
from torchconform.trial.exceptions import problem_from
from torchconform.trial.modes import Compiler
from torchconform.trial.observer import watching
from torchconform.trial.owners import Owners
from torchconform.verdict.records import ROUNDS, Problem, Sample, Trial


def seed_for(case: Case, dtype: str, round: int) -> int:
    """The same for every subject and mode, so that controls and stages see the same numbers."""
    return zlib.crc32(f"{case.name}/{dtype}/{round}".encode())


@dataclass
class Attempt:
    """A case with all that it runs on."""

    case: Case
    subject: Subject
    dtype: str
    device: str
    folder: Path
    compiler: Compiler | None = None
    rounds: int = ROUNDS
    promise: tuple[str, ...] = ()
    only_sample: str = ""
    sample_file: Path | None = None
    # Every subject that the twin has read, in all rounds.
    built: list[Built] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.owners = Owners(self.subject.convert or self.subject.build)

    def classify(self, error: BaseException, may_be_refusal: bool = True) -> Problem:
        return problem_from(error, self.case.path, self.owners, may_be_refusal)

    def run(self, classify: Callable[[BaseException], Problem] | None = None) -> Trial:
        with watching() as events:
            trial = Trial(events=events, finished=True)
            for round in range(self.rounds):
                for problem in self._round(round, trial, classify or self.classify):
                    if not any(map(problem.is_like, trial.problems)):
                        trial.problems.append(replace(problem, round=round))
                if self.compiler:
                    trial.graphs = self.compiler.graphs
                    if round == 0:
                        trial.regions, trial.first_graphs = self.compiler.regions, self.compiler.graphs
                if not trial.finished:
                    break
        trial.note = "pinning was emulated" if pinning.is_emulated() else ""
        trial.is_opaque = any(map(_is_opaque, self.owners.types))
        return trial

    def _round(self, round: int, trial: Trial, classify: Callable[[BaseException], Problem]) -> list[Problem]:
        function, seed = function_of(self.case), seed_for(self.case, self.dtype, round)
        dtype = getattr(torch, self.dtype)
        setting = Setting(
            self.subject,
            dtype,
            self.device,
            seed,
            self.folder,
            self.owners,
            trial.events,
            self.promise,
            self.only_sample,
            self.sample_file,
        )
        cell = twin = Cell(setting)
        try:
            Reached.kinds.clear()
            if not self.case.settings.own_twin:
                with twin.watch if round == 0 else contextlib.nullcontext():
                    function(twin)
            # An assertion inside a compiled function cannot be noted, so there the twin's stand for it.
            if not self.compiler:
                Reached.kinds.clear()
            cell = Cell(setting, twin, self.compiler)
            with building.joining(self.subject, dtype, self.device):
                function(cell)
        except BaseException as error:  # pytest.skip, pytest.raises and sys.exit raise no Exception.
            trial.finished = False
            ending = [_about(cell.sample, replace(classify(error), step=len(cell.seen), in_twin=cell.is_twin))]
        else:
            trial.computed = trial.computed or twin.watch.computed or self.case.settings.own_twin
            trial.refused_op = cell.refused_op
            has_own_evidence = self.case.settings.own_twin and cell.compared
            ending = _lack_of_evidence(cell, twin) if round == 0 and not has_own_evidence else []
        self.built += cell.built if self.case.settings.own_twin else twin.built
        return cell.differences + ending


def _is_opaque(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not hasattr(kind, "__tensor_flatten__")


def _about(sample: Sample | None, problem: Problem) -> Problem:
    if sample is None:
        return problem
    message = f"{problem.message}\nThe call: {sample.call}"
    return replace(problem, message=message, sample=sample)


def _lack_of_evidence(cell: Cell, twin: Cell) -> list[Problem]:
    watch, asserted = twin.watch, "assertion" in Reached.kinds
    looked = watch.looked or watch.used_values or "inspection" in Reached.kinds
    if not cell.got_subject:
        reason = "it never built the subject"
    elif len(cell.seen) != len(twin.seen) and not cell.differences:
        reason = f"it made {len(cell.seen)} comparisons on the subject, and {len(twin.seen)} as its own twin"
    elif cell.differences or ("tensors" in twin.compared and watch.used_values):
        return []
    elif asserted or twin.compared:
        if looked and (asserted or "others" in twin.compared):
            return []
        reason = "the subject took no part in what it checked"
    elif cell.seen:
        reason = "all that it compared was None or NaN"
    else:
        reason = "it reached no assert, and compared nothing with the dense twin"
    return [Problem("error", "checked nothing", f"the case checked nothing: {reason}")]
