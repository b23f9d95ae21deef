"""The protocol through which the compiler takes a subclass apart and puts it together again."""

import copy
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from torchconform import Cell, each, eager_only
from torchconform.checks import assert_same_type, flattened, other_dtype, visible_inner_tensors

SOURCES = {
    "built": lambda cell, w: w,
    "cast": lambda cell, w: w.to(other_dtype(cell)),
    "t": lambda cell, w: w.t(),
    "square_t": lambda cell, w: cell.subclass(128, 128).t(),
    "rows": lambda cell, w: w[128:],
}


def _rebuilt(cell: Cell, like: Any, holder: Any) -> Any:
    """A tensor with the metadata of `like`, around the inner tensors of `holder`."""
    if cell.is_twin:
        return holder
    names, metadata = flattened(like)
    inner = {name: getattr(holder, name) for name in names}
    return type(like).__tensor_unflatten__(inner, metadata, like.shape, like.stride())


@eager_only
@each(SOURCES)
def test_round_trip(cell: Cell, source: Callable[..., Any]) -> None:
    """__tensor_unflatten__ rebuilds the same tensor from what __tensor_flatten__ gives.

    Whatever the inner tensors, the sizes and the strides do not tell, the metadata must: often the dtype
    and the offset.
    """
    weight = source(cell, cell.subclass(256, 128))
    rebuilt = _rebuilt(cell, weight, weight)
    assert_same_type(rebuilt, weight, "the rebuilt tensor")
    cell.assert_agrees([weight, rebuilt], "the rebuilt tensor")
    assert rebuilt.stride() == weight.stride(), f"it has strides {rebuilt.stride()}, not {weight.stride()}"
    if not cell.is_twin:
        names, again = flattened(weight)[0], flattened(rebuilt)[0]
        assert again == names, f"it flattens to {again}, not to {names}"


@eager_only
def test_lists_every_tensor(cell: Cell) -> None:
    """Every tensor that holds the weight's data is named by __tensor_flatten__, and none is in the metadata.

    The compiler would take any other for a constant, and keep the first weight's.
    """
    first, second = cell.subclass(256, 128), cell.subclass(256, 128, std=3)
    rebuilt = _rebuilt(cell, first, second)
    cell.assert_agrees(rebuilt, "a weight rebuilt from its inner tensors and another weight's metadata", exact=True)


@eager_only
def test_metadata_compares(cell: Cell) -> None:
    """The metadata of equivalent weights compares equal, as does a deep copy of it.

    Dynamo guards on it with ==. Use plain values, tuples or a frozen dataclass.
    """
    first, second = _metadata_of_two(cell)
    assert first == second, f"two equivalent weights have the metadata {first!r} and {second!r}"
    assert first == copy.deepcopy(first), f"the metadata {first!r} is not equal to its deep copy"


@eager_only
def test_metadata_hashes(cell: Cell) -> None:
    """The objects in the metadata can be hashed, and equal ones hash alike (pytorch/ao#799).

    Freeze a dataclass. Lists and dicts around the objects are fine.
    """
    first, second = map(_objects, _metadata_of_two(cell))
    unhashable = [type(part).__name__ for part in first if type(part).__hash__ is None]
    assert not unhashable, f"the metadata holds an unhashable {', '.join(unhashable)}"
    assert first != second or hash(tuple(first)) == hash(tuple(second)), "equal metadata hashes differently"


def _metadata_of_two(cell: Cell) -> list[Any]:
    weights = cell.subclass(256, 128), cell.subclass(256, 128)
    return [None if cell.is_twin else flattened(weight)[1] for weight in weights]


def _objects(metadata: Any) -> list[Any]:
    if isinstance(metadata, dict):
        metadata = list(metadata.values())
    return [part for item in metadata for part in _objects(item)] if isinstance(metadata, list | tuple) else [metadata]


@eager_only
def test_fake(cell: Cell) -> None:
    """F.linear runs on fake tensors, and gives the right shape and dtype.

    Fake tensors have no values, so nothing may branch on them or call .item().
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    F.linear(x, weight)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    fake_x, fake_weight = mode.from_tensor(x), mode.from_tensor(weight)
    with mode:
        output = F.linear(fake_x, fake_weight)
    cell.assert_agrees((fake_weight.shape, fake_weight.dtype, output.shape, output.dtype), "a shape or dtype")


@eager_only
def test_inner_devices(cell: Cell) -> None:
    """Every inner tensor is on the wrapper's device."""
    weight = cell.subclass(256, 128)
    elsewhere = [name for name, inner in visible_inner_tensors(weight).items() if inner.device != weight.device]
    assert not elsewhere, f"these inner tensors are not on {weight.device}: {', '.join(elsewhere)}"


@eager_only
def test_repr(cell: Cell) -> None:
    """A weight can be printed, as debuggers and the compiler's logs do.

    Define __repr__: the inherited one runs ops on the tensor.
    """
    assert repr(cell.subclass(256, 128)), "its repr is empty"
