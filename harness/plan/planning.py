"""From files of cases to the cells of a run, in the order in which to run them."""

import difflib
import hashlib
from collections import Counter
from pathlib import Path
from typing import Protocol

from torchconform.plan.catalog import Case, topic_of
from torchconform.plan.selection import Offer, Selection, matches
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import STAGES, CellId


class Source(Protocol):
    """What only a process with torch can tell."""

    def offer(self) -> Offer: ...

    def cases(self, path: Path, only: str = "") -> list[Case]: ...


class Plan:
    def __init__(self, selection: Selection, source: Source) -> None:
        self._selection, self._source = selection, source
        self._files: dict[Path, None] = {}
        self._unread: set[str] = set()
        self._cases: dict[Case, None] = {}
        # Those of every shard.
        self.cells: dict[CellId, Case] = {}

    @classmethod
    def of(cls, selection: Selection, source: Source, files: list[Path]) -> Plan:
        plan = cls(selection, source)
        for file in files:
            plan.add(file)
        plan.check()
        return plan

    @property
    def digest(self) -> str:
        """Shards with the same digest are parts of one run."""
        return hashlib.sha256(repr(sorted(map(str, self.cells))).encode()).hexdigest()[:16]

    def add(self, file: Path, only: str = "") -> dict[CellId, Case]:
        """Add the selected cells of a file, or of one function in it, and return them."""
        self._files[file] = None
        if not self._selection.may_want(file):
            self._unread.add(topic_of(file))
            return {}
        offer, cases = self._source.offer(), self._source.cases(file, only)
        for case in cases:
            _check_modes(case, self._selection.modes)
        added = {cell: case for case in cases for cell in self._selection.cells_of(case, offer)}
        self._cases.update(dict.fromkeys(cases))
        self.cells.update(added)
        return added

    def check(self) -> None:
        """Raise `UsageError` unless every filter has found something."""
        if not self._files:
            return
        names = Counter(case.name for case in self._cases)
        if twice := [name for name, count in names.items() if count > 1]:
            raise UsageError(f"two cases are named {twice[0]}: give one of their files another name")
        for glob in self._selection.globs:
            if not any(matches(name, glob) for name in names):
                near = difflib.get_close_matches(glob, names, n=1, cutoff=0.7)
                topics = ", ".join(sorted(map(topic_of, self._files)))
                advice = f"did you mean {near[0]}?" if near else f"the topics are {topics}"
                raise UsageError(f"no case matches {glob!r}: {advice}")
        known = [*names, *map(topic_of, self._files)]
        for glob in () if self._selection.globs or self._selection.cells else self._selection.excluded:
            # A file that is left out whole was not read, so its cases' names are not known.
            if not any(matches(name, glob) for name in known) and glob.partition(".")[0] not in self._unread:
                raise UsageError(f"--exclude {glob!r} matches no case")
        if missing := [cell for cell in self._selection.cells if cell not in self.cells]:
            raise UsageError(f"there is no cell {missing[0]}: its case does not run in that mode or dtype")
        if not self.cells:
            offer = self._source.offer()
            has_promise = any(self._selection.promise(subject, offer) for subject in self._selection.subjects)
            outside = ", or belong to a use that is not promised" if has_promise else ""
            raise UsageError(
                f"no cell is selected: the chosen cases do not run in the chosen modes and dtypes{outside}"
            )
        self._check_promise()
        if int(self._selection.shard.partition("/")[2] or 1) > len(self.cells):
            raise UsageError(f"--shard {self._selection.shard} asks for more shards than the {len(self.cells)} cells")

    def _check_promise(self) -> None:
        """Unless cases are chosen by name, each --use must be put to the test."""
        tested = {case.settings.uses[0] for case in self.cells.values() if case.settings.essential}
        collected = {topic_of(case.path) for case in self._cases} | self._unread
        for use in () if self._selection.globs else self._selection.uses:
            if use in collected - tested:
                raise UsageError(
                    f"--use {use} cannot be checked: its cases are excluded, or do not run in these modes and dtypes"
                )

    def in_order(self) -> list[CellId]:
        """The cells of every shard.

        Inductor's come last, so that its header is built while the others run. A subject's stay together, so that
        its workers do. The long ones lead, so that no core is left to finish alone.
        """
        order = {mode: place for place, mode in enumerate(STAGES)}

        def place(cell: CellId) -> tuple[object, ...]:
            return order.get(cell.mode, len(order)), cell.subject, -self.cells[cell].settings.ranks, cell.dtype, cell

        return sorted(self.cells, key=place)

    def this_shard(self) -> list[CellId]:
        # Neighbours cost about the same, so dealing them out in turn makes even shards.
        index, count = map(int, (self._selection.shard or "1/1").split("/"))
        return self.in_order()[index - 1 :: count]


def _check_modes(case: Case, selected: tuple[str, ...]) -> None:
    """A mistyped mode would leave the case without cells. Any other name may be a backend that is not chosen now."""
    for mode in set(case.settings.modes) - {*STAGES, *selected}:
        if near := difflib.get_close_matches(mode.lower(), STAGES, n=1, cutoff=0.8):
            raise UsageError(f"{case.name} asks for the mode {mode!r}: did you mean {near[0]}?")
