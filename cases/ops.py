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

MORE_OPS = {
    "from_dense": lambda w, x: x - w,
    "from_scalar": lambda w, x: 1 - w,
    "add_scalar": lambda w, x: w + 1,
    "mul_by_row": lambda w, x: w * x[0],
    "mul_by_column": lambda w, x: w * x[:, :1],
    "promotion": lambda w, x: w + x.double(),
    "square": lambda w, x: w.pow(2),
    "relu": lambda w, x: w.relu(),
    "clamp": lambda w, x: w.clamp(-0.5, 0.5),
    "where": lambda w, x: torch.where(x > 0, w, x),
    "keepdim": lambda w, x: w.sum(1, keepdim=True),
    "mean": lambda w, x: w.mean(dim=-1),
    "extremes": lambda w, x: (w.max(), w.amin(dim=0)),
    "norm": lambda w, x: w.norm(dim=1),
    "stack": lambda w, x: torch.stack([w, w], dim=1),
    "repeat": lambda w, x: w.repeat(2, 1),
    "roll": lambda w, x: w.roll(3, 0),
    "tril": lambda w, x: w.tril(),
    "pad": lambda w, x: F.pad(w, (0, 0, 128, 0)),
    "pad_at_the_end": lambda w, x: [F.pad(w, (0, 0, 0, rows), value=fill) for rows in (3, -1) for fill in (0, -1)],
    "einsum": lambda w, x: torch.einsum("bi,oi->bo", x, w),
}

LOOKUPS = {
    "embedding": lambda w, rows: F.embedding(rows.view(2, 2), w),
    "index": lambda w, rows: w[rows],
    "index_select": lambda w, rows: w.index_select(1, rows),
}


@each(OPS)
def test_read(cell: Cell, op: Callable[..., Any]) -> None:
    """An op on the weight gives the dense answer.

    Applying it to the codes alone, or to every inner tensor, does not. Dequantize, or refuse.
    """
    cell.assert_matches_dense(op, cell.subclass(256, 128), cell.dense(256, 128))


@eager_only
@each(MORE_OPS)
def test_other(cell: Cell, op: Callable[..., Any]) -> None:
    """An op on the weight gives the dense answer, with the dense shape and dtype.

    Pass every argument on, in its order, to the op on the dequantized values. Or refuse.
    """
    cell.assert_matches_dense(op, cell.subclass(256, 128), cell.dense(256, 128))


@eager_only
def test_convolution(cell: Cell) -> None:
    """A convolution with the weight gives the dense answer."""
    x, weight, bias = cell.dense(2, 32, 4, 4), cell.subclass(128, 32, 2, 2), cell.dense(128, std=4)
    # cuDNN may compute float32 in TF32, which is as coarse as float16.
    cell.assert_matches_dense(F.conv2d, x, weight, bias, through=torch.float16 if x.is_cuda else None)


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
