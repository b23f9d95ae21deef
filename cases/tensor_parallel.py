"""The subclass as the local tensor of a DTensor. The dense twin is the same layer, unsharded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchconform import Cell, each, part_of, settings
from torchconform.cases._models import TRAINING_DTYPES, linear_with
from torchconform.cases._ranks import mesh, shard, whole_values
from torchconform.cases._rounding import assert_rounds_alike, revealing_input, revealing_weight
from torchconform.checks import assert_same_type

COMPILE_IN_ONE_DTYPE = True
USES = ("tensor_parallel",)

# Both take and give whole plain tensors. ColwiseParallel cuts the weight's dimension 0, and RowwiseParallel 1.
STYLES = {
    "columns": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rows": lambda: RowwiseParallel(input_layouts=Replicate()),
}


def _parallel(cell: Cell, style: Callable[[], Any], over: Any = None, source_rank: int | None = None) -> Any:
    """With no `source_rank`, each rank cuts its part out of its own copy."""
    weight = revealing_weight(cell, 256, 256)
    layer = linear_with(weight)
    if not cell.is_twin:
        parallelize_module(layer, over or mesh(cell.device), style(), src_data_rank=source_rank).requires_grad_(False)
        assert_same_type(layer.weight.to_local(), weight, "this rank's part of the weight")  # type: ignore[attr-defined]
    cell.assert_agrees(whole_values(cell, layer.weight), "the weight, put together from its parts", exact=True)
    return layer


def _output(cell: Cell, layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    # The product waits for the collective.
    return cell.run(layer, x) * 1


@settings(ranks=2, dtypes=TRAINING_DTYPES, essential=True)
@each(STYLES)
def test_forward(cell: Cell, style: Callable[[], Any]) -> None:
    """Inside a DTensor the weight stays the subclass, and computes as it does outside (pytorch/torchtitan#2562).

    DTensor never calls its local tensor's __torch_function__: only aten.t and aten.mm arrive. It cuts the weight with
    chunk and contiguous.
    """
    layer = _parallel(cell, style)
    cell.assert_agrees(_output(cell, layer, cell.dense(8, 256)), "the output", depth=2)
    x, values = revealing_input(cell, 256), whole_values(cell, layer.weight)
    if not cell.is_twin:
        outside = functools.partial(_by_hand, cell, x, layer.weight.to_local())
        assert_rounds_alike(cell, _output(cell, layer, x), outside, x, values, "the output inside a DTensor")


def _by_hand(cell: Cell, x: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """What the ranks compute from their parts of the weight, without a DTensor."""
    by_rows = local.shape[1] < x.shape[1]
    x = x.chunk(2, dim=1)[dist.get_rank()].contiguous() if by_rows else x
    part = cell.read(cell.run(lambda x, w: F.linear(x, w), x, local))
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(2)], part)
    return parts[0] + parts[1] if by_rows else torch.cat(parts, dim=1)


@settings(ranks=2, dtypes=TRAINING_DTYPES, essential=True)
@part_of("gradients")
@each(STYLES)
def test_backward(cell: Cell, style: Callable[[], Any]) -> None:
    """The gradient passes through a weight that is inside a DTensor."""
    layer, x = _parallel(cell, style), cell.dense(8, 256, requires_grad=True)
    (_output(cell, layer, x) * cell.dense(8, 256)).sum().backward()
    cell.assert_agrees(None if x.grad is None else x.grad * 1, "the gradient", depth=2)


@settings(ranks=2, dtypes=TRAINING_DTYPES, modes=("eager",))
@each(STYLES)
def test_scattered(cell: Cell, style: Callable[[], Any]) -> None:
    """parallelize_module can hand out the first rank's weight, as it does by default.

    It scatters the parts into empty_like. The schema of c10d.scatter_ does not say that it writes.
    """
    layer = _parallel(cell, style, source_rank=0)
    cell.assert_agrees(_output(cell, layer, cell.dense(8, 256)), "the output", depth=2)


@settings(ranks=4, dtypes=TRAINING_DTYPES, may_break=True)
@part_of("fsdp2")
@each(STYLES)
def test_with_fsdp2(cell: Cell, style: Callable[[], Any]) -> None:
    """A weight that is split for tensor parallelism, and sharded again by FSDP2, computes what it does whole."""
    grid = mesh(cell.device, (2, 2), ("data", "tensor"))
    layer = shard(cell, _parallel(cell, style, over=grid["tensor"]), mesh=grid["data"])
    with torch.no_grad():
        cell.assert_agrees(_output(cell, layer, cell.dense(8, 256)), "the output", depth=2)
