"""Following the subject's own code while a case runs, to say where in it a call was answered."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torchconform.reports.text import short_location
from torchconform.trial.exceptions import HOOKS
from torchconform.trial.joining import Joining
from torchconform.trial.owners import Owner, Owners

# These are entered in nearly every case, or change nothing, so being entered makes none of them a suspect.
_EVERYDAY = (*HOOKS, "__new__", "__init__", "__repr__", "__tensor_flatten__", "__eq__", "__hash__", "dequantize")


@dataclass
class Answer:
    """Where one call was answered: in the innermost of the subject's functions that was given its op."""

    op: Any
    place: str = ""
    depth: int = 0


class Handlers:
    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._open: list[Answer] = []
        self._depth = 0
        # The ids of the frame that the subject's last function returned to and of its result, and from where.
        self._returned: tuple[int, int, str] = (0, 0, "")
        # The functions through which its code was entered outside any op, such as __reduce_ex__, with their places.
        self.entries: dict[str, str] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier)

    @contextmanager
    def answering(self, op: Any) -> Iterator[Answer]:
        self._open.append(Answer(op))
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def _is_unusual(self, code: CodeType) -> bool:
        members = [getattr(kind, code.co_name) for kind in self._owners.types if hasattr(kind, code.co_name)]
        is_getter = code.co_argcount == 1 and any(isinstance(member, property) for member in members)
        return bool(members) and not is_getter and code.co_name not in _EVERYDAY

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event not in ("call", "return") or self._owners(frame) is not Owner.SUBJECT:
            return
        name = frame.f_code.co_name
        if frame.f_code.co_filename == "<string>" and name in _EVERYDAY:
            return  # A dataclass has written it.
        if event == "call":
            if not (self._depth or self._open) and self._is_unusual(frame.f_code) and not is_building_or_reading(frame):
                self.entries.pop(name, None)
                self.entries[name] = short_location(frame.f_code.co_filename, frame.f_code.co_firstlineno)
            self._depth += 1
            return
        place = own_place = short_location(frame.f_code.co_filename, frame.f_lineno)
        # A hook that only looks up a handler, and returns what that gives, would stand for every op.
        if name in HOOKS and self._returned[:2] == (id(frame), id(result)):
            place = self._returned[2]
        given = inspect.getargvalues(frame)
        for answer in self._open:
            spellings = id(answer.op), id(getattr(answer.op, "overloadpacket", answer.op))
            if self._depth >= answer.depth and any(id(given.locals.get(name)) in spellings for name in given.args):
                answer.place, answer.depth = place, self._depth
        self._returned = (0 if name in _EVERYDAY else id(frame.f_back), id(result), own_place)
        self._depth -= 1


def is_building_or_reading(frame: FrameType | None) -> bool:
    """Joining a plain operand builds a subject too."""
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == "torchconform.trial.building" or (module, frame.f_code.co_name) == (Joining.__module__, "joined"):
            return True
        frame = frame.f_back
    return False
