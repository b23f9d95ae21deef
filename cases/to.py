"""`Tensor.to` and its relatives."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from torchconform import Cell, each, settings
from torchconform.checks import assert_independent, assert_on_device, other_dtype

SPELLINGS = {
    "keyword": lambda w, like: w.to(dtype=like.dtype),
    "device_and_dtype": lambda w, like: w.to(like.device, like.dtype, non_blocking=True),
    "tensor": lambda w, like: w.to(like),
    "type_as": lambda w, like: w.type_as(like),
    "methods": lambda w, like: (w.float(), w.bfloat16(), w.half(), w.double()),
}


def test_dtype(cell: Cell) -> None:
    """to(dtype) gives the same values in that dtype.

    Handle aten._to_copy. Change the dtype that the codes decode to, and do not quantize again.
    """
    other = other_dtype(cell)
    cell.assert_matches_dense(lambda w: w.to(other), cell.subclass(128, 128))


@each(SPELLINGS)
def test_spelling(cell: Cell, convert: Callable[..., Any]) -> None:
    """Every way to ask for another dtype gives the same values in that dtype.

    They all reach __torch_dispatch__ as aten._to_copy. An override of Tensor.to sees only some of them.
    """
    cell.assert_matches_dense(convert, cell.subclass(256, 128), cell.dense(1, dtype=other_dtype(cell)))


def test_nothing_to_do(cell: Cell) -> None:
    """to() with the tensor's own dtype and device changes nothing."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w.to(w.device, w.dtype)), x, weight)


@settings(harm="values")
def test_copy(cell: Cell) -> None:
    """to(copy=True) gives the same values in memory of their own.

    aten._to_copy must always copy. Tensor.to on an inner tensor does not, when it has nothing to change.
    """
    weight = cell.subclass(256, 128)
    copy = cell.assert_matches_dense(lambda w: w.to(w.device, copy=True), weight, exact=True)
    assert_independent(cell, copy, weight, "its copy")


@settings(harm="values")
def test_cast_is_a_copy(cell: Cell) -> None:
    """Writing to the result of a cast does not change its source.

    Copy the packed codes too, though the cast leaves them as they are.
    """
    weight, other = cell.subclass(256, 128), other_dtype(cell)
    assert_independent(cell, cell.run(lambda w: w.to(other), weight), weight, "its cast")


def test_then_linear(cell: Cell) -> None:
    """A weight that was cast computes in its new dtype."""
    other = other_dtype(cell)
    x, weight = cell.dense(8, 128, dtype=other), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w.to(x.dtype)), x, weight, depth=1.5)


def test_device(cell: Cell) -> None:
    """to(device) moves every inner tensor, and leaves the source where it is.

    Take the names from __tensor_flatten__, so that none is forgotten.
    """
    weight = cell.subclass(256, 128)
    assert_on_device(cell.assert_matches_dense(lambda w: w.to("meta"), weight), "meta")
    assert_on_device(weight, cell.device)


def test_device_and_dtype(cell: Cell) -> None:
    """to(device, dtype) changes both at once."""
    weight, other = cell.subclass(256, 128), other_dtype(cell)
    assert_on_device(cell.assert_matches_dense(lambda w: w.to(device="meta", dtype=other), weight), "meta")


def test_host_and_back(cell: Cell) -> None:
    """A trip to the host and back changes no value."""
    weight = cell.subclass(256, 128)
    back = cell.assert_matches_dense(lambda w: w.to("cpu", copy=True).to(w.device), weight, exact=True)
    assert_on_device(back, cell.device)


def test_of_a_view(cell: Cell) -> None:
    """Casting a view keeps the view's shape and values."""
    other = other_dtype(cell)
    cell.assert_matches_dense(lambda w: w.t().to(other), cell.subclass(256, 128))
