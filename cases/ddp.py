"""`DistributedDataParallel` on two ranks, and the collectives that it and its users call."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchconform import Cell, each, part_of, settings
from torchconform.cases._models import TRAINING_DTYPES, LoraLinear, assert_keeps_types, frozen_layer, tensor_types
from torchconform.checks import (
    assert_close,
    assert_equal,
    assert_is_linear,
    assert_resembles,
    rounding,
)

COMPILE_IN_ONE_DTYPE = True
USES = ("ddp",)
on_two_ranks = settings(ranks=2, dtypes=TRAINING_DTYPES)

# Each call, and what its tensor holds afterwards, given what each rank had.
WRITING = {
    "all_reduce": (lambda w: dist.all_reduce(w), lambda first, second: first + second),
    "without_waiting": (lambda w: dist.all_reduce(w, async_op=True).wait(), lambda first, second: first + second),
    "broadcast": (lambda w: dist.broadcast(w, src=1), lambda first, second: second),
}
RETURNING = {
    "all_reduce": lambda w: functional.all_reduce(w, "sum", dist.group.WORLD),  # type: ignore[arg-type]
    "all_gather": lambda w: functional.all_gather_tensor(w, 0, dist.group.WORLD),  # type: ignore[arg-type]
}


def _of_each_rank(cell: Cell) -> list[torch.Tensor]:
    """Both ranks build both weights, so that each knows what the other has."""
    return [cell.subclass(256, 128, std=std) for std in (0.1, 0.2)]


@on_two_ranks
@settings(essential=True)
def test_construction(cell: Cell) -> None:
    """Wrapping a model gives every rank the first rank's weight, still as the subclass (pytorch/ao#1665).

    DDP joins all parameters with view and cat, broadcasts that, and copies the parts back with copy_.
    """
    layers = [frozen_layer(cell, std=std, bias=False) for std in (0.1, 0.2)]
    layer, x = layers[dist.get_rank()], cell.dense(8, 128)
    expected, before = cell.read_layer(layers[0], 128), tensor_types(layer)
    # DDP takes no model that is frozen whole.
    layer.spare = nn.Parameter(cell.dense(1).clone())
    model = DistributedDataParallel(cell.compile(layer))
    assert_keeps_types(layer, before, "the wrapped layer")
    assert_resembles(cell, values := cell.read_layer(layer, 128), expected, "the weight, after DDP has broadcast it")
    dist.broadcast(first := values.clone(), src=0)
    assert_equal(values, first, "this rank's weight, beside the first rank's")
    with torch.no_grad():
        assert_is_linear(cell, model(x), x, values, "the output")


@on_two_ranks
@settings(essential=True)
@part_of("gradients")
def test_adapters(cell: Cell) -> None:
    """Adapters round a frozen weight get the mean of both ranks' gradients."""
    model = LoraLinear(cell, 128, 128)
    _check_gradients(cell, model, DistributedDataParallel(cell.compile(model)))


@on_two_ranks
@settings(may_break=True)
@part_of("gradients")
def test_split_graph(cell: Cell) -> None:
    """Gradients are right when Dynamo splits the graph at DDP's buckets, and runs the parts on fake tensors."""
    model = nn.Sequential(LoraLinear(cell, 128, 128), LoraLinear(cell, 128, 128))
    # A bucket of 2 KiB is full after one layer's adapters, where the usual ones need megabytes.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 2**11):
        _check_gradients(cell, model, cell.compile(DistributedDataParallel(model, bucket_cap_mb=2**-9)))


def _check_gradients(cell: Cell, model: nn.Module, forward: Callable[..., Any]) -> None:
    """Against the model with dense weights, which are read only now, since broadcasting may have rounded them."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    dense = {name: cell.read(parameter).requires_grad_() for name, parameter in trained.items()}
    lora_layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}
    weights = {name: cell.read_layer(layer.base, 128) for name, layer in lora_layers.items()}
    tolerance, rank = 4 * (rounding(cell.dtype) + cell.subject.tolerance), dist.get_rank()
    for _ in range(2):
        x, gradient = cell.dense(2, 8, 128, requires_grad=True), cell.dense(2, 8, 128)
        expected = x
        for name, weight in weights.items():
            down, up = (dense[f"{name}.{part}".lstrip(".")] for part in ("down", "up"))
            expected = F.linear(expected, weight) + F.linear(F.linear(expected, down), up)
        of_x, *mean = torch.autograd.grad(expected, [x, *(dense[name] for name in trained)], gradient / 2)
        output = forward(batch := x[rank].detach().requires_grad_())
        (output * gradient[rank]).sum().backward()
        assert batch.grad is not None, "the input got no gradient"
        assert_close(cell.read(batch.grad), 2 * of_x[rank], tolerance, "the input's gradient", depth=4)
        assert_close(cell.read(output), expected[rank].detach(), tolerance, "the output", depth=4)
        for (name, parameter), right in zip(trained.items(), mean, strict=True):
            assert parameter.grad is not None, f"{name} got no gradient"
            assert_close(cell.read(parameter.grad), right, 2 * tolerance, "an adapter's gradient", depth=8)
        model.zero_grad()


@settings(ranks=2, dtypes=TRAINING_DTYPES, modes=("eager",))
@each(WRITING)
def test_collective(cell: Cell, collective: tuple[Callable[..., Any], Callable[..., Any]]) -> None:
    """A collective that writes to the weight changes it, or is refused.

    The schemas of the c10d ops do not say that they write, so a fallback lets them write to a temporary.
    """
    (call, result), weights = collective, _of_each_rank(cell)
    expected, own = result(*map(cell.read, weights)), weights[dist.get_rank()]
    call(own)
    assert_resembles(cell, cell.read(own), expected, "the weight, after the collective")


@settings(ranks=2, dtypes=TRAINING_DTYPES, modes=("eager",))
def test_all_gather(cell: Cell) -> None:
    """all_gather fills a list of instances with each rank's weight, or is refused."""
    weights, gathered = _of_each_rank(cell), [cell.subclass(256, 128) for _ in range(2)]
    dist.all_gather(gathered, weights[dist.get_rank()])
    for result, weight in zip(gathered, weights, strict=True):
        assert_resembles(cell, cell.read(result), cell.read(weight), "a weight, after the collective")


@on_two_ranks
@each(RETURNING)
def test_functional(cell: Cell, collective: Callable[..., Any]) -> None:
    """A functional collective gives what it gives for dense weights, or is refused.

    Adding codes does not add values, and each rank's codes need that rank's scales.
    """
    weight = _of_each_rank(cell)[dist.get_rank()]
    # A later op waits for the result.
    result, expected = cell.run(lambda w: collective(w).clone(), weight), collective(cell.read(weight)).clone()
    assert_resembles(cell, cell.read(result), expected, "the result of the collective")
