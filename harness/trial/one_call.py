"""One call that is given the subclass, against the same call on its dense values."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torchconform.checks import inner_tensors, is_plain, relative_error, rounding
from torchconform.trial.building import is_same
from torchconform.trial.compare import Snapshot, difference, snapshots
from torchconform.verdict.records import Fault

_METADATA_FAULTS = {"shape": Fault.SHAPE, "number": Fault.SHAPE, "dtype": Fault.DTYPE, "device": Fault.DEVICE}
_FROM_IGNORING = (Fault.VALUES, Fault.STORED, Fault.LOST_WRITE)
_EXACT = ("clone", "detach", "contiguous")


class Yardstick(NamedTuple):
    read: Callable[[torch.Tensor], torch.Tensor]
    # The relative error that rounding may cause, and what storing values in the subject may lose besides.
    rounding: float
    storing: float


class Link(NamedTuple):
    """Inner tensors that a view does not share with its base, or that a copy does. Only a write makes that a fault."""

    fault: Fault
    tensors: list[torch.Tensor]
    values: list[torch.Tensor]

    def has_shown(self) -> bool:
        return not all(map(is_same, self.tensors, self.values, strict=True))


class OneCall:
    """Made before the subject's call, which may change its arguments. Raises if the dense call does."""

    def __init__(self, func: Any, args: Any, kwargs: Any, yardstick: Yardstick) -> None:
        self._func, self._given, self._yardstick = func, (args, kwargs), yardstick
        self._tensors = list({id(t): t for t in tree_leaves(self._given) if isinstance(t, torch.Tensor)}.values())
        self._before = [yardstick.read(tensor) for tensor in self._tensors]
        self._storages = [_storages(tensor) for tensor in self._tensors]
        state = torch.get_rng_state()
        self._expected, self._after = self._on_dense(args, kwargs)
        self._is_random = "empty" in func.__name__ or not torch.equal(state, torch.get_rng_state())
        torch.set_rng_state(state)

    def fault(self, result: Any) -> tuple[Fault, str] | None:
        """What is wrong with what the subject did, and the name of the argument that it ignored, if that is it."""
        if not (fault := self._first_fault(result, self._expected, self._after)):
            return (Fault.NO_GRADIENT, "") if self._cuts_the_graph(result) else None
        for name, args, kwargs in self._without_an_argument() if fault in _FROM_IGNORING else ():
            with contextlib.suppress(Exception):
                if not self._first_fault(result, *self._on_dense(args, kwargs)):
                    return Fault.IGNORED, name
        return fault, ""

    def link(self, result: Any) -> Link | None:
        source, dense = self._tensors[0], self._after[0]
        made, twin = (
            next((t for t in tree_leaves(side) if isinstance(t, torch.Tensor)), None)
            for side in (result, self._expected)
        )
        if made is None or twin is None or made is source or is_plain(source) or made.is_meta:
            return None
        # The dense copy is always contiguous, so its contiguous() is never a copy.
        is_view = _storages(twin) == _storages(dense) and self._func.__name__ != "contiguous"
        shared = _storages(made) & _storages(source)
        parts = [part for tensor in (made, source) for part in inner_tensors(tensor).values()]
        suspects = [part for part in parts if _storages(part).isdisjoint(shared) == is_view]
        return Link(Fault.NO_VIEW if is_view else Fault.SHARES, suspects, [part.clone() for part in suspects])

    def replaces_inner_tensors(self) -> bool:
        """Whether a write has left the target's earlier views behind."""
        now = map(_storages, self._tensors)
        return any(ours != earlier for ours, earlier in zip(now, self._storages, strict=True))

    def _cuts_the_graph(self, result: Any) -> bool:
        # An ATen op runs below autograd.
        if isinstance(self._func, torch._ops.OpOverload) or not isinstance(result, torch.Tensor):
            return False
        cut_off = {id(t) for t in self._tensors if t.requires_grad and not _depends_on(result, t)}
        return bool(cut_off) and self._on_dense(*self._given, cut_off)[0].requires_grad

    def _on_dense(self, args: Any, kwargs: Any, with_gradient: Collection[int] = ()) -> tuple[Any, list[torch.Tensor]]:
        copies = {id(tensor): values.clone() for tensor, values in zip(self._tensors, self._before, strict=True)}
        for key in with_gradient:
            copies[key].requires_grad_()
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)], (args, kwargs))
        return self._func(*args, **kwargs), list(copies.values())

    def _without_an_argument(self) -> Iterator[tuple[str, Any, Any]]:
        args, kwargs = self._given
        for name in kwargs:
            yield name, args, {other: value for other, value in kwargs.items() if other != name}
        yield _parameter(self._func, len(args) - 1), args[:-1], kwargs

    def _first_fault(self, result: Any, expected: Any, after: list[torch.Tensor]) -> Fault | None:
        read, least, storing = self._yardstick
        for tensor, before, twin in zip(self._tensors, self._before, after, strict=True):
            values = read(tensor)
            if is_same(twin, before):
                if not is_same(values, before):
                    return Fault.CHANGES_INPUT
            elif is_same(values, before):
                return Fault.LOST_WRITE
            elif values.shape != twin.shape:
                return Fault.SHAPE
            elif not self._is_random and relative_error(values, twin) > least + storing * (not is_plain(tensor)):
                return Fault.STORED
        if result is None or any(result is tensor for tensor in self._tensors if expected is after[0]):
            return None
        name = self._func.__name__.partition(".")[0]
        is_view = isinstance(expected, torch.Tensor) and expected._base is after[0]
        is_view = getattr(self._func, "is_view", is_view)
        is_exact = is_view or name in _EXACT
        ours, theirs = (snapshots(side, lambda t: None if self._is_random else read(t)) for side in (result, expected))
        ours, theirs = ([_without_requires_grad(part) for part in side] for side in (ours, theirs))
        is_stored = any(getattr(part, "is_subclass", False) for part in ours)
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        found = difference(
            ours, theirs, "it", 2 * (least + rounding(torch.float32, autocast)), storing * is_stored, exact=is_exact
        )
        fault = found and _METADATA_FAULTS.get(found.check.partition(" ")[0], Fault.VALUES)
        # Whether a wrong view has a wrong shape too depends on the weight being square.
        return Fault.VIEW if is_view and fault in (Fault.VALUES, Fault.SHAPE) else fault


def _depends_on(result: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Whether autograd has a path from the result back to the tensor."""
    waiting, seen = [result.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node is tensor.grad_fn or getattr(node, "variable", None) is tensor:
                return True
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return result is tensor


def _parameter(func: Any, place: int) -> str:
    with contextlib.suppress(AttributeError, IndexError):
        return func._schema.arguments[place].name
    # A function that is written in C++ has no signature, but its stand-in for tests has.
    with contextlib.suppress(KeyError, IndexError):
        return list(inspect.signature(torch.overrides.get_testing_overrides()[func]).parameters)[place]
    return f"number {place + 1}"


def _without_requires_grad(part: Any) -> Any:
    return part._replace(metadata=part.metadata | {"requires_grad": None}) if isinstance(part, Snapshot) else part


def _storages(tensor: torch.Tensor) -> set[int]:
    return {part.untyped_storage().data_ptr() for part in inner_tensors(tensor).values()}
