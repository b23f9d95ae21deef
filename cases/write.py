"""Writes. Storing values may lose what quantizing loses, but only inside the write's target."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only, settings
from torchconform.checks import (
    assert_equal,
    assert_independent,
    assert_is_linear,
    assert_resembles,
    assert_updated,
    other_dtype,
)

COMPILE_IN_ONE_DTYPE = True

TARGETS = {
    "t": lambda w: w.t(),
    "flat": lambda w: w.view(-1),
    "half": lambda w: w[128:],
    "rows": lambda w: w[3:70],
    "columns": lambda w: w[:, 32:96],
}

UPDATES = {
    "mul": lambda w, other: w.mul_(2),
    "add": lambda w, other: w.add_(other, alpha=2),
    "neg": lambda w, other: w.neg_(),
    "out": lambda w, other: torch.add(other, other, out=w),
}

MORE_UPDATES = {
    "fill": lambda w, other: w.fill_(1.5),
    "clamp": lambda w, other: w.clamp_(-0.5, 0.5),
    "divide": lambda w, other: w.div_(4),
    "mul_by_tensor": lambda w, other: w.mul_(other[0].sign()),
    "lerp": lambda w, other: w.lerp_(other, 0.5),
    "addcmul": lambda w, other: w.addcmul_(other, other.sign(), value=-0.5),
    "masked_fill": lambda w, other: w.masked_fill_(other > 0, 0),
    "index_put": lambda w, other: w.index_put_((torch.arange(128, device=w.device),), other[:128]),
    "assign": lambda w, other: w.__setitem__(slice(None), other),
    "assign_masked": lambda w, other: w.__setitem__(other > 0, 0),
    "foreach": lambda w, other: torch._foreach_add_([w], [other]),
}

FUNCTIONAL = {
    "copy": lambda w, source: torch.ops.aten.copy(w, source),
    "rows": lambda w, source: w.slice_scatter(source[128:], 0, 128),
    "columns": lambda w, source: w.slice_scatter(source[:, :64], 1, 0, 64),
}

PARTS = {
    "rows": lambda w: w[128:],
    "split": lambda w: w.split([128, 128])[0],
    "columns": lambda w: w[:, :64],
}


@settings(harm="values")
def test_copy_from_subclass(cell: Cell) -> None:
    """copy_ from another instance stores its values, returns the target, and leaves the source alone.

    Copy every inner tensor in place.
    """
    weight, source = cell.subclass(256, 128), cell.subclass(256, 128, std=3)
    values = cell.read(source)
    result = cell.run(lambda w, source: w.copy_(source), weight, source)
    assert_resembles(cell, cell.read(weight), values, "the target")
    assert_equal(cell.read(result), cell.read(weight), "the result of copy_")
    assert_equal(cell.read(source), values, "the source")
    assert_independent(cell, weight, source, "the tensor that it was copied into")


def test_copy_from_dense(cell: Cell) -> None:
    """copy_ from a plain tensor stores its values.

    Quantize the source afresh: the old scales do not fit it.
    """
    weight, source = cell.subclass(256, 128), cell.dense(256, 128, std=3)
    cell.run(lambda w, source: w.copy_(source), weight, source)
    assert_resembles(cell, cell.read(weight), source, "the target")


def test_copy_ragged(cell: Cell) -> None:
    """copy_ stores every value of a weight that ends in the middle of a block or a group."""
    weight, source = cell.subclass(384, 192), cell.dense(384, 192, std=3)
    cell.run(lambda w, source: w.copy_(source), weight, source)
    assert_resembles(cell, cell.read(weight)[-32:], source[-32:], "the last rows")


def test_copy_broadcasts_and_casts(cell: Cell) -> None:
    """copy_ broadcasts its source, and keeps the target's shape and dtype."""
    weight, row = cell.subclass(256, 128), cell.dense(128, dtype=torch.float64)
    cell.run(lambda w, row: w.copy_(row), weight, row)
    cell.assert_agrees((weight.shape, weight.dtype), "the target's shape or dtype")
    assert_resembles(cell, cell.read(weight), row.expand(256, 128), "the target")


def test_copy_from_another_dtype(cell: Cell) -> None:
    """copy_ from an instance of another dtype leaves the target's dtype as it is."""
    x, weight, source = cell.dense(8, 128), cell.subclass(256, 128), cell.subclass(256, 128, dtype=other_dtype(cell))
    reads_as = None if cell.is_twin else cell.subject.read(weight).dtype
    cell.run(lambda w, source: w.copy_(source), weight, source)
    cell.assert_agrees(weight.dtype, "the target's dtype")
    assert cell.is_twin or cell.subject.read(weight).dtype == reads_as, "the target reads back in another dtype"
    assert_resembles(cell, cell.read(weight), cell.read(source).to(cell.dtype), "the target", source.dtype)
    assert_is_linear(cell, F.linear(x, weight), x, weight, "a product with the target")


def test_copy_from_a_view(cell: Cell) -> None:
    """copy_ from a transposed instance stores the transposed values."""
    weight, source = cell.subclass(128, 128), cell.subclass(128, 128, std=3)
    cell.run(lambda w, source: w.copy_(source.t()), weight, source)
    assert_resembles(cell, cell.read(weight), cell.read(source).t(), "the target")


def test_copy_into_dense(cell: Cell) -> None:
    """A plain tensor can copy_ the subclass's values."""
    cell.assert_matches_dense(lambda out, w: out.copy_(w), cell.dense(256, 128), cell.subclass(256, 128))


