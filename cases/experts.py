"""Weights of three dimensions, as a mixture of experts has them: one matrix to an expert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only
from torchconform.checks import assert_equal, assert_resembles

READS = {
    "one": lambda x, w: F.linear(x[0], w[2]),
    "slice": lambda x, w: w[1:3],
    "chosen": lambda x, w: w[torch.tensor([3, 0], device=w.device)],
    "bmm": lambda x, w: torch.bmm(x, w.transpose(-2, -1)),
}


def _experts(cell: Cell) -> torch.Tensor:
    """Each has a size of its own, so that another's scales would show."""
    sizes = torch.tensor([1, 1.5, 2, 3], dtype=cell.dtype, device=cell.device)
    return cell.build(cell.dense(4, 128, 128) * sizes.view(4, 1, 1))


@eager_only
@each(READS)
def test_read(cell: Cell, read: Callable[..., Any]) -> None:
    """Each expert keeps its own scales when it is picked out or multiplied (pytorch/ao#3053)."""
    cell.assert_matches_dense(read, cell.dense(4, 8, 128), _experts(cell))


@eager_only
def test_load_one(cell: Cell) -> None:
    """Copying an instance into one expert changes that expert alone."""
    weight, source = _experts(cell), cell.subclass(128, 128, std=2)
    before = cell.read(weight)
    weight.data[1].copy_(source)
    after = cell.read(weight)
    assert_resembles(cell, after[1], cell.read(source), "the expert that was loaded")
    assert_equal(after[[0, 2, 3]], before[[0, 2, 3]], "the other experts")
