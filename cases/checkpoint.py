"""Saving a model and getting it back. The topic `serialize` has the single tensors."""

import copy
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._models import assert_keeps_types, frozen_layer, tensor_types, weight_layer
from torchconform.cases._ranks import checkpoint_errors_unwrapped
from torchconform.cases.serialize import reloaded
from torchconform.checks import flattened, is_plain, overwrite

COMPILE_IN_ONE_DTYPE = True
USES = ("checkpoint",)


def _loaded(cell: Cell, saved: nn.Module) -> nn.Module:
    layer = frozen_layer(cell)
    if not cell.subject.is_layer:
        # load_state_dict turns any exception into a RuntimeError, so ask first whether the subject refuses.
        layer.weight.copy_(cell.subclass(256, 128))
    layer.load_state_dict(reloaded(saved.state_dict(), weights_only=True))
    return layer


def _assigned(cell: Cell, state: dict[str, Any]) -> nn.Module:
    """A layer of another class loads into a converted one. Any other needs no more than a model on the meta device."""
    layer = frozen_layer(cell)
    if type(layer) is nn.Linear and not cell.subject.is_layer:
        layer = nn.Linear(128, 256, device="meta").requires_grad_(False)
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)


WAYS_BACK = {
    "load": lambda cell, layer: _loaded(cell, layer),
    "meta": lambda cell, layer: _assigned(cell, reloaded(layer.state_dict(), weights_only=True)),
    "deepcopy": lambda cell, layer: copy.deepcopy(layer),
}


def _check_restored(cell: Cell, restored: Any, original: nn.Module) -> None:
    assert_keeps_types(restored, tensor_types(original), "the restored layer")
    weight = cell.read_layer(restored, 128) if cell.subject.is_layer else restored.weight
    cell.assert_agrees(weight, "the restored weight", exact=True)
    cell.assert_agrees(cell.run(restored, cell.dense(8, 128)), "the restored layer's output")


@settings(essential=True)
@each(WAYS_BACK)
def test_restored(cell: Cell, restore: Callable[..., Any]) -> None:
    """A layer that was saved and loaded, or copied, has the same weight and computes the same.

    Give the subclass and the classes of its metadata to torch.serialization.add_safe_globals.
    """
    layer = frozen_layer(cell)
    _check_restored(cell, restore(cell, layer), layer)


@eager_only
def test_memory_mapped(cell: Cell) -> None:
    """A checkpoint can be loaded with mmap=True, and used where it lies."""
    layer = frozen_layer(cell)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(layer.state_dict(), f"{folder}/layer.pt")
        _check_restored(cell, _assigned(cell, torch.load(f"{folder}/layer.pt", mmap=True, weights_only=False)), layer)


@settings(modes=("eager",), needs="safetensors")
def test_safetensors(cell: Cell) -> None:
    """The inner tensors can be stored with safetensors, and the weight rebuilt from them and its metadata.

    __tensor_unflatten__ must need nothing but those, the sizes and the strides.
    """
    import safetensors.torch

    def stored(tensor: Any) -> torch.Tensor:
        if is_plain(tensor):
            # Through a file, as users do it: loading from bytes knows fewer dtypes.
            with tempfile.NamedTemporaryFile() as file:
                safetensors.torch.save_file({"": tensor.contiguous()}, file.name)
                return safetensors.torch.load_file(file.name)[""].to(tensor.device, copy=True)
        names, metadata = flattened(tensor)
        inner = {name: stored(getattr(tensor, name)) for name in names}
        return type(tensor).__tensor_unflatten__(inner, reloaded(metadata), tensor.shape, tensor.stride())

    layer = frozen_layer(cell)
    _check_restored(cell, _assigned(cell, {name: stored(tensor) for name, tensor in layer.state_dict().items()}), layer)


@settings(modes=("eager",), needs="safetensors")
def test_safetensors_whole(cell: Cell) -> None:
    """safetensors stores a state_dict with its values.

    It asks for the tensor's own memory, and a wrapper has none. Store the inner tensors instead.
    """
    import safetensors.torch

    state = safetensors.torch.load(safetensors.torch.save(weight_layer(cell).state_dict()))
    cell.assert_agrees(state["weight"].to(cell.device), "the stored weight")


@eager_only
def test_asynchronous(cell: Cell) -> None:
    """async_save stores the values that the weight had when it was called.

    It stages a copy that it makes with new_empty, and sets the weight's attributes on that.
    """
    weight, loaded = cell.subclass(256, 128), cell.subclass(256, 128)
    # A subject that takes no write refuses now, and not while a thread is saving.
    overwrite(cell, cell.subclass(256, 128))
    with tempfile.TemporaryDirectory() as folder, checkpoint_errors_unwrapped():
        saving: Any = dcp.async_save({"weight": weight}, checkpoint_id=folder, no_dist=True)
        overwrite(cell, weight)
        saving.result()
        dcp.load({"weight": loaded}, checkpoint_id=folder, no_dist=True)
    cell.assert_agrees(loaded, "the loaded weight")
