"""Pinned host memory. Without an accelerator it is emulated, and the result says so."""

import torch
import torch.nn.functional as F

from torchconform import Cell, settings
from torchconform.checks import assert_pinned, assert_resembles, assert_unchanged
from torchconform.trial.pinning import allow_pinning

USES = ("offload",)


def test_inner_tensors(cell: Cell) -> None:
    """pin_memory pins every inner tensor, and keeps the values.

    Take the names from __tensor_flatten__, so that none is forgotten.
    """
    allow_pinning()
    weight = cell.subclass(256, 128).cpu()
    assert_pinned(cell.assert_matches_dense(lambda w: w.pin_memory(), weight, exact=True))


def test_is_pinned(cell: Cell) -> None:
    """is_pinned is false before pinning and true after it, also once compiled code has read the tensor."""
    allow_pinning()
    weight = cell.subclass(256, 128).cpu()
    pinned = weight.pin_memory()
    cell.assert_matches_dense(lambda w: w.clone(), pinned, exact=True)
    cell.assert_agrees((weight.is_pinned(), pinned.is_pinned()), "is_pinned()")


@settings(harm="values")
def test_own_memory(cell: Cell) -> None:
    """A write to a pinned copy does not change its source."""
    allow_pinning()
    weight = cell.subclass(256, 128).cpu()
    pinned, before, source = weight.pin_memory(), cell.read(weight), cell.subclass(256, 128).cpu()
    cell.run(lambda pinned, source: pinned.copy_(source), pinned, source)
    assert_resembles(cell, cell.read(pinned), cell.read(source), "the pinned copy")
    assert_unchanged(cell, weight, before, "the source, after a write to its pinned copy")


def test_pinned_input(cell: Cell) -> None:
    """A pinned weight works as an input, and stays pinned."""
    allow_pinning()
    x, weight, device = cell.dense(8, 128), cell.subclass(256, 128).cpu().pin_memory(), cell.device
    cell.assert_matches_dense(lambda x, w: F.linear(x, w.to(device)), x, weight)
    assert_pinned(weight)


@settings(may_break=True)
def test_between_graphs(cell: Cell) -> None:
    """A weight can be pinned between two compiled regions."""
    allow_pinning()
    device = cell.device

    def step(x: torch.Tensor, w: torch.Tensor) -> tuple[torch.Tensor, ...]:
        before = F.linear(x, w)
        pinned = _pin(w)
        return before, F.linear(x, pinned.to(device)), pinned

    *_, pinned = cell.assert_matches_dense(step, cell.dense(8, 128), cell.subclass(256, 128))
    assert_pinned(pinned)


@torch.compiler.disable
def _pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().pin_memory()
