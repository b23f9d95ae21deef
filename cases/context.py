"""Autocast, the modes of autograd, and `torch.export`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only, part_of, settings
from torchconform.cases._models import linear_with

COMPILE_IN_ONE_DTYPE = True

OPS = {
    "t": lambda w: w.t(),
    "to": lambda w: w.to(torch.float64),
    "clone": lambda w: w.clone(),
    # Under inference mode this arrives whole, with its keyword.
    "keyword": lambda w: torch.subtract(w, 1, alpha=3),
}


def _lower_dtype(cell: Cell) -> torch.dtype:
    return torch.float16 if cell.dtype == torch.bfloat16 else torch.bfloat16


@part_of("gradients")
def test_autocast(cell: Cell) -> None:
    """Under autocast, F.linear computes in autocast's dtype, and gradients come back in the input's.

    __torch_function__ runs before autocast does, and the backward runs outside it.
    """
    lower, device = _lower_dtype(cell), cell.device

    def forward(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, lower):
            return F.linear(x, w, b)

    x, bias = cell.dense(8, 128, requires_grad=True), cell.dense(256, requires_grad=True)
    cell.assert_matches_dense(forward, x, cell.subclass(256, 128), bias, through=lower, depth=1.5)


def test_autocast_outside(cell: Cell) -> None:
    """Under autocast, F.linear takes an input that an earlier layer left in autocast's dtype."""
    lower = _lower_dtype(cell)
    x, weight = cell.dense(8, 128, dtype=lower), cell.subclass(256, 128)
    with torch.autocast(cell.device, lower):
        output = cell.run(lambda x, w: F.linear(x, w), x, weight)
    cell.assert_agrees(output, "the result", depth=1.5)


def test_no_grad(cell: Cell) -> None:
    """Under no_grad, the result does not require grad."""
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    with torch.no_grad():
        cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)


def test_inference_mode(cell: Cell) -> None:
    """F.linear works under inference mode.

    There, aten.linear and aten.matmul reach __torch_dispatch__ whole. Handle them, or call func.decompose.
    """
    x, weight, bias = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256, std=4)
    with torch.inference_mode():
        cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, bias)


def test_built_in_inference_mode(cell: Cell) -> None:
    """A weight that was built under inference mode computes there, also through its views."""
    with torch.inference_mode():
        x, weight = cell.dense(8, 128), cell.subclass(256, 128)
        cell.assert_matches_dense(lambda x, w: x @ w.t(), x, weight)


@eager_only
@each(OPS)
def test_op_in_inference_mode(cell: Cell, op: Callable[..., Any]) -> None:
    """An ordinary weight can be viewed, cast, cloned and used under inference mode (pytorch/pytorch#162964)."""
    weight = cell.subclass(256, 128)
    with torch.inference_mode():
        cell.assert_matches_dense(op, weight)


@eager_only
@part_of("gradients")
def test_trains_after_inference_mode(cell: Cell) -> None:
    """A weight that was used under inference mode still gives gradients afterwards.

    A tensor that is cached there cannot be saved for backward.
    """
    weight = cell.subclass(256, 128)
    with torch.inference_mode():
        F.linear(cell.dense(8, 128), weight)
    cell.assert_matches_dense(F.linear, cell.dense(8, 128, requires_grad=True), weight)


@eager_only
@part_of("export")
@settings(cannot_join=True)
def test_export(cell: Cell) -> None:
    """An exported module computes the same, before and after its subclasses are unrolled."""
    layer, x = linear_with(cell.subclass(256, 128)), cell.dense(8, 128)
    if cell.is_twin:
        forms: list[torch.nn.Module] = [layer, layer]
    else:
        # A refusal shows as itself here, and in many forms inside export.
        layer(x)
        program = torch.export.export(layer, (torch.zeros_like(x),))
        forms = [program.module(), program.run_decompositions().module()]
    for form in forms:
        cell.assert_agrees(form(x), "the exported module's result")
