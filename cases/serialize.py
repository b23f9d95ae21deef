"""Deep copies, pickles and checkpoints."""

import copy
import io
import pickle
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._models import linear_with
from torchconform.checks import assert_independent, assert_on_device, assert_same_type, inner_tensors

COMPILE_IN_ONE_DTYPE = True
USES = ("checkpoint",)


def reloaded(value: Any, **options: Any) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **{"weights_only": False, **options})


def unpickled(tensor: torch.Tensor) -> Any:
    for inner in inner_tensors(tensor).values():
        try:
            pickle.loads(pickle.dumps(inner.new_zeros(1)))
        except Exception as error:
            raise SkipTest(f"PyTorch cannot pickle a plain {inner.dtype} tensor") from error
    return pickle.loads(pickle.dumps(tensor))


ROUND_TRIPS = {
    "deepcopy": lambda w: copy.deepcopy(w),
    "pickle": lambda w: unpickled(w),
    "save": lambda w: reloaded(w),
    "module_deepcopy": lambda w: copy.deepcopy(linear_with(w)).weight,
}


@each(ROUND_TRIPS)
def test_round_trip(cell: Cell, round_trip: Callable[..., Any]) -> None:
    """A weight that was copied or stored is the subclass, with the same values, and computes the same.

    Keep all state in attributes that can be pickled. deepcopy also needs aten.clone.
    """
    weight = cell.subclass(256, 128)
    restored = round_trip(weight)
    assert_same_type(restored, weight, "the result")
    cell.assert_agrees(restored, "the restored weight", exact=True)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, 128), restored)


@eager_only
@each({name: ROUND_TRIPS[name] for name in ("deepcopy", "save")})
@settings(harm="values")
def test_own_memory(cell: Cell, round_trip: Callable[..., Any]) -> None:
    """A weight that was copied or stored shares no memory with the original."""
    weight = cell.subclass(256, 128)
    assert_independent(cell, round_trip(weight), weight, "its copy")


@eager_only
@each({"t": lambda w: w.t(), "rows": lambda w: w[128:]})
def test_view(cell: Cell, view: Callable[..., Any]) -> None:
    """A view keeps its values when it is copied or stored."""
    weight = view(cell.subclass(256, 128))
    cell.assert_agrees([reloaded(weight), copy.deepcopy(weight)], "the restored view", exact=True)


@eager_only
@each({"small": (32, 32), "odd": (37, 51)})
def test_shape(cell: Cell, shape: tuple[int, int]) -> None:
    """Whatever can be built can be cloned, copied and stored, with its own block sizes."""
    weight = cell.subclass(*shape)
    cell.assert_agrees([reloaded(weight), weight.clone(), copy.deepcopy(weight)], "the copy", exact=True)


@eager_only
@each({name: ROUND_TRIPS[name] for name in ("deepcopy", "save")})
def test_parameter(cell: Cell, round_trip: Callable[..., Any]) -> None:
    """A parameter that was copied or stored is still one, and any tensor keeps its requires_grad."""
    for requires_grad in (False, True):
        restored = round_trip(torch.nn.Parameter(cell.subclass(256, 128), requires_grad))
        assert isinstance(restored, torch.nn.Parameter), "the result is no longer an nn.Parameter"
        cell.assert_agrees(restored.requires_grad, "requires_grad")
    cell.assert_agrees(round_trip(cell.subclass(256, 128).requires_grad_()).requires_grad, "requires_grad")


@eager_only
def test_weights_only(cell: Cell) -> None:
    """A state_dict loads with torch.load's default, weights_only=True.

    Give the subclass and the classes of its metadata to torch.serialization.add_safe_globals.
    """
    state = reloaded(linear_with(cell.subclass(256, 128)).state_dict(), weights_only=True)
    cell.assert_agrees(state, "the loaded weight", exact=True)


@eager_only
def test_map_location(cell: Cell) -> None:
    """torch.load(map_location=...) puts every inner tensor there."""
    assert_on_device(reloaded(cell.subclass(256, 128), map_location="meta"), "meta")
