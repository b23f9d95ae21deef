"""The layer that converting a model gives. It may be of another class, and keep its weight in any form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchconform import Cell, each, eager_only, part_of, settings
from torchconform.cases._models import assert_keeps_types, frozen_layer, linear_with, tensor_types
from torchconform.cases.build import assert_unbiased
from torchconform.cases.linear import INPUT_SHAPES
from torchconform.cases.recompile import BATCHES
from torchconform.cases.serialize import reloaded
from torchconform.checks import assert_resembles, other_dtype

COMPILE_IN_ONE_DTYPE = True
for_models = settings(only_for="models")

SOURCES = {
    "odd": lambda cell: cell.dense(137, 151),
    "tiny": lambda cell: cell.dense(256, 128, std=1e-3),
    "zero_rows": lambda cell: cell.dense(256, 128) * (torch.arange(256, device=cell.device) >= 64)[:, None],
}


def _values_after_converting(cell: Cell, source: torch.Tensor) -> torch.Tensor:
    return cell.read_layer(cell.convert(nn.Sequential(linear_with(source.clone())))[0], source.shape[1])


@for_models
@eager_only
@settings(harm="values")
def test_resembles(cell: Cell) -> None:
    """A converted layer multiplies by about the weight that it had."""
    source = cell.dense(256, 128)
    assert_unbiased(cell, _values_after_converting(cell, source), source)


@for_models
@eager_only
@each(SOURCES)
def test_keeps(cell: Cell, make_source: Callable[..., Any]) -> None:
    """Converting keeps an unusual weight as well as an ordinary one, or declines it."""
    source = make_source(cell)
    assert_resembles(cell, _values_after_converting(cell, source), source, "the converted weight")


@for_models
@each(INPUT_SHAPES)
def test_input(cell: Cell, shape: tuple[int, ...]) -> None:
    """A converted layer takes an input of any rank and batch size, and adds its bias."""
    cell.assert_matches_dense(frozen_layer(cell), cell.dense(*shape))


@for_models
@eager_only
def test_strided_input(cell: Cell) -> None:
    """A converted layer takes an input that is not contiguous."""
    cell.assert_matches_dense(frozen_layer(cell), cell.dense(4, 2, 128).transpose(0, 1))


@for_models
@part_of("gradients")
def test_gradients(cell: Cell) -> None:
    """The gradient passes through a converted layer to its input."""
    cell.assert_matches_dense(frozen_layer(cell), cell.dense(2, 8, 128, requires_grad=True))


@for_models
@eager_only
@part_of("gradients")
def test_trains_after_serving(cell: Cell) -> None:
    """A layer that has run in evaluation mode still passes the right gradient."""
    layer = frozen_layer(cell).eval()
    with torch.no_grad():
        layer(cell.dense(16, 128))
    cell.assert_matches_dense(layer.train(), cell.dense(16, 128, requires_grad=True))


@for_models
def test_identical_layers(cell: Cell) -> None:
    """Converted layers of one shape share a graph, and each computes with its own weight."""
    x = cell.dense(16, 128)
    for layer in [frozen_layer(cell) for _ in range(3)]:
        cell.assert_agrees(cell.run(layer, x), "the output")


@for_models
def test_batch_size(cell: Cell) -> None:
    """A changing batch size costs no more graphs than with a plain layer."""
    forward = cell.compile(frozen_layer(cell))
    for batch in BATCHES:
        cell.assert_agrees(forward(cell.dense(batch, 128)), "the output")


@for_models
@eager_only
def test_to_dtype(cell: Cell) -> None:
    """A converted layer that is cast computes in its new dtype, with the values that it had.

    Module.to casts every floating-point parameter. Packed bytes that are stored as floats must not be.
    """
    layer, other = frozen_layer(cell), other_dtype(cell)
    before = tensor_types(layer)
    assert_keeps_types(layer.to(other), before, "the cast layer")
    cell.assert_matches_dense(layer, cell.dense(16, 128, dtype=other), depth=1.5)


@for_models
@eager_only
@part_of("checkpoint")
def test_saved_whole(cell: Cell) -> None:
    """A converted layer that was saved whole, and loaded, computes the same."""
    layer = frozen_layer(cell)
    assert_keeps_types(restored := reloaded(layer), tensor_types(layer), "the loaded layer")
    cell.assert_matches_dense(restored, cell.dense(16, 128))
