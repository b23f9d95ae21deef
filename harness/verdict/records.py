"""What trials are asked for, and what they report. A verdict is made from these records and nothing else."""

import enum
import re
import textwrap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchconform.reports.format.results import CompilerEvent, Outcome
from torchconform.reports.text import mask_numbers

# Each round has new values, so the second shows recompiles, and values that the first left in a graph.
ROUNDS = 2
# The `check` of a trial that met a breakpoint.
BREAKPOINT = "breakpoint"
# In the message of a build that failed, before the compiler's first error.
COMPILER_SAYS = "the C++ compiler says"


class Control(enum.Enum):
    """The tensors that are known to be sound."""

    PLAIN = "a plain tensor"
    WRAPPER = "a minimal wrapper subclass"
    FUNCTION_WRAPPER = "a minimal wrapper with __torch_function__"
    # It excuses only exceptions from the compiler, and sets no budget of graphs.
    NESTED_WRAPPER = "a minimal wrapper around another"


FLAT_CONTROLS = (Control.PLAIN, Control.WRAPPER, Control.FUNCTION_WRAPPER)


class Purpose(enum.Enum):
    """Why a trial runs. All but the first and the last look closer at a problem that an earlier trial had."""

    CHECK = enum.auto()
    # Watch the subject's own code, to see that it chose to refuse and left its inputs alone.
    WATCH_REFUSAL = enum.auto()
    # Name the first call whose result differs from the dense one.
    FIND_WRONG_CALL = enum.auto()
    # Keep the subject's values, and then give them to a control, to see whether it goes wrong in the same way.
    RECORD_VALUES = enum.auto()
    REPLAY_VALUES = enum.auto()
    # Write each graph that Inductor gets as a script, and then run those scripts without the subject.
    CAPTURE_GRAPHS = enum.auto()
    TRY_GRAPHS = enum.auto()
    # Note which lines of the subject's code run.
    MEASURE_COVERAGE = enum.auto()


class TrialKey(NamedTuple):
    """One of the trials of a cell's case, dtype and device."""

    mode: str
    # None stands for the cell's subject.
    control: Control | None = None
    purpose: Purpose = Purpose.CHECK
    # For a case that makes many calls, the `Sample.key` of the only one to make.
    sample: str = ""

    @property
    def follows(self) -> TrialKey | None:
        """The subject's trial whose record this one works on."""
        earlier = {Purpose.REPLAY_VALUES: Purpose.RECORD_VALUES, Purpose.TRY_GRAPHS: Purpose.CAPTURE_GRAPHS}
        return self._replace(control=None, purpose=earlier[self.purpose]) if self.purpose in earlier else None


class Sketch(NamedTuple):
    """Wrong values, as a few random projections. Two sketches are about as far apart as their tensors."""

    projections: list[float]
    tolerance: float
    # The root mean square of the right values, and the tolerance that was applied to them.
    size: float = 1
    allowed: float = 0


class Fault(enum.Enum):
    """How one call can go wrong. Each completes a sentence that begins with the call."""

    VALUES = "gives wrong values"
    IGNORED = "ignores an argument"
    SHAPE = "gives the wrong shape"
    VIEW = "gives the wrong view"
    DTYPE = "gives the wrong dtype"
    DEVICE = "gives a result on the wrong device"
    NO_GRADIENT = "cuts its result off from autograd"
    LOST_WRITE = "leaves its target unchanged"
    STORED = "stores wrong values in its target"
    CHANGES_INPUT = "changes a tensor that it should only read"
    NO_VIEW = "gives a copy where a view is due"
    SHARES = "gives a result that shares memory with its input"
    REBINDS = "replaces its target's inner tensors, which leaves its views behind"


class Culprit(NamedTuple):
    call: str
    fault: Fault
    # Where the subject's own code answered it.
    place: str
    # The one that it ignores.
    argument: str = ""


class Sample(NamedTuple):
    """The one call, among the many that a case makes, that a problem is about."""

    key: str
    call: str
    # A file of one case that makes just this call, for its repro.
    source: str


