"""What travels between the engine and its workers. All of it can be pickled, and read without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torchconform.plan.catalog import Case
from torchconform.verdict.records import ROUNDS, Trial, TrialKey


@dataclass(frozen=True)
class Machine:
    # The versions for the report.
    environment: dict[str, str]
    gpus: int
    has_distributed: bool


@dataclass(frozen=True)
class SubjectFacts:
    # Those that it can be built in.
    dtypes: list[str]
    # The uses that its `Subject` promises.
    promise: tuple[str, ...]
    # Its distribution, if it names one.
    package: str | None
    # The compiler's settings that its module changes, each as `name = value`.
    settings: list[str]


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
    # The uses that the cell's subject promises.
    promise: tuple[str, ...] = ()
    # Where the trials of a batch share the code that Inductor generates. None for one that runs alone.
    generated_code: Path | None = None
    # Called in the worker just before the trial.
    before: Callable[[], object] | None = None
