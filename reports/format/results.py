"""What a run found: the contents of results.json."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, get_args

from torchconform.reports.errors import UsageError
from torchconform.reports.format.uses import UseResult
from torchconform.reports.text import mask_numbers

Outcome = Literal["pass", "wrong", "error", "crash", "timeout", "unsupported", "torch_limit", "not_run"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FAILURES: tuple[Outcome, ...] = ("wrong", "error", "crash", "timeout")

# What a failure does to a user, the worst first: silently wrong values, a crash or a hang, a graph break, a recompile
# or wasted memory, anything else, and a bad call that is accepted or a refusal with the wrong exception.
Harm = Literal["values", "crash", "cost", "other", "lenient"]
HARMS: tuple[Harm, ...] = get_args(Harm)

# The default modes, in the order in which each adds a stage of the compiler.
STAGES = {"eager": "eager", "dynamo": "Dynamo", "aot_eager": "AOTAutograd", "inductor": "Inductor"}
# The `check` of a cell that is `not_run` because its rule cannot be checked on the subject.
DOES_NOT_APPLY = "does not apply"
# The same, for a rule about an ordinary weight, where the subject is a whole layer or has ranks of its own. That says
# nothing of the rule's use.
NEEDS_A_WEIGHT = "needs a weight"
# How a cause begins that can say no more than the rule does.
BREAKS_ITS_RULE = "It breaks this rule: "
# How the name of a subject begins that only the process which defined it can reach.
UNIMPORTABLE = "__main__:"


class CellId(NamedTuple):
    subject: str
    case: str
    dtype: str
    device: str
    mode: str

    def __str__(self) -> str:
        return "/".join(self)

    @classmethod
    def parse(cls, text: str) -> CellId:
        parts = text.split("/")
        if len(parts) != len(cls._fields) or not all(parts):
            raise UsageError(f"{text!r} is not a cell id: write subject/case/dtype/device/mode")
        return cls(*parts)


@dataclass
class CompilerEvent:
    """A graph break or a recompile. A recompile's reason is the guard that failed."""

    reason: str
    location: str
    # A control has it too, so it is PyTorch's or the scenario's, and not the subject's.
    in_control: bool = False
    # Which control that is, such as "a plain tensor". For a recompile, the one that needs as many graphs.
    control: str = ""

    @property
    def cause(self) -> str:
        """The reason's first line without its sizes, ids and addresses, so that like events fall together."""
        return mask_numbers(self.reason.strip().partition("\n")[0])


@dataclass
class Counts:
    graphs: int
    graph_breaks: int
    recompiles: int


@dataclass
class CellResult:
    subject: str
    case: str
    dtype: str
    device: str
    mode: str
    outcome: Outcome
    # Set on a failure, it is a known one. Set on any other outcome, the entry is stale, which fails the run.
    expected: bool = False
    message: str = ""
    seconds: float = 0.0
    graphs: int = 0
    graph_breaks: list[CompilerEvent] = field(default_factory=list)
    recompiles: list[CompilerEvent] = field(default_factory=list)
    # The plain tensor's counts in the same scenario. Measured when the subject has a break or a recompile.
    plain: Counts | None = None
    rule: str = ""
    # How subclasses usually keep the rule.
    hint: str = ""
    # The first mode in which the failure appears.
    stage: str = ""
    # Which check failed, such as "values" or "raised RuntimeError". No numbers, so it compares across runs.
    check: str = ""
    # One line. A subject's failures with the same cause are one finding.
    cause: str = ""
    # The cause with this cell's own call or words in it, where those say more.
    title: str = ""
    # One of HARMS.
    harm: str = ""
    traceback: str = ""
    # What a failing cell printed.
    output: str = ""
    # Qualifies the verdict, for example "pinning was emulated".
    note: str = ""
    # Why the failure is expected, from the expectations file.
    reason: str = ""
    # It failed, and did not when it ran again.
    flaky: bool = False
    # A standalone script, for cells that `torchconform repro` cannot rebuild from the id.
    script: str = ""
    # It passed without running an op on the subject: the case only built it and looked at it.
    only_inspected: bool = False
    # The op that the subject refused, such as aten.cat, where that can be told.
    refused_op: str = ""
    # The use that this case is essential to, and how many cases are essential to it in this mode.
    essential_to: str = ""
    essential_cases: int = 0
    # What `repro` and `bisect` need besides its id: its file of cases, and the promise that it ran under.
    options: list[str] = field(default_factory=list)

    @property
    def id(self) -> CellId:
        return CellId(self.subject, self.case, self.dtype, self.device, self.mode)

    @property
    def failed(self) -> bool:
        return self.outcome in FAILURES

    @property
    def settled_outcome(self) -> Outcome:
        """The outcome that counts between runs: a flake's failure does not."""
        return "pass" if self.flaky and self.failed else self.outcome

    @property
    def ran(self) -> bool:
        return self.outcome != "not_run" or self.check in (DOES_NOT_APPLY, NEEDS_A_WEIGHT)

    @property
    def was_declined(self) -> bool:
        """The subject could not be built from the case's tensor, so no op was tried."""
        return self.check in ("declined", "ruled out")

    @property
    def unexpected(self) -> bool:
        return self.failed != self.expected


@dataclass
class Results:
    # Always torch and python. Also torch_git, platform, compiler and each subject's package, as text.
    environment: dict[str, Any]
    cells: list[CellResult]
    # ISO 8601, in UTC.
    started: str = ""
    seconds: float = 0.0
    # "I/N" for one shard of a run.
    shard: str = ""
    # What is wrong with the run as a whole: it was interrupted, a shard is missing, the canary failed.
    problems: list[str] = field(default_factory=list)
    # A digest of the ids selected before sharding. Shards that differ in it are not of one run.
    selection: str = ""
    # One for each subject, use and mode. Empty in a shard, which holds too few cells to tell.
    uses: list[UseResult] = field(default_factory=list)

    @property
    def start_time(self) -> datetime | None:
        if not self.started:
            return None
        time = datetime.fromisoformat(self.started)
        if not 1970 <= time.year <= 9000:
            raise ValueError(f"the run cannot have started at {self.started}")
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)

    @property
    def shard_numbers(self) -> tuple[int, int] | None:
        if not self.shard:
            return None
        match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", self.shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise ValueError(f"the shard {self.shard!r} is not I/N with I from 1 to N")
        return int(match[1]), int(match[2])

    @property
    def ok(self) -> bool:
        unexpected = any(cell.unexpected for cell in self.cells)
        return bool(self.cells) and not (self.problems or unexpected or self.unproven)

    @property
    def unproven(self) -> list[tuple[str, str, str]]:
        """Each subject, mode and device that ran and computed nothing right. A shard is too small a part to tell."""
        groups = defaultdict(list)
        for cell in self.cells:
            groups[cell.subject, cell.mode, cell.device].append(cell)
        ran = {key: cells for key, cells in groups.items() if any(cell.ran for cell in cells)}
        return [] if self.shard else [key for key, cells in (ran or groups).items() if not _shows_it_works(cells)]


def _shows_it_works(cells: list[CellResult]) -> bool:
    passes = [cell for cell in cells if cell.outcome == "pass"]
    # A subject that refuses every op can still be built and looked at.
    if any(cell.check == "refusal" for cell in cells):
        return not all(cell.only_inspected for cell in passes)
    return bool(passes)