@dataclass(frozen=True)
class Problem:
    # The outcome that it earns by itself, before other trials are consulted.
    outcome: Outcome
    # What failed, such as "values of the result" or "raised RuntimeError".
    check: str
    message: str
    # How many comparisons with the twin came before it.
    step: int = 0
    # For an exception, the line of the case's function that it passed through.
    line: int = 0
    # For an exception, the function that raised it. For a graph break or a recompile, its kind.
    origin: str = ""
    # The message without what differs between two subjects that meet the same limit.
    gist: str = ""
    sketch: Sketch | None = None
    # The line that names its finding, where the trial can tell.
    cause: str = ""
    # The same with its dtypes and numbers, where it has any.
    title: str = ""
    traceback: str = ""
    round: int = 0
    # It arose while the case ran as its own dense twin.
    in_twin: bool = False
    # An exception from inside PyTorch, and not from the case or the subject.
    raised_by_torch: bool = False
    # For a refusal, the op that the subject was asked for.
    refused_op: str = ""
    # For wrong values that a `Subject`'s tolerance could excuse, the least bound under which they would pass.
    explained_by: float = 0
    # What the comparison multiplies that tolerance by.
    depth: float = 1
    sample: Sample | None = None
    # For an exception, the innermost line of the subject's own code that it passed through.
    place: str = ""
    # That line is a `raise` or an `assert`.
    is_deliberate: bool = False
    # The lines of cases and of their helpers that led to it, the outermost first.
    path: tuple[tuple[str, int], ...] = ()
    # What was compared with the twin's: one tensor, one that was plain, a nest of values, or any of these.
    form: Literal["tensor", "plain", "nest", "unknown"] = "tensor"

    def is_like(self, other: Problem) -> bool:
        """Whether the same check failed at the same place."""
        return (self.check, self.step, self.line, self.origin) == (other.check, other.step, other.line, other.origin)


@dataclass
class Events:
    graph_breaks: list[CompilerEvent] = field(default_factory=list)
    recompiles: list[CompilerEvent] = field(default_factory=list)
    # For a case that makes many calls, the first that broke the graph.
    sample: Sample | None = None


@dataclass
class Trial:
    problems: list[Problem] = field(default_factory=list)
    events: Events = field(default_factory=Events)
    # The functions given to the compiler in the first round, and the graphs that it made of them.
    regions: int = 0
    first_graphs: int = 0
    # The graphs of all rounds.
    graphs: int = 0
    # No exception ended it.
    finished: bool = False
    # The case ran an op on the subject, and did not only look at it.
    computed: bool = False
    # The subject has a __torch_dispatch__ and no __tensor_flatten__, so Dynamo does not take it for a tensor.
    is_opaque: bool = False
    note: str = ""
    # The first op that was refused in a case that went on after that.
    refused_op: str = ""
    # No other trial had run in its process.
    alone: bool = False
    # What went wrong when it first ran, after other trials, if nothing did when it then ran alone.
    in_batch: Problem | None = None
    # The answer of FIND_WRONG_CALL, and the unusual ways into the subject's code that were taken, the latest last.
    culprit: Culprit | None = None
    entries: dict[str, str] = field(default_factory=dict)
    # What its process printed, if it had a problem.
    output: str = ""
    # The answer of RECORD_VALUES: what the subject made of each source, by the source's checksum.
    values: dict[int, bytes] = field(default_factory=dict)
    # The answer of CAPTURE_GRAPHS. For TRY_GRAPHS, the script that shows each of its problems.
    scripts: list[str] = field(default_factory=list)


class Missing(Exception):
    """A verdict needs a trial that has not run yet."""

    def __init__(self, key: TrialKey) -> None:
        self.key = key


class Trials(dict[TrialKey, Trial]):
    def __missing__(self, key: TrialKey) -> Trial:
        raise Missing(key)


class TrialsOfSample(Trials):
    """The same trials, each making just one of its case's calls. Those in `as_they_are` make them all."""

    def __init__(self, trials: Trials, sample: Sample, as_they_are: TrialKey) -> None:
        super().__init__({as_they_are: trials[as_they_are]})
        self._trials, self._sample = trials, sample

    def __missing__(self, key: TrialKey) -> Trial:
        return self._trials[key._replace(sample=self._sample.key)]


def without_details(text: str) -> str:
    """The text without the dtypes and numbers that differ between the cells that one defect fails."""
    text = re.sub(r"\b(?:torch\.|c10::)?(?:b?float\d*|half|double)\b", "DTYPE", text, flags=re.IGNORECASE)
    return textwrap.shorten(mask_numbers(text), 160, placeholder=" ...")
