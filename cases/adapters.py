"""Training adapters round a frozen weight, as QLoRA does. The topic `backward` has the single gradients."""

import torch
from torch import nn

from torchconform import Cell, eager_only, settings
from torchconform.cases._models import LoraLinear, frozen_layer, weight_layer
from torchconform.checks import assert_equal, assert_is_linear, assert_updated

COMPILE_IN_ONE_DTYPE = True
USES = ("adapters",)


@settings(essential=True)
def test_lora(cell: Cell) -> None:
    """Gradients pass through a frozen weight to the adapters before it, and training leaves the weight as it is."""
    model = nn.Sequential(LoraLinear(cell, 128, 128), LoraLinear(cell, 128, 128))
    before = cell.read_layer(model[1].base, 128)
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, forward = torch.optim.SGD(adapters, lr=0.01), cell.compile(model)
    for _ in range(2):
        output = forward(cell.dense(8, 128))
        (output * cell.dense(8, 128)).mean(dim=0).sum().backward()
        cell.assert_agrees(output, "the output", depth=4)
        cell.assert_agrees([parameter.grad for parameter in adapters], "the adapters' gradient", depth=8)
        optimizer.step()
        optimizer.zero_grad()
    assert_equal(cell.read_layer(model[1].base, 128), before, "the frozen weight, after training")


@eager_only
def test_added_in_place(cell: Cell) -> None:
    """An adapter's output can be added to the layer's in place.

    An autograd.Function must not return a view, as reshaping its product to the input's batch does.
    """
    layer, x = frozen_layer(cell), cell.dense(2, 4, 128, requires_grad=True)
    cell.assert_matches_dense(lambda x, update: layer(x).add_(update), x, cell.dense(2, 4, 256, requires_grad=True))


@eager_only
def test_merge(cell: Cell) -> None:
    """weight.data += update, which merges an adapter, changes what the layer computes."""
    layer, update, x = weight_layer(cell), cell.dense(256, 128, std=0.1), cell.dense(8, 128)
    before = cell.read(layer.weight)
    layer.weight.data += update
    assert_updated(cell, cell.read(layer.weight), before, before + update, "the merged weight")
    assert_is_linear(cell, layer(x), x, layer.weight, "the output after merging", layer.bias)
