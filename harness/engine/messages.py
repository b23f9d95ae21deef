"""What travels between the engine and its workers. All of it can be pickled, and read without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchconform.plan.catalog import Case
from torchconform.plan.selection import SubjectFacts
from torchconform.reports.format.results import CellResult
from torchconform.verdict.records import ROUNDS, Problem, Trial, TrialKey


@dataclass(frozen=True)
class Machine:
    # The versions for the report.
    environment: dict[str, str]
    gpus: int
    has_distributed: bool
    # It changes when another torch is installed.
    version_file: Path


@dataclass(frozen=True)
class TrialRequest:
    case: Case
    dtype: str
    key: TrialKey
    # A folder that does not exist yet, for the case's files.
    folder: Path
    # The worker will run no other trial, so it need not clean up.
    is_last: bool
    # The record of the trial that `key.follows` names.
    earlier: Trial | None = None
    rounds: int = ROUNDS
    # The uses that the cell's subject promises, and whether that is a whole layer.
    promise: tuple[str, ...] = ()
    is_layer: bool = False
    # Where the trials of a batch share the code that Inductor generates. None for one that runs alone.
    generated_code: Path | None = None
    # Where a case that makes many calls notes the one that it is making, as a `Sample` in JSON.
    sample_file: Path | None = None
    # Called in the worker just before the trial.
    before: Callable[[], object] | None = None


@dataclass(frozen=True)
class ReproRequest:
    case: Case
    result: CellResult
    # The one that decided the result. None for a pass.
    problem: Problem | None
    facts: SubjectFacts
    environment: dict[str, str]
    # For a graph break or a recompile, the graphs that are allowed.
    budget: int
    timeout: float
