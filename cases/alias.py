"""What a view or a copy shares with its source, as far as a write shows it."""

from collections.abc import Callable
from typing import Any

import torch

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._views import VIEWS
from torchconform.checks import (
    assert_equal,
    assert_independent,
    assert_resembles,
    assert_same_type,
    assert_unchanged,
    overwrite,
)

COMPILE_IN_ONE_DTYPE = True

COPIES = {
    "clone": lambda w: w.clone(),
    "clone_of_t": lambda w: w.t().clone(),
    "clone_of_rows": lambda w: w[128:].clone(),
    "contiguous_t": lambda w: w.t().contiguous(),
}


RESULTS = {
    "scale": lambda w: w * 2,
    "neg": lambda w: -w,
    "cat": lambda w: torch.cat([w]),
    "index": lambda w: w[torch.arange(128, device=w.device)],
}


@each(VIEWS | {"split": lambda w: w.split([128, 128])[0], "flat": lambda w: w.view(-1)})
def test_view(cell: Cell, view: Callable[..., Any]) -> None:
    """A view shows what is later written to its source.

    Share every inner tensor with the source, and have copy_ write into them instead of replacing them.
    return_and_correct_aliasing tells PyTorch about it.
    """
    weight = cell.subclass(256, 128)
    result = cell.run(view, weight)
    overwrite(cell, weight)
    assert_equal(cell.read(result), view(cell.read(weight)), "the view, after a write to its source")


@each(COPIES)
@settings(harm="values")
def test_copy(cell: Cell, copy: Callable[..., Any]) -> None:
    """A copy has the same values as its source, and keeps them when the source is overwritten.

    Clone every inner tensor. Quantizing the values again changes them.
    """
    weight = cell.subclass(256, 128)
    result = cell.assert_matches_dense(copy, weight, exact=True)
    before = cell.read(result)
    overwrite(cell, weight)
    assert_unchanged(cell, result, before, "the copy, after a write to its source")


@eager_only
def test_data(cell: Cell) -> None:
    """A write through .data reaches the tensor, though it leaves the version counter alone."""
    weight = cell.subclass(256, 128)
    cell.read(weight)
    overwrite(cell, data := weight.data)
    assert_equal(cell.read(weight), cell.read(data), "the tensor, after a write to its .data")


@eager_only
@each(RESULTS)
@settings(harm="values")
def test_result(cell: Cell, op: Callable[..., Any]) -> None:
    """Writing to the result of an op does not change its operand.

    Copy the inner tensors that the op leaves as they are.
    """
    weight = cell.subclass(256, 128)
    assert_independent(cell, op(weight), weight, "the result of an op on it")


@settings(harm="values")
def test_write_to_clone(cell: Cell) -> None:
    """Writing to a clone does not change its source."""
    weight = cell.subclass(256, 128)
    assert_independent(cell, cell.run(lambda w: w.clone(), weight), weight, "its clone")


def test_detach_keeps_the_type(cell: Cell) -> None:
    """detach and clone give the subclass again, as nn.Parameter and deepcopy require."""
    weight = cell.subclass(256, 128)
    detached, cloned = cell.assert_matches_dense(lambda w: (w.detach(), w.clone()), weight, exact=True)
    assert_same_type(detached, weight, "the result of detach")
    assert_same_type(cloned, weight, "the result of clone")


@eager_only
@settings(harm="values")
def test_unrelated_weights(cell: Cell) -> None:
    """Two weights that were built separately share nothing."""
    first, second = cell.subclass(256, 128), cell.subclass(256, 128)
    assert_independent(cell, first, second, "another weight")


def test_inputs_that_alias(cell: Cell) -> None:
    """A write to one input shows in another input that is a view of it."""
    weight, source = cell.subclass(256, 128), cell.subclass(256, 128, std=3)

    def write_then_read(w: torch.Tensor, view: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        w.copy_(source)
        return view.clone()

    seen = cell.run(write_then_read, weight, weight.t(), source)
    assert_resembles(cell, cell.read(seen), cell.read(source).t(), "the view, after the write")
