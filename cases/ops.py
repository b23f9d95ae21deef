"""Other ops that read a weight. Each gives the dense answer or is refused."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only

COMPILE_IN_ONE_DTYPE = True

OPS = {
    "add": lambda w, x: torch.add(x, w, alpha=2),
    "sub": lambda w, x: w - x,
    "scale": lambda w, x: w * -3,
    "divide": lambda w, x: w / 4,
    "neg": lambda w, x: -w,
    "abs": lambda w, x: w.abs(),
    "sum": lambda w, x: w.sum(dim=0),
    "cat": lambda w, x: torch.cat([w, w], dim=1),
    "cat_with_dense": lambda w, x: torch.cat([x, w]),
    "flip": lambda w, x: w.flip(0),
}

LOOKUPS = {
    "embedding": lambda w, rows: F.embedding(rows, w),
    "index": lambda w, rows: w[rows],
    "index_select": lambda w, rows: w.index_select(1, rows),
}


@each(OPS)
def test_read(cell: Cell, op: Callable[..., Any]) -> None:
    """An op on the weight gives the dense answer.

    Applying it to the codes alone, or to every inner tensor, does not. Dequantize, or refuse.
    """
    cell.assert_matches_dense(op, cell.subclass(256, 128), cell.dense(256, 128))


@each(LOOKUPS)
def test_lookup(cell: Cell, lookup: Callable[..., Any]) -> None:
    """Looking up rows or columns gives their values.

    Look up their scales with them.
    """
    cell.assert_matches_dense(lookup, cell.subclass(256, 128), torch.tensor([5, 0, 127, 5], device=cell.device))


def test_two_instances(cell: Cell) -> None:
    """An op on two weights uses the scales of each."""
    first, second = cell.subclass(128, 128), cell.subclass(128, 128, std=3)
    cell.assert_matches_dense(lambda v, w: torch.cat([v, w]), first, second)


@eager_only
def test_equal(cell: Cell) -> None:
    """torch.equal compares values, and not codes alone."""
    source = cell.dense(256, 128)
    weight = cell.build(source)
    cell.assert_agrees(torch.equal(weight, weight), "torch.equal(w, w)")
    cell.assert_agrees(torch.equal(weight, cell.build(2 * source)), "torch.equal with a weight twice as large")


@eager_only
def test_attributes(cell: Cell) -> None:
    """The size and the kind of a weight are those of its values, and not of its packed data."""
    weight = cell.subclass(256, 128)
    sizes = (weight.size(), weight.size(-1), weight.dim(), weight.numel(), len(weight))
    cell.assert_agrees((sizes, weight.is_floating_point(), weight.requires_grad), "an attribute")
