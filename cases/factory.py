"""New tensors made in the likeness of a weight. They may be plain or the subclass."""

from collections.abc import Callable
from typing import Any

import torch

from torchconform import Cell, each, settings
from torchconform.checks import assert_independent, assert_on_device, assert_resembles, other_dtype

COMPILE_IN_ONE_DTYPE = True

ZEROS = {
    "zeros_like": lambda w: torch.zeros_like(w),
    "new_zeros": lambda w: w.new_zeros(w.shape),
    "other_shape": lambda w: w.new_zeros(384, 128),
}

FILLED = {
    "ones_like": lambda w: torch.ones_like(w),
    "full_like": lambda w: torch.full_like(w, -2.5),
    "new_ones": lambda w: w.new_ones(128, 128),
}


@each(ZEROS)
@settings(harm="values")
def test_zeros(cell: Cell, make: Callable[..., Any]) -> None:
    """A factory of zeros gives zeros, in memory of their own.

    A code of 0 need not stand for the value 0.
    """
    weight = cell.subclass(256, 128)
    assert_independent(cell, cell.assert_matches_dense(make, weight), weight, "the zeros")


@each(FILLED)
def test_filled(cell: Cell, make: Callable[..., Any]) -> None:
    """A factory of a constant gives that constant.

    Filling each inner tensor with it does not.
    """
    weight = cell.subclass(256, 128)
    made = cell.run(make, weight)
    cell.assert_agrees((made.shape, made.dtype), "the shape or dtype")
    assert_resembles(cell, cell.read(made), make(cell.read(weight)), "the result")


def test_dtype_and_device(cell: Cell) -> None:
    """Factories honour dtype and device."""
    weight, other = cell.subclass(256, 128), other_dtype(cell)
    _, on_meta = cell.assert_matches_dense(
        lambda w: (torch.zeros_like(w, dtype=other), w.new_zeros(128, 128, device="meta")), weight
    )
    assert_on_device(on_meta, "meta")


def test_random(cell: Cell) -> None:
    """randn_like gives new Gaussian noise (pytorch/pytorch#162964).

    Drawing random numbers for each inner tensor does not.
    """
    noise = cell.read(cell.run(lambda w: torch.randn_like(w), cell.subclass(256, 128, std=3))).float()
    mean, std = float(noise.mean()), float(noise.std())
    assert abs(mean) + abs(std - 1) < 0.25, f"the noise has mean {mean:.2g} and standard deviation {std:.2g}"
