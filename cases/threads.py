"""Large weights on two threads, where Inductor makes its loops parallel. Every other topic runs on one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from torchconform import Cell, each, part_of, settings
from torchconform.checks import assert_resembles

COMPILE_IN_ONE_DTYPE = True

on_two_threads = settings(threads=2, modes=("eager", "inductor"))

# The weight is 1152 x 512. With one row of input a product is often fused into a reduction.
READS = {
    "linear": lambda x, w: F.linear(x, w),
    "one_row": lambda x, w: F.linear(x[:1], w),
}


@on_two_threads
@each(READS)
@part_of("gradients")
def test_product(cell: Cell, product: Callable[..., Any]) -> None:
    """On several threads, a product with a large weight and its gradient are right.

    Threads must not share a scratch buffer.
    """
    cell.assert_matches_dense(product, cell.dense(8, 512, requires_grad=True), cell.subclass(1152, 512))


@on_two_threads
def test_forward(cell: Cell) -> None:
    """On several threads, a product with a large weight is right without a gradient too."""
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, 512), cell.subclass(1152, 512))


@on_two_threads
def test_copy(cell: Cell) -> None:
    """On several threads, copy_ stores every value of a large weight."""
    weight, source = cell.subclass(1152, 512), cell.dense(1152, 512, std=3)
    cell.run(lambda w, source: w.copy_(source), weight, source)
    # A part that one thread dropped would be lost in the error of the whole.
    for rows in (slice(0, 32), slice(560, 592), slice(-32, None)):
        assert_resembles(cell, cell.read(weight)[rows], source[rows], "some rows of the target")
