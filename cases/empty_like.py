"""`torch.empty_like`, which offloading and `to_empty` are built on."""

import torch

from torchconform import Cell, part_of, settings
from torchconform.checks import (
    assert_equal,
    assert_independent,
    assert_on_device,
    assert_pinned,
    assert_resembles,
    other_dtype,
)
from torchconform.trial.pinning import allow_pinning


def test_plain(cell: Cell) -> None:
    """empty_like gives a tensor of the same shape, dtype and device, and leaves its source alone."""
    weight = cell.subclass(256, 128)
    before = cell.read(weight)
    empty = cell.run(lambda w: torch.empty_like(w), weight)
    cell.assert_agrees((empty.shape, empty.dtype, empty.requires_grad), "the shape, dtype or requires_grad")
    assert_on_device(empty, cell.device)
    assert_equal(cell.read(weight), before, "the source")


@settings(harm="values")
def test_own_memory(cell: Cell) -> None:
    """Writing to the result of empty_like does not change its source.

    Call empty_like on every inner tensor that copy_ writes to, and wrap the new ones.
    """
    weight = cell.subclass(256, 128)
    assert_independent(cell, cell.run(lambda w: torch.empty_like(w), weight), weight, "its empty_like")


def test_then_copy(cell: Cell) -> None:
    """empty_like followed by copy_ gives the source's values."""
    weight = cell.subclass(256, 128)
    copy = cell.run(lambda w: torch.empty_like(w).copy_(w), weight)
    assert_resembles(cell, cell.read(copy), cell.read(weight), "the copy")


def test_device(cell: Cell) -> None:
    """empty_like(device=...) puts every inner tensor on that device (pytorch/ao#881).

    Pass the device on to each inner tensor, and take the wrapper's device from them.
    """
    weight = cell.subclass(256, 128)
    assert_on_device(cell.run(lambda w: torch.empty_like(w, device="meta"), weight), "meta")
    assert_on_device(cell.run(lambda w: torch.empty_like(w, device="cpu"), weight), "cpu")
    assert_on_device(weight, cell.device)


def test_dtype(cell: Cell) -> None:
    """empty_like(dtype=...) gives that dtype.

    The dtype belongs to the wrapper. Packed inner tensors keep their own.
    """
    other = other_dtype(cell)
    weight = cell.subclass(256, 128)
    empty = cell.run(lambda w: torch.empty_like(w, dtype=other), weight)
    cell.assert_agrees((empty.shape, empty.dtype), "the shape or dtype")
    source = cell.subclass(256, 128, dtype=other)
    assert_resembles(cell, cell.read(empty.copy_(source)), cell.read(source), "a copy into it")


@part_of("offload")
def test_pinned(cell: Cell) -> None:
    """empty_like(pin_memory=True) pins every inner tensor, and the result can be used by compiled code.

    Pass pin_memory on to each inner tensor.
    """
    allow_pinning()
    weight = cell.subclass(256, 128)
    empty = torch.empty_like(weight, device="cpu", pin_memory=True)
    assert_pinned(empty)
    cell.run(lambda target, w: target.copy_(w), empty, weight)
    assert_pinned(empty)
    assert_resembles(cell, cell.read(empty), cell.read(weight).cpu(), "a copy into it")


def test_of_a_view(cell: Cell) -> None:
    """empty_like of a view has the view's shape, and can hold its values."""
    weight = cell.subclass(256, 128)
    copy = cell.run(lambda w: torch.empty_like(w.t()).copy_(w.t()), weight)
    assert_resembles(cell, cell.read(copy), cell.read(weight).t(), "the copy")
