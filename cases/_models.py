"""The modules that cases put a weight in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torchconform import Cell
from torchconform.checks import is_plain

# Training in float16 needs a loss scaler and another epsilon, which have nothing to do with the subject.
TRAINING_DTYPES = ("float32", "bfloat16")


def linear_with(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return layer


def weight_layer(cell: Cell) -> nn.Linear:
    """An nn.Linear from 128 features to 256, whose weight is the subject."""
    return linear_with(cell.subclass(256, 128, std=0.1), cell.dense(256))


def frozen_layer(cell: Cell, outputs: int = 256, inputs: int = 128, std: float = 0.1, bias: bool = True) -> Any:
    """A layer as the subject's users get one. It may be no nn.Linear, and have no weight of the dense shape."""
    weight = cell.dense(outputs, inputs, std=std) if cell.subject.convert else cell.subclass(outputs, inputs, std=std)
    layer = linear_with(weight, cell.dense(outputs) if bias else None)
    return cell.convert(nn.Sequential(layer))[0] if cell.subject.convert else layer


def tensor_types(layer: nn.Module) -> dict[str, str]:
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    return {name: "Tensor" if is_plain(tensor) else type(tensor).__name__ for name, tensor in tensors.items()}


def assert_keeps_types(layer: nn.Module, before: dict[str, str], what: str) -> None:
    now = tensor_types(layer)
    changed = [name for name, kind in before.items() if now.get(name) != kind]
    assert not changed, f"the {changed[0]} of {what} has the type {now.get(changed[0])}, not {before[changed[0]]}"


class LoraLinear(nn.Module):
    """A frozen layer with a trainable adapter."""

    def __init__(self, cell: Cell, outputs: int, inputs: int) -> None:
        super().__init__()
        self.base = frozen_layer(cell, outputs, inputs, std=inputs**-0.5, bias=False)
        self.down = nn.Parameter(cell.dense(4, inputs, std=inputs**-0.5).clone())
        self.up = nn.Parameter(cell.dense(outputs, 4, std=0.1).clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + F.linear(F.linear(x, self.down), self.up)


class Block(nn.Module):
    def __init__(self, cell: Cell, hidden: int) -> None:
        super().__init__()
        self.qkv = LoraLinear(cell, 768, 256)
        self.expand = LoraLinear(cell, hidden, 256)
        self.contract = LoraLinear(cell, 256, hidden)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, dim=-1))
        return x + self.contract(F.silu(self.expand(x)))


def transformer(cell: Cell, hidden: int = 256) -> nn.Sequential:
    """Two blocks with one attention head each, for inputs of shape (batch, 1, sequence, 256)."""
    return nn.Sequential(Block(cell, hidden), Block(cell, hidden))
