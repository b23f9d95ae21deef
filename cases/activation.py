"""The subclass as an activation: made in a graph, of a size that changes, and with a gradient of its own."""

from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
import torch.nn.functional as F

from torchconform import Cell, each, settings
from torchconform.checks import assert_is_linear, assert_resembles, assert_same_type

COMPILE_IN_ONE_DTYPE = True
# A weight that is only served or adapted is built once, outside any graph.
USES = ("training",)

REGIONS = {
    "clone": lambda a: a.clone(),
    "cast": lambda a: a.to(torch.float64),
    "clone_of_t": lambda a: a.t().clone(),
    "columns": lambda a: a[:, 64:].contiguous(),
    "view": lambda a: a.t(),
}


def _check_steps(cell: Cell, step: Callable[..., Any], sizes: tuple[int, ...]) -> None:
    """`step` builds an activation from x, and returns it after its product with the queries."""
    if cell.subject.convert:
        raise SkipTest("the subject comes from converting a model, which no graph does")
    compiled, queries = cell.compile(step), cell.dense(8, 128)
    for rows in sizes:
        eager = cell.build(x := cell.dense(rows, 128))
        output, activation = compiled(cell.build if cell.is_twin else cell.subject.build, x, queries)
        assert_same_type(activation, eager, "the activation")
        assert_resembles(cell, cell.read(activation), x, "the activation")
        # The compiler may round a value to the other neighbouring code, so the one that it built is the yardstick.
        assert_is_linear(cell, output, queries, activation, "the product")


def test_changing_size(cell: Cell) -> None:
    """An activation can be built in a graph at any batch size, for no more graphs than a plain tensor costs.

    Keep sizes out of the metadata, and build it without reading a value in Python.
    """

    def step(build: Callable[..., Any], x: torch.Tensor, queries: torch.Tensor) -> tuple[torch.Tensor, ...]:
        activation = build(x)
        return F.linear(queries, activation), activation

    _check_steps(cell, step, (384, 640, 896))


@settings(may_break=True)
def test_across_a_graph_break(cell: Cell) -> None:
    """An activation that one graph builds can be used by the next."""

    def step(build: Callable[..., Any], x: torch.Tensor, queries: torch.Tensor) -> tuple[torch.Tensor, ...]:
        activation = build(x)
        torch._dynamo.graph_break()
        return F.linear(queries, activation), activation

    _check_steps(cell, step, (384,))


@each(REGIONS)
def test_leaves_the_graph(cell: Cell, region: Callable[..., Any]) -> None:
    """A result that requires grad takes the gradient that later eager code gives it (pytorch/pytorch#184980).

    The compiled backward expects a gradient of the result's own type. If arithmetic on the subclass gives plain
    tensors, so must a copy of one that requires grad.
    """
    cell.assert_matches_dense(region, cell.subclass(256, 128, requires_grad=True))
