"""A weight inside an `nn.Module`."""

import torch
from torch import nn

from torchconform import Cell, eager_only, part_of
from torchconform.cases._models import linear_with
from torchconform.checks import (
    assert_equal,
    assert_is_linear,
    assert_on_device,
    assert_resembles,
    assert_same_type,
    other_dtype,
    overwrite,
)

COMPILE_IN_ONE_DTYPE = True


def test_parameter(cell: Cell) -> None:
    """A weight can be an nn.Parameter, and stays the subclass.

    nn.Parameter needs aten.detach to return the same type.
    """
    weight = cell.subclass(256, 128)
    layer = linear_with(weight)
    assert_same_type(layer.weight, weight, "the parameter")
    cell.assert_matches_dense(layer, cell.dense(8, 128))


def test_buffer(cell: Cell) -> None:
    """A weight can be a module's buffer."""
    layer = nn.Linear(128, 256, bias=False, device="meta")
    del layer.weight
    layer.register_buffer("weight", cell.subclass(256, 128))
    cell.assert_matches_dense(layer, cell.dense(8, 128))


def test_to_dtype(cell: Cell) -> None:
    """module.to(dtype) converts the weight, and does not only change its label.

    The value must read back, and compute, in the new dtype.
    """
    other = other_dtype(cell)
    layer = linear_with(cell.subclass(256, 128).detach()).to(other)
    cell.assert_agrees(layer.weight, "the weight")
    if not cell.is_twin:
        built = cell.subject.read(cell.build(cell.read(layer.weight))).dtype
        converted = cell.subject.read(layer.weight).dtype
        assert converted == built, f"a weight that was cast to {other} reads back as {converted}, and not as {built}"
    cell.assert_agrees(cell.run(layer, cell.dense(8, 128, dtype=other)), "the result", depth=1.5)


@eager_only
def test_to_device(cell: Cell) -> None:
    """module.to(device) moves every inner tensor."""
    layer = linear_with(cell.subclass(256, 128)).to("meta")
    cell.assert_agrees(layer.weight, "the weight")
    assert_on_device(layer.weight, "meta")


@part_of("checkpoint")
def test_to_empty(cell: Cell) -> None:
    """A module can go to the meta device, come back with to_empty, and be filled by load_state_dict.

    empty_like must give real memory to every inner tensor, and copy_ must fill them all, constants included.
    """
    source = linear_with(cell.subclass(256, 128))
    layer = linear_with(cell.subclass(256, 128)).to("meta").to_empty(device=cell.device)
    assert_on_device(layer.weight, cell.device)
    layer.load_state_dict(source.state_dict())
    cell.assert_agrees(layer.weight, "the loaded weight")
    x = cell.dense(8, 128)
    assert_is_linear(cell, cell.run(layer, x), x, layer.weight, "the result")


@eager_only
@part_of("checkpoint")
def test_meta_initialisation(cell: Cell) -> None:
    """A weight built on the meta device can be replaced by a real one with load_state_dict(assign=True)."""
    layer = linear_with(cell.build(torch.empty(256, 128, dtype=cell.dtype, device="meta")))
    assert_on_device(layer.weight, "meta")
    layer.load_state_dict(linear_with(cell.subclass(256, 128)).state_dict(), assign=True)
    cell.assert_agrees(layer.weight, "the loaded weight", exact=True)


def test_tied(cell: Cell) -> None:
    """Tied weights compute alike, and stay tied through module.to."""
    cell.assert_matches_dense(_tied_layers(cell), cell.dense(8, 128), depth=2)
    # Other layers, since PyTorch cannot convert a subclass parameter that compiled code refers to.
    first, second = _tied_layers(cell).to(other_dtype(cell))
    assert first.weight is second.weight, "the two layers no longer have the same weight"


def _tied_layers(cell: Cell) -> nn.Sequential:
    first, second = linear_with(cell.subclass(128, 128, std=0.1)), nn.Linear(128, 128, bias=False)
    second.weight = first.weight
    return nn.Sequential(first, second)


@part_of("checkpoint")
def test_load_state_dict(cell: Cell) -> None:
    """load_state_dict replaces the weight's values, also for code that was compiled before."""
    layer, source = linear_with(cell.subclass(256, 128)), linear_with(cell.subclass(256, 128, std=3))
    x, forward = cell.dense(8, 128), cell.compile(layer)
    forward(x)
    layer.load_state_dict(source.state_dict())
    cell.assert_agrees(layer.weight, "the loaded weight")
    assert_is_linear(cell, forward(x), x, layer.weight, "the result after loading")


@eager_only
@part_of("checkpoint")
def test_load_dense_state_dict(cell: Cell) -> None:
    """A dense checkpoint loads into a module that holds the subclass."""
    layer, source = linear_with(cell.subclass(256, 128)), cell.dense(256, 128, std=3)
    # load_state_dict turns any exception into a RuntimeError, so ask first whether the subject refuses.
    layer.weight.copy_(cell.dense(256, 128))
    layer.load_state_dict({"weight": source})
    assert_resembles(cell, cell.read(layer.weight), source, "the loaded weight")


@eager_only
@part_of("checkpoint")
def test_state_dict_shares(cell: Cell) -> None:
    """state_dict holds the subclass, with the parameter's own memory."""
    layer = linear_with(cell.subclass(256, 128))
    held = layer.state_dict()["weight"]
    assert_same_type(held, layer.weight, "the entry of state_dict")
    overwrite(cell, held)
    assert_equal(cell.read(layer.weight), cell.read(held), "the parameter, after a write to its entry")
