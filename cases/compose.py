"""The subclass beside, inside and under PyTorch's other extension points (pytorch/pytorch#114398)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from torchconform import Cell, each, eager_only, part_of, settings
from torchconform.cases._models import frozen_layer, weight_layer

COMPILE_IN_ONE_DTYPE = True

DERIVATIVES = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "per_sample": lambda f, x: torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum()))(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),)),
}


def test_beside_another(cell: Cell) -> None:
    """The weight shares a graph with another kind of subclass."""
    x, weight, other = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(64, 128)
    ours, theirs = cell.run(lambda x, w, v: (F.linear(x, w), F.linear(x, v)), x, weight, _pair(cell, other, other * 2))
    cell.assert_agrees([ours, *_halves(cell, theirs, 2)], "the result")


@settings(cannot_join=True)
def test_with_another(cell: Cell) -> None:
    """A product of the weight with another kind of subclass is right.

    Return NotImplemented when `types` holds a class that you do not know, so that it gets its turn.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    output = cell.run(lambda x, w: F.linear(x, w), _pair(cell, x, x * 2), weight)
    cell.assert_agrees(_halves(cell, output, 2), "the result")


@settings(cannot_join=True)
def test_inside_another(cell: Cell) -> None:
    """The weight computes as an inner tensor of another subclass.

    The outer one passes on ATen ops, such as t and mm, and never calls the inner one's __torch_function__.
    """
    x, first, second = cell.dense(8, 128), cell.subclass(256, 128), cell.subclass(256, 128, std=3)
    if cell.is_twin:
        halves = [F.linear(x, first), F.linear(x, second)]
    else:
        halves = _halves(cell, cell.run(lambda x, w: F.linear(x, w), x, TwoTensor(first, second)))
    cell.assert_agrees(halves, "the result")


def _pair(cell: Cell, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """PyTorch's own test subclass, which runs each op on both. The twin has the first alone."""
    return first if cell.is_twin else TwoTensor(first, second)


def _halves(cell: Cell, pair: Any, factor: float = 1) -> list[torch.Tensor]:
    return [pair, pair * factor] if cell.is_twin else [pair.a, pair.b]


@eager_only
def test_under_a_dispatch_mode(cell: Cell) -> None:
    """Under a dispatch mode, such as the one that counts FLOPs, a product is right."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    with FlopCounterMode(display=False):
        output = F.linear(x, weight)
    cell.assert_agrees(output, "the result")


@eager_only
def test_under_other_defaults(cell: Cell) -> None:
    """Another default device and dtype change no result.

    Give each new inner tensor and each temporary its device and its dtype.
    """
    x, weight, default = cell.dense(8, 128), cell.subclass(256, 128), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = F.linear(x, weight), weight.clone()
    finally:
        torch.set_default_dtype(default)
    cell.assert_agrees(results, "the result")


@settings(modes=("dynamo", "aot_eager", "inductor"), cannot_join=True)
def test_cond(cell: Cell) -> None:
    """Each branch of torch.cond computes with its own weight."""

    def choose(flag: torch.Tensor, x: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            return F.linear(x, first if flag else second)
        return torch.cond(flag, lambda x: _plain_product(x, first), lambda x: _plain_product(x, second), (x,))

    arguments = cell.dense(8, 128), cell.subclass(256, 128), cell.subclass(256, 128, std=3)
    for flag in (True, False):
        cell.assert_agrees(cell.run(choose, torch.tensor(flag, device=cell.device), *arguments), "the result")


def _plain_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A branch cannot return a subclass."""
    return x.new_empty(len(x), len(weight)).copy_(F.linear(x, weight))


def test_custom_op(cell: Cell) -> None:
    """A custom op that the subclass has never heard of gets its values."""
    _define_custom_op()
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: torch.ops.torchconform_cases.product(x, w), x, weight)


@functools.cache
def _define_custom_op() -> object:
    schema = "(Tensor x, Tensor weight) -> Tensor"
    op = torch.library.custom_op("torchconform_cases::product", lambda x, w: x @ w.t(), mutates_args=(), schema=schema)
    op.register_fake(lambda x, w: x.new_empty(x.shape[0], w.shape[0]))
    return op


@settings(cannot_join=True)
def test_vmap(cell: Cell) -> None:
    """torch.func.vmap works over a layer's input.

    An autograd.Function needs setup_context and a vmap rule for that.
    """
    layer = frozen_layer(cell)
    cell.assert_matches_dense(lambda x: torch.func.vmap(layer)(x), cell.dense(2, 4, 128))


@eager_only
@part_of("gradients")
@each(DERIVATIVES)
@settings(cannot_join=True)
def test_derivative(cell: Cell, transform: Callable[..., Any]) -> None:
    """torch.func differentiates a layer by its input.

    An autograd.Function needs setup_context, a vmap rule and jvp for that.
    """
    cell.assert_matches_dense(transform, frozen_layer(cell), cell.dense(8, 128), depth=3)


def test_functional_call(cell: Cell) -> None:
    """functional_call runs a layer with another weight."""
    layer, other = weight_layer(cell), cell.subclass(256, 128)
    cell.assert_matches_dense(
        lambda x, w: torch.func.functional_call(layer, {"weight": w}, x), cell.dense(8, 128), other
    )
