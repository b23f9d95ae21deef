"""The modules that cases put a weight in."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from torchconform import Cell
from torchconform.checks import assert_is_linear

# Training in float16 needs a loss scaler and another epsilon, which have nothing to do with the subject.
TRAINING_DTYPES = ("float32", "bfloat16")


def linear_with(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.clone(), requires_grad=False)
    return layer


def frozen_layer(cell: Cell) -> nn.Linear:
    """A layer from 128 features to 256, whose weight is the subject."""
    return linear_with(cell.subclass(256, 128, std=0.1), cell.dense(256))


def assert_computes(cell: Cell, layer: nn.Linear, forward: Callable[..., torch.Tensor], what: str) -> None:
    """`forward` computes with the values that the layer's weight has now, which storing may have rounded."""
    x = cell.dense(8, layer.in_features)
    assert_is_linear(cell, forward(x), x, layer.weight, what, layer.bias)


class LoraLinear(nn.Module):
    """A frozen subclass weight with a trainable adapter."""

    def __init__(self, cell: Cell, outputs: int, inputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(cell.subclass(outputs, inputs, std=inputs**-0.5), requires_grad=False)
        self.down = nn.Parameter(cell.dense(4, inputs, std=inputs**-0.5).clone())
        self.up = nn.Parameter(cell.dense(outputs, 4, std=0.1).clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight) + F.linear(F.linear(x, self.down), self.up)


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