def test_zero(cell: Cell) -> None:
    """zero_ stores zeros."""
    weight = cell.subclass(256, 128)
    cell.run(lambda w: w.zero_(), weight)
    assert_equal(cell.read(weight), torch.zeros(256, 128), "the target")


@each(TARGETS)
def test_through(cell: Cell, view: Callable[..., Any]) -> None:
    """A write through a view reaches its source, and changes nothing outside the view.

    Refuse a write that would have to change scales that other values share.
    """
    weight = cell.subclass(256, 128)
    before = cell.read(weight)
    source = cell.dense(*view(before).shape, std=2)
    cell.run(lambda w, source: view(w).copy_(source), weight, source)
    _check_part(cell, view, before, cell.read(weight), source)


@each(UPDATES)
def test_in_place(cell: Cell, update: Callable[..., Any]) -> None:
    """An in-place op changes the tensor itself.

    A fallback that dequantizes its arguments writes to a temporary. Have it refuse mutable ops.
    """
    _check_update(cell, update)


@eager_only
@each(MORE_UPDATES)
def test_update(cell: Cell, update: Callable[..., Any]) -> None:
    """An in-place op changes the tensor's values, and not its codes alone.

    Dequantize, apply the op, and store the result. Or refuse.
    """
    _check_update(cell, update)


def _check_update(cell: Cell, update: Callable[..., Any]) -> None:
    weight, other = cell.subclass(256, 128), cell.dense(256, 128)
    before = cell.read(weight)
    update(expected := before.clone(), other)
    cell.run(update, weight, other)
    assert_updated(cell, cell.read(weight), before, expected, "the target")


@eager_only
@each(PARTS)
def test_scale_a_part(cell: Cell, view: Callable[..., Any]) -> None:
    """Scaling a view in place scales that part of its source, and nothing else."""
    weight = cell.subclass(256, 128)
    before = cell.read(weight)
    view(weight).mul_(0.5)
    _check_part(cell, view, before, cell.read(weight), view(before) * 0.5)


@eager_only
@each(PARTS)
def test_zero_a_part(cell: Cell, view: Callable[..., Any]) -> None:
    """Zeroing a view zeroes that part of its source, and nothing else."""
    weight = cell.subclass(256, 128)
    expected = cell.read(weight)
    for tensor in (weight, expected):
        view(tensor).zero_()
    assert_equal(cell.read(weight), expected, "the source")


@eager_only
@each({"rows": 0, "columns": 1})
def test_load_in_parts(cell: Cell, dim: int) -> None:
    """A fused weight can be filled from several instances, a part at a time, as serving engines do (pytorch/ao#3499).

    A later part must not replace scales that an earlier one needs. Refuse the write if it would.
    """
    weight, parts = cell.subclass(256, 256), [cell.subclass(*((128, 256), (256, 128))[dim], std=s) for s in (1, 3)]
    for index, part in enumerate(parts):
        weight.data.narrow(dim, 128 * index, 128).copy_(part)
    for loaded, part in zip(cell.read(weight).chunk(2, dim), parts, strict=True):
        assert_resembles(cell, loaded, cell.read(part), "a part that was loaded")


@eager_only
@each(FUNCTIONAL)
def test_functional(cell: Cell, write: Callable[..., Any]) -> None:
    """The ops that the compiler puts in the place of a write give the new values, and leave their input alone."""
    weight, source = cell.subclass(256, 128), cell.dense(256, 128)
    before = cell.read(weight)
    assert_updated(cell, cell.read(write(weight, source)), before, write(before, source), "the result")
    assert_equal(cell.read(weight), before, "the input")


def _check_part(
    cell: Cell, view: Callable[..., Any], before: torch.Tensor, after: torch.Tensor, written: torch.Tensor
) -> None:
    assert_updated(cell, view(after), view(before), written, "the written part")
    view(before).copy_(view(after))
    assert_equal(after, before, "the part that was not written")


@eager_only
def test_random(cell: Cell) -> None:
    """normal_, which initialisers use, stores noise of the size asked for."""
    std = float(cell.read(cell.subclass(256, 128).normal_(0, 5)).float().std())
    assert abs(std - 5) < 1, f"the values have a standard deviation of {std:.2g}, not 5"


def test_between_two_reads(cell: Cell) -> None:
    """Within one function, a read before a write sees the old values, and a read after it the new."""

    def step(x: torch.Tensor, w: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        old = F.linear(x, w)
        w.copy_(source)
        return old, F.linear(x, w)

    x, weight, source = cell.dense(8, 128), cell.subclass(256, 128), cell.subclass(256, 128)
    old, new = cell.run(step, x, weight, source)
    cell.assert_agrees(old, "the read before the write")
    assert_resembles(cell, cell.read(weight), cell.read(source), "the target")
    assert_is_linear(cell, new, x, weight, "the read after the write")


def test_between_two_calls(cell: Cell) -> None:
    """A function that ran before a write sees the new values when it runs again.

    A cached dense value must be dropped on every write, also one made through a view.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    linear = cell.compile(lambda x, w: F.linear(x, w))
    for target in (weight, weight.detach()):
        values = cell.subclass(256, 128)
        linear(x, weight)
        target.copy_(values)
        assert_resembles(cell, cell.read(weight), cell.read(values), "the weight")
        assert_is_linear(cell, linear(x, weight), x, weight, "the next result")


@eager_only
def test_transpose_in_place(cell: Cell) -> None:
    """t_ changes the tensor's own shape and values."""
    weight = cell.subclass(256, 128)
    weight.t_()
    cell.assert_agrees(weight, "the tensor", exact=True)
