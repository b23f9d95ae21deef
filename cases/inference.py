"""Serving: a model that only ever runs forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._models import frozen_layer

COMPILE_IN_ONE_DTYPE = True
USES = ("inference",)

WITHOUT_AUTOGRAD = {
    "no_grad": lambda: torch.no_grad(),
    "inference_mode": lambda: torch.inference_mode(),
}


@settings(essential=True)
@each(WITHOUT_AUTOGRAD)
def test_module(cell: Cell, context: Callable[[], Any]) -> None:
    """A module that holds the weight computes without autograd, at any batch size."""
    forward = cell.compile(frozen_layer(cell).eval())
    with context():
        for batch in (1, 37, 41):
            cell.assert_agrees(forward(cell.dense(batch, 128)), "the output")


@settings(modes=("inductor",), runs_once=True)
def test_freezing(cell: Cell) -> None:
    """With Inductor's freezing, which folds weights into constants, each layer keeps its own."""
    model = nn.Sequential(frozen_layer(cell), frozen_layer(cell, 128, 256, bias=False)).eval()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        cell.assert_matches_dense(model, cell.dense(8, 128), depth=2)


@eager_only
def test_attention(cell: Cell) -> None:
    """nn.MultiheadAttention, which splits its weights and has a fast path round F.linear, computes with them."""
    attention = nn.MultiheadAttention(128, 4, bias=False, batch_first=True, device="meta").eval()
    attention.in_proj_weight = nn.Parameter(cell.subclass(384, 128, std=0.03), requires_grad=False)
    attention.out_proj.weight = nn.Parameter(cell.subclass(128, 128, std=0.1), requires_grad=False)
    x, memory = cell.dense(2, 4, 128), cell.dense(2, 6, 128)
    with torch.no_grad():
        cell.assert_agrees([attention(x, keys, keys)[0] for keys in (x, memory)], "the output", depth=4)
