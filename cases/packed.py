"""A parameter that is its packed bytes, and carries what decodes them as attributes."""

import copy
import pickle
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch

from torchconform import Cell, each, part_of, settings
from torchconform.cases._models import frozen_layer
from torchconform.cases.serialize import reloaded
from torchconform.checks import assert_on_device, assert_same_type, is_plain

for_layers = settings(only_for="layers", modes=("eager",))

COPIES = {
    "deepcopy": lambda parameter: copy.deepcopy(parameter),
    "copy": lambda parameter: copy.copy(parameter),
}
SAVES = {
    "pickle": lambda parameter: pickle.loads(pickle.dumps(parameter)),
    "save": lambda parameter: reloaded(parameter),
}


def _with_its_layer(cell: Cell) -> tuple[Any, str, Any]:
    """A layer, the name of its parameter of a class of its own, and that parameter."""
    layer = frozen_layer(cell)
    for name, parameter in layer.named_parameters():
        if not is_plain(parameter) or (type(layer) is torch.nn.Linear and name == "weight"):
            return layer, name, parameter
    raise SkipTest("the layer has no parameter of a class of its own")


def _assert_keeps_its_state(result: torch.Tensor, parameter: torch.Tensor, what: str) -> None:
    assert_same_type(result, parameter, what)
    held = [name for name, value in vars(parameter).items() if value is not None and name != "_is_param"]
    # An attribute that points back to the layer is no state of the parameter's.
    state = [name for name in held if not isinstance(vars(parameter)[name], torch.nn.Module)]
    lost = [name for name in state if vars(result).get(name) is None]
    assert not lost, f"{what} has lost these attributes: {', '.join(lost)}"


def _check_stands_in(cell: Cell, duplicate: Callable[..., Any], what: str) -> None:
    layer, name, parameter = _with_its_layer(cell)
    _assert_keeps_its_state(result := duplicate(parameter), parameter, what)
    cell.assert_agrees(
        torch.func.functional_call(layer, {name: result}, cell.dense(16, 128)), f"the output with {what}"
    )


@for_layers
@each(COPIES)
def test_copied(cell: Cell, duplicate: Callable[..., Any]) -> None:
    """A copy of a packed parameter has its type and its state, and computes the same.

    nn.Parameter's own __deepcopy__ calls the class with two arguments, and drops the attributes. Override it.
    """
    _check_stands_in(cell, duplicate, "the copy")


@for_layers
@part_of("checkpoint")
@each(SAVES)
def test_saved(cell: Cell, duplicate: Callable[..., Any]) -> None:
    """A packed parameter that was saved and loaded has its type and its state, and computes the same.

    nn.Parameter's own __reduce_ex__ rebuilds a plain parameter. Override it.
    """
    _check_stands_in(cell, duplicate, "the loaded parameter")


@for_layers
@part_of("offload")
def test_moved(cell: Cell) -> None:
    """A packed parameter that goes to another device keeps its type, and takes its state along."""
    _, _, parameter = _with_its_layer(cell)
    moved = parameter.to("meta")
    _assert_keeps_its_state(moved, parameter, "the moved parameter")
    assert_on_device(moved, "meta")


@for_layers
@part_of("fsdp2")
def test_sharded(cell: Cell) -> None:
    """Each part of a packed parameter that FSDP2 cuts with chunk keeps its type and its state.

    Wrap the parts again in __torch_function__ (bitsandbytes-foundation/bitsandbytes#1424).
    """
    _, _, parameter = _with_its_layer(cell)
    parts = torch.chunk(parameter, 2)
    assert sum(map(len, parts)) == len(parameter), "the parts do not have all the rows between them"
    for part in parts:
        _assert_keeps_its_state(part, parameter, "a part")
