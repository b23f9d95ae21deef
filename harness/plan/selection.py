"""Which cells a call asks for. `run`, `list` and the pytest plugin share these options."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchconform.plan.catalog import DTYPES, Case, is_sweep, topic_of
from torchconform.plan.modes import OTHER_MODES, abilities, runs_in
from torchconform.published import BUILT_IN
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import STAGES, CellId
from torchconform.reports.format.uses import USES
from torchconform.subjects import DEVICES

# Each may be given several times.
FILTERS = {
    "subject": ("S", "module:attribute, a name that `torchconform list subjects` shows, or all (default: nf4)"),
    "case": ("GLOB", "a topic, or cases such as 'linear.*' (default: all)"),
    "exclude": ("GLOB", "leave these topics or cases out"),
    "mode": ("M", f"{', '.join(STAGES)} (default: these four), {', '.join(OTHER_MODES)}, or a registered backend"),
    "dtype": (
        "D",
        f"{', '.join(DTYPES)}, or first, for the first that each subject takes (default: all)",
    ),
    "device": ("D", "cpu or cuda (default: those present)"),
    "use": ("NAME", f"promise that this works, and run only the general cases and its own: {', '.join(USES)}"),
    "cell": ("ID", "one cell, as subject/case/dtype/device/mode"),
}


def add_filters(add_option: Callable[..., Any]) -> None:
    for name, (metavar, text) in FILTERS.items():
        add_option(f"--{name}", action="append", default=[], metavar=metavar, help=text)
    add_option("--shard", default="", metavar="I/N", help="only the I-th of N even parts, counting from 1")


def _choices(kind: str, given: Iterable[str], known: Iterable[str], also: str = "") -> None:
    for name in given:
        if name not in known:
            raise UsageError(f"unknown {kind} {name!r}: choose from {', '.join(known)}{also}")


@dataclass
class SubjectFacts:
    """What building a subject once has shown. The defaults stand for one that cannot be built here."""

    # Those that it can be built in.
    dtypes: list[str] = field(default_factory=lambda: list(DTYPES))
    # The uses that its `Subject` promises.
    promise: tuple[str, ...] = ()
    package: str | None = None
    ranks: int = 1
    joins: bool = False
    # It comes from converting a model; its weight cannot stand for the converted layer.
    is_model: bool = False
    is_layer: bool = False
    # It has __torch_function__ alone, and so needs no dequantize().
    holds_its_values: bool = False
    # The compiler's settings that its module changes, each as `name = value`.
    settings: list[str] = field(default_factory=list)
    # The folders of the user's code that it has imported, and the installed modules, with their files.
    own_code: set[Path] = field(default_factory=set)
    libraries: dict[str, Path] = field(default_factory=dict)

    def gets(self, case: Case) -> bool:
        kinds = {
            "": True,
            "weights": not self.is_layer,
            "layers": self.is_layer,
            "models": self.is_model or self.is_layer,
        }
        return kinds[case.settings.only_for]

    def misfit(self, case: Case, mode: str) -> str:
        """Why the case cannot be put to this kind of subject, if it cannot."""
        if case.settings.ranks > 1 and self.ranks > 1:
            return "the case spreads a weight over ranks, and the subject has ranks of its own"
        if self.joins and (case.settings.cannot_join or not abilities(mode).just_in_time):
            return "the subject takes no plain operand, and here it meets one where its join cannot step in"
        return ""


@dataclass
class Offer:
    """What only a process with torch can tell: the devices present, and what each subject takes and promises."""

    devices: list[str]
    subjects: dict[str, SubjectFacts] = field(default_factory=lambda: defaultdict(SubjectFacts))


@dataclass(frozen=True)
class Selection:
    subjects: tuple[str, ...]
    globs: tuple[str, ...]
    excluded: tuple[str, ...]
    modes: tuple[str, ...]
    # When these two are empty, the offer decides.
    dtypes: tuple[str, ...]
    devices: tuple[str, ...]
    cells: tuple[CellId, ...]
    shard: str
    uses: tuple[str, ...]
    # The modes were asked for, and are not just the default.
    has_modes: bool
    in_first_dtype: bool

    @classmethod
    def of(cls, **filters: list[str]) -> Selection:
        return cls.from_options(SimpleNamespace(**{name: filters.get(name, []) for name in FILTERS}, shard=""))

    @classmethod
    def from_options(cls, options: Any) -> Selection:
        cells = tuple(dict.fromkeys(map(CellId.parse, options.cell)))
        given = {
            name: tuple(dict.fromkeys(getattr(options, name)))
            for name in FILTERS
            if name not in ("cell", "use", "exclude")
        }
        if cells:
            if other := next((name for name, values in given.items() if values), None):
                raise UsageError(f"--cell names whole cells, so it cannot be combined with --{other}")
            given = {name: tuple(dict.fromkeys(getattr(cell, name) for cell in cells)) for name in given}
        if "all" in given["subject"]:
            here = [
                name for name, subject in BUILT_IN.items() if set(given["device"] or ["cpu"]) & set(subject.devices)
            ]
            given["subject"] = tuple(dict.fromkeys([*here, *(name for name in given["subject"] if name != "all")]))
        own = re.compile(r"[\w.]+:[\w.]+")
        _choices(
            "subject",
            itertools.filterfalse(own.fullmatch, given["subject"]),
            BUILT_IN,
            ", or module:attribute",
        )
        _choices("use", options.use, USES)
        in_first_dtype = given["dtype"] == ("first",) and not cells
        _choices("dtype", () if in_first_dtype else given["dtype"], DTYPES, ", or first alone")
        _choices("device", given["device"], DEVICES)
        shard = re.fullmatch(r"(\d+)/(\d+)", options.shard or "1/1")
        if not shard or not 1 <= int(shard[1]) <= int(shard[2]):
            raise UsageError(f"--shard {options.shard} is not I/N with I from 1 to N")
        return cls(
            subjects=given["subject"] or ("nf4",),
            globs=given["case"],
            excluded=tuple(options.exclude),
            modes=given["mode"] or tuple(STAGES),
            dtypes=() if in_first_dtype else given["dtype"],
            in_first_dtype=in_first_dtype,
            devices=given["device"],
            cells=cells,
            shard=options.shard and f"{int(shard[1])}/{int(shard[2])}",
            has_modes=bool(given["mode"]),
            uses=tuple(dict.fromkeys(options.use)),
        )

    def may_want(self, file: Path) -> bool:
        """False if no case in the file can match, which saves importing it."""
        topics = [glob.partition(".")[0] for glob in self.globs]
        if topic_of(file) in self.excluded:
            return False
        if is_sweep(file) and not self._names(file) and "eager" not in self.modes:
            return False
        return not topics or any(
            re.search(r"[*?[]", topic) or topic_of(file).partition(".")[0] == topic for topic in topics
        )

    def promise(self, subject: str, offer: Offer) -> tuple[str, ...]:
        """The uses that must work. Empty if nothing is promised. --use replaces what the `Subject` says."""
        return self.uses or offer.subjects[subject].promise

    def is_wanted(self, case: Case, subject: str, offer: Offer) -> bool:
        return offer.subjects[subject].gets(case) and case.is_wanted_under(self.promise(subject, offer))

    def cells_of(self, case: Case, offer: Offer) -> list[CellId]:
        if self.globs and not any(matches(case.name, glob) for glob in self.globs):
            return []
        if any(matches(case.name, glob) for glob in self.excluded):
            return []
        modes = [mode for mode in self.modes if runs_in(case, mode)]
        dtypes = [dtype for dtype in self.dtypes or DTYPES if dtype in (case.settings.dtypes or DTYPES)]
        if is_sweep(case.path):
            modes = modes if self.has_modes and self._names(case.path) else [mode for mode in modes if mode == "eager"]
        subjects = [name for name in self.subjects if self.cells or self.is_wanted(case, name, offer)]
        product = itertools.product(subjects, [case.name], dtypes, self.devices or offer.devices, modes)
        cells = [cell for cell in map(CellId._make, product) if not self.cells or cell in self.cells]
        in_first_dtype = [cell for cell in cells if cell.dtype == offer.subjects[cell.subject].dtypes[0]]
        if self.in_first_dtype or (is_sweep(case.path) and not (self.dtypes and self._names(case.path))):
            return in_first_dtype
        if case.compile_in_one_dtype and not self.dtypes:
            return [cell for cell in cells if cell.mode == "eager" or cell in in_first_dtype]
        return cells

    def _names(self, file: Path) -> bool:
        return any(glob.partition(".")[0] == topic_of(file) for glob in self.globs)


def matches(name: str, glob: str) -> bool:
    """A topic selects its cases, and a case's name its variants."""
    return fnmatch.fnmatchcase(name, glob) or glob in (name, name.partition(".")[0], name.partition("-")[0])
