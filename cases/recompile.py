"""How many graphs a training loop costs. The budget is what the controls need in the same scenario."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, part_of, settings
from torchconform.cases._models import linear_with
from torchconform.cases.serialize import reloaded
from torchconform.checks import inner_tensors

COMPILE_IN_ONE_DTYPE = True
NEEDS_DYNAMO = True

# None of these equals a usual block size or inner size, which Dynamo would tie it to.
BATCHES = (37, 41, 43)
# Multiples of 128, so that block quantizers take them.
WEIGHT_ROWS = (384, 640, 896)


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight)


def _check_calls(cell: Cell, function: Callable[..., Any], calls: Iterable[tuple[torch.Tensor, ...]]) -> None:
    for arguments in calls:
        cell.assert_agrees(function(*arguments), "the result")


def test_second_weight(cell: Cell) -> None:
    """Other weights of the same shape use the first one's graph, and their own values."""
    x = cell.dense(8, 128)
    _check_calls(cell, cell.compile(_linear), [(x, cell.subclass(256, 128, std=std)) for std in (1, 0.1, 5)])


@part_of("checkpoint")
def test_deep_copy(cell: Cell) -> None:
    """A deep copy uses the original's graph."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    _check_calls(cell, cell.compile(_linear), [(x, weight), (x, copy.deepcopy(weight))])


@part_of("checkpoint")
def test_reloaded(cell: Cell) -> None:
    """A weight that was saved and loaded uses the original's graph."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    _check_calls(cell, cell.compile(_linear), [(x, weight), (x, reloaded(weight))])


def test_every_step(cell: Cell) -> None:
    """Using a weight again and again compiles nothing new."""
    weight = cell.subclass(256, 128)
    _check_calls(cell, cell.compile(_linear), [(cell.dense(8, 128), weight) for _ in range(4)])


def test_identical_layers(cell: Cell) -> None:
    """Identical layers that are compiled one by one share a graph, even when they outnumber the recompile limit."""
    x = cell.dense(8, 128)
    for layer in [linear_with(cell.subclass(256, 128)) for _ in range(10)]:
        cell.assert_agrees(cell.run(layer, x), "the result")


def test_batch_size(cell: Cell) -> None:
    """A changing batch size costs no more graphs than with a plain weight."""
    weight = cell.subclass(256, 128)
    _check_calls(cell, cell.compile(_linear), [(cell.dense(batch, 128), weight) for batch in BATCHES])


@part_of("gradients")
def test_batch_and_sequence(cell: Cell) -> None:
    """Changing batch and sequence sizes cost no more graphs than with a plain weight, forward and backward."""
    weight, linear = cell.subclass(256, 128), cell.compile(_linear)
    for batch in BATCHES:
        x = cell.dense(batch, batch + 10, 128, requires_grad=True)
        output = linear(x, weight)
        (output * cell.dense(*output.shape)).sum().backward()
        cell.assert_agrees([output, x.grad], "the result or its gradient")


def test_mark_dynamic(cell: Cell) -> None:
    """A batch size that is marked dynamic stays dynamic.

    Calling int() on a size, or branching on it, fixes it to one value.
    """
    weight, inputs = cell.subclass(256, 128), [cell.dense(batch, 128) for batch in BATCHES]
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 0)
    _check_calls(cell, cell.compile(_linear), [(x, weight) for x in inputs])


def test_weight_shapes(cell: Cell) -> None:
    """Weights of several shapes cost no more graphs than plain ones."""
    x = cell.dense(5, 128)
    _check_calls(cell, cell.compile(_linear), [(x, cell.subclass(rows, 128)) for rows in WEIGHT_ROWS])


def test_weight_marked_dynamic(cell: Cell) -> None:
    """Weights that are marked dynamic, inner tensors included, cost no more graphs than plain ones."""
    x, weights = cell.dense(5, 128), [cell.subclass(rows, 128) for rows in WEIGHT_ROWS]
    # Each tensor of a weight, beside its counterpart in the others.
    for alike in zip(*([weight, *inner_tensors(weight).values()] for weight in weights), strict=True):
        changing = [dim for dim in range(alike[0].dim()) if alike[0].shape[dim] != alike[1].shape[dim]]
        for tensor in alike:
            torch._dynamo.maybe_mark_dynamic(tensor, changing)
    _check_calls(cell, cell.compile(_linear), [(x, weight) for weight in weights])


def test_dynamic_true(cell: Cell) -> None:
    """With dynamic=True, changing every size costs no more graphs than with plain weights."""
    calls = [(cell.dense(b, 128), cell.subclass(rows, 128)) for b, rows in zip(BATCHES, WEIGHT_ROWS, strict=True)]
    _check_calls(cell, cell.compile(_linear, dynamic=True), calls)


@part_of("gradients")
def test_grad_mode(cell: Cell) -> None:
    """Going between training and evaluation costs no more graphs than with a plain weight."""
    x, weight, linear = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128), cell.compile(_linear)
    for enabled in (True, False, True, False):
        with torch.set_grad_enabled(enabled):
            cell.assert_agrees(linear(x, weight), "the result")


def test_transposed_weight(cell: Cell) -> None:
    """A square weight and its transpose do not share a graph that is right for only one of them.

    Whatever tells them apart must be in the strides, the inner tensors, or metadata that compares unequal.
    """
    x, weight = cell.dense(8, 128), cell.subclass(128, 128)
    _check_calls(cell, cell.compile(_linear), [(x, weight), (x, weight.t()), (x, weight)])


@settings(spare_graphs=1)
def test_view_offsets(cell: Cell) -> None:
    """A view at a new storage offset may cost a graph, but never gets the values at the old one."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    _check_calls(cell, cell.compile(_linear), [(x, weight[:128]), (x, weight[128:]), (x, weight[:128])])


@settings(may_break=True)
def test_limit(cell: Cell) -> None:
    """Past the recompile limit the function runs uncompiled, and stays right."""
    weight = cell.subclass(256, 128)
    with torch._dynamo.config.patch(recompile_limit=1):
        _check_calls(cell, cell.compile(_linear, dynamic=False), [(cell.dense(b, 128), weight) for b in (8, 5, 8)])
