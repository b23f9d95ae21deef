"""Finding the first call that goes wrong in eager mode, so that the many cells it fails read as one finding."""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchconform.checks import is_plain, relative_error, rounding
from torchconform.trial import building
from torchconform.trial.exceptions import name_of_function, name_of_op
from torchconform.trial.handlers import Handlers, is_building_or_reading
from torchconform.trial.one_call import Link, OneCall, Yardstick
from torchconform.trial.run import Attempt
from torchconform.verdict.records import Culprit, Fault, Trial

# A dense copy has another layout and no autograd history, and has no peer to talk to.
_NOT_COMPARABLE = re.compile(
    r"stride\b|set_|storage|data_ptr|__get__|is_|backward|grad|dequantize|share|record_|__deepcopy|__reduce"
)
# These can be compared only for a tensor that is laid out as its dense copy is.
_READS_THE_LAYOUT = re.compile("strided|resize")


def find_wrong_call(attempt: Attempt) -> Trial:
    search = _Search(attempt := replace(attempt, rounds=1))
    with _AtenCalls(search), _TorchCalls(search), search.handlers.following():
        trial = attempt.run()
    return Trial(finished=trial.finished, culprit=search.conclusion(), entries=search.handlers.entries)


class _Search:
    """Each call is checked twice: as the case spells it, and as the ATen ops that it becomes."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.handlers = attempt, Handlers(attempt.owners)
        self._culprit: Culprit | None = None
        self._links: list[tuple[Link, Culprit]] = []
        self._busy = False

    def conclusion(self) -> Culprit | None:
        with self._aside():
            self._culprit = self._culprit or next((culprit for link, culprit in self._links if link.has_shown()), None)
        return self._culprit

    def is_the_subjects(self, kind: type) -> bool:
        return kind in self._attempt.owners.types

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        check = None
        if self._is_worth_checking(func, args, kwargs):
            with self._aside():
                check = OneCall(func, args, kwargs, self._yardstick)
        if check is None:
            return func(*args, **kwargs)
        with self.handlers.answering(func) as answer:
            result = func(*args, **kwargs)
        with self._aside():
            self._judge(check, result, Culprit(_name(func), Fault.VALUES, answer.place))
        return result

    def _judge(self, check: OneCall, result: Any, culprit: Culprit) -> None:
        found = check.fault(result)
        if self._culprit and (found or self._culprit.fault is Fault.REBINDS):
            return  # An op inside it was wrong.
        # A subclass may make up for a wrong inner op, so a call that is right clears those inside it.
        self._culprit = culprit._replace(fault=found[0], argument=found[1]) if found else None
        if not found and self._links and check.replaces_inner_tensors():
            self._culprit = culprit._replace(fault=Fault.REBINDS)
        if not found and (link := check.link(result)):
            self._links.append((link, culprit._replace(fault=link.fault)))

    def _is_worth_checking(self, func: Any, args: Any, kwargs: Any) -> bool:
        if self._busy or self._culprit or is_building_or_reading(sys._getframe()):
            return False
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        kinds = {type(tensor) for tensor in tensors if not is_plain(tensor)}
        home = f"{getattr(func, '__module__', '')} {getattr(func, 'namespace', '')}"
        talks = "distributed" in home or "c10d" in home
        name = getattr(func, "__name__", "__get__")
        if not kinds or not all(map(self.is_the_subjects, kinds)) or talks or _NOT_COMPARABLE.search(name):
            return False
        return not _READS_THE_LAYOUT.search(name) or all(t.is_contiguous() and not t.storage_offset() for t in tensors)

    @functools.cached_property
    def _yardstick(self) -> Yardstick:
        subject, dtype = self._attempt.subject, getattr(torch, self._attempt.dtype)
        read, loss = functools.partial(building.read, subject), subject.max_error
        with contextlib.suppress(Exception), torch.random.fork_rng([]):
            source = torch.randn(256, 128, dtype=dtype, device=self._attempt.device)
            loss = relative_error(read(subject.build(source.clone())), source)
        return Yardstick(read, rounding(dtype) + subject.tolerance, 2 * loss + 0.01)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For our own calls. One that raises only means that this call cannot be checked."""
        self._busy, entries = True, dict(self.handlers.entries)
        try:
            with contextlib.suppress(Exception):
                yield
        finally:
            self._busy, self.handlers.entries = False, entries


class _TorchCalls(TorchFunctionMode):
    def __init__(self, search: _Search) -> None:
        super().__init__()
        self._search = search

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._search.call(func, args, kwargs or {})


class _AtenCalls(TorchDispatchMode):
    def __init__(self, search: _Search) -> None:
        super().__init__()
        self._search = search

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Another subclass, such as a DTensor, first unwraps the subject.
        if any(
            not self._search.is_the_subjects(kind) for kind in types if kind not in (torch.Tensor, torch.nn.Parameter)
        ):
            return NotImplemented
        return self._search.call(func, args, kwargs or {})


def _name(func: Any) -> str:
    if isinstance(func, torch._ops.OpOverload):
        return name_of_op(func)
    return name_of_function(func).replace("torch.nn.functional", "F").replace("torch.Tensor", "Tensor")
