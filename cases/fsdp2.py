"""`fully_shard` on two ranks. The dense twin is the same model, unsharded."""

from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.utils._python_dispatch import TorchDispatchMode

from torchconform import Cell, each, part_of, settings
from torchconform.cases._models import TRAINING_DTYPES, LoraLinear, frozen_layer, linear_with, transformer
from torchconform.cases._ranks import checkpoint_errors_unwrapped, shard, whole_values
from torchconform.cases._rounding import assert_rounds_alike, revealing_input, revealing_weight
from torchconform.checks import is_plain, visible_inner_tensors
from torchconform.trial.pinning import allow_pinning

COMPILE_IN_ONE_DTYPE = True
USES = ("fsdp2",)

on_two_ranks = settings(ranks=2, may_break=True, dtypes=TRAINING_DTYPES)

POLICIES = {
    "mixed_precision": lambda: {"mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16)},
    "cpu_offload": lambda: {"offload_policy": CPUOffloadPolicy()},
}
SHARDS = {
    "uneven": (3, 16384),
    "split_group": (192, 256),
    "split_block": (6, 35),
    "empty": (1, 128),
}


def _by_block(cell: Cell, model: nn.Sequential, **options: Any) -> nn.Module:
    for index, block in enumerate(model):
        model[index] = shard(cell, cell.compile(block), **options)
    return shard(cell, model, **options)


def _require_hooks(weight: torch.Tensor) -> None:
    """Without them FSDP treats the weight as dense values, and the subclass has promised nothing about shards."""
    if not is_plain(weight) and not hasattr(weight, "fsdp_pre_all_gather"):
        raise SkipTest("the subject has no fsdp_pre_all_gather")


def _train(cell: Cell, model: Any, features: int = 256, through: torch.dtype | None = None) -> None:
    """Both ranks take the same batch, so their mean gradient is the unsharded model's."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.05)
    for _ in range(3):
        # An input that requires grad makes the first block like the others, so that they share a graph.
        output = model(cell.dense(2, 1, 8, features, requires_grad=True)).float()
        loss = (output - cell.dense(*output.shape)).square().mean()
        loss.backward()
        gradients = torch.cat([whole_values(cell, parameter.grad).flatten() for parameter in trained])
        cell.assert_agrees([output, loss], "the output or the loss", through=through, depth=4)
        cell.assert_agrees(gradients, "the adapters' gradient", through=through, depth=8)
        optimizer.step()
        optimizer.zero_grad()


@on_two_ranks
@settings(essential=True, only_for="weights")
def test_forward(cell: Cell) -> None:
    """A sharded layer computes what it computes whole, each time that it is gathered.

    Without fsdp_pre_all_gather and fsdp_post_all_gather, the gathered weight is a plain tensor.
    """
    weight, x = revealing_weight(cell, 256, 128), revealing_input(cell, 128).repeat(8, 1)
    layer, alone = shard(cell, cell.compile(linear_with(weight))), cell.compile(lambda x, w: F.linear(x, w))
    _serve(cell, layer, 128)
    with torch.no_grad():
        assert_rounds_alike(
            cell, layer(x), lambda: alone(x, weight), x, cell.read(weight), "the sharded layer's output"
        )


@on_two_ranks
@settings(essential=True, only_for="layers")
def test_forward_of_layer(cell: Cell) -> None:
    """A converted layer computes what it computes whole, each time that it is gathered."""
    _serve(cell, shard(cell, cell.compile(frozen_layer(cell))), 128)


@settings(ranks=2, modes=("eager",), dtypes=TRAINING_DTYPES)
@each(SHARDS)
def test_forward_of_shard(cell: Cell, shape: tuple[int, int]) -> None:
    """A sharded layer computes what it computes whole, wherever the cut falls."""
    _serve(cell, shard(cell, frozen_layer(cell, *shape, std=1, bias=False)), shape[1])


@settings(ranks=2, modes=("eager",), dtypes=("float32",))
@each(POLICIES)
def test_forward_under(cell: Cell, policy: Callable[[], dict[str, Any]]) -> None:
    """A sharded layer computes what it computes whole, with mixed precision or offloading too."""
    allow_pinning()
    _serve(cell, shard(cell, frozen_layer(cell, std=1, bias=False), **policy()), 128, through=torch.bfloat16)


def _serve(cell: Cell, layer: Any, features: int, through: torch.dtype | None = None) -> None:
    with torch.no_grad():
        for _ in range(2):
            cell.assert_agrees(layer(cell.dense(64, features)).to(cell.dtype), "the output", through=through, depth=2)
            if not cell.is_twin:
                layer.reshard()


@on_two_ranks
@settings(essential=True)
@part_of("gradients")
def test_per_block(cell: Cell) -> None:
    """With each block compiled and sharded, training matches the unsharded model.

    FSDP needs chunk, new_zeros, narrow, copy_, view and as_strided, and the two all-gather hooks.
    """
    _train(cell, _by_block(cell, transformer(cell)))


@on_two_ranks
@part_of("gradients")
def test_whole_model(cell: Cell) -> None:
    """With the sharded model compiled as a whole, training matches the unsharded model."""
    model = transformer(cell)
    for block in model:
        shard(cell, block)
    _train(cell, cell.compile(shard(cell, model)))


@on_two_ranks
@part_of("gradients")
def test_each_linear(cell: Cell) -> None:
    """With each linear sharded inside a compiled block, only FSDP's own hooks break the graph (pytorch/ao#544)."""
    model = transformer(cell)
    for layer in [module for module in model.modules() if isinstance(module, LoraLinear)]:
        shard(cell, layer)
    _train(cell, _by_block(cell, model))


@on_two_ranks
@part_of("gradients")
def test_activation_checkpointing(cell: Cell) -> None:
    """With activation checkpointing, training matches the unsharded model."""
    _train(cell, _by_block(cell, nn.Sequential(*map(checkpoint_wrapper, transformer(cell)))))


@settings(ranks=2, may_break=True, dtypes=("float32",))
@part_of("gradients")
def test_mixed_precision(cell: Cell) -> None:
    """With bfloat16 as the parameters' dtype for computing, training matches the unsharded model.

    fsdp_post_all_gather must give the gathered weight the param_dtype that it is passed.
    """
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    _train(cell, _by_block(cell, transformer(cell), mp_policy=policy), through=torch.bfloat16)


@on_two_ranks
@part_of("gradients")
def test_cpu_offload(cell: Cell) -> None:
    """With the shards in pinned host memory, training matches the unsharded model."""
    allow_pinning()
    _train(cell, _by_block(cell, transformer(cell), offload_policy=CPUOffloadPolicy()))


@on_two_ranks
@part_of("gradients")
def test_no_reshard(cell: Cell) -> None:
    """With reshard_after_forward off, training matches the unsharded model. The other cases have it on."""
    _train(cell, _by_block(cell, transformer(cell), reshard_after_forward=False))


@on_two_ranks
@part_of("gradients")
def test_uneven(cell: Cell) -> None:
    """With a row more on one rank than on the other, training matches the unsharded model.

    Both ranks must send buffers of the same size, so pad the shorter one.
    """
    _train(cell, _by_block(cell, transformer(cell, hidden=257)))


@on_two_ranks
@each(SHARDS)
@part_of("gradients")
def test_shard(cell: Cell, shape: tuple[int, int]) -> None:
    """Sharding changes no value, wherever the cut falls.

    A shard must keep its source's codes and scales, and its place within a block and a group.
    """
    _train(cell, _by_block(cell, nn.Sequential(LoraLinear(cell, *shape))), features=shape[1])


@settings(ranks=2, modes=("eager",), dtypes=TRAINING_DTYPES)
@settings(harm="cost")
def test_share(cell: Cell) -> None:
    """Each rank holds about half of the stored bytes, and sends no more than that.

    A shard that is a view keeps the whole weight alive. Send packed inner tensors from fsdp_pre_all_gather.
    """
    _check_share(cell)


@settings(ranks=2, modes=("eager",), dtypes=TRAINING_DTYPES)
@each(POLICIES)
@settings(harm="cost")
def test_share_under(cell: Cell, policy: Callable[[], dict[str, Any]]) -> None:
    """With mixed precision or offloading too, each rank holds and sends about half of the stored bytes.

    Keep the shard packed when it is cast, moved or pinned.
    """
    allow_pinning()
    _check_share(cell, **policy())


def _check_share(cell: Cell, **options: Any) -> None:
    layer = nn.Module()
    layer.weight = nn.Parameter(cell.subclass(1024, 256), requires_grad=False)
    _require_hooks(layer.weight)
    stored = _bytes(layer.weight)
    if cell.is_twin:
        return
    held = _bytes(shard(cell, layer, **options).weight.to_local())
    assert held <= 0.6 * stored, f"this rank holds {held:,} of the weight's {stored:,} bytes"
    with _Collectives() as watched:
        layer.unshard()  # type: ignore[operator]
    assert watched.sent, "no all-gather was seen"
    assert watched.sent <= 0.6 * stored, f"this rank sends {watched.sent:,} of the weight's {stored:,} bytes"


class _Collectives(TorchDispatchMode):
    sent = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and "gather" in func.name():
            self.sent += args[1].nbytes
        return func(*args, **(kwargs or {}))


def _bytes(tensor: torch.Tensor) -> int:
    return sum(inner.untyped_storage().nbytes() for inner in visible_inner_tensors(tensor).values())


@on_two_ranks
@part_of("gradients", "checkpoint")
def test_checkpoint(cell: Cell) -> None:
    """A distributed checkpoint that two ranks saved loads on one, with the same values.

    Loading narrows the whole weight to each saved shard, and copies into that.
    """
    _train(cell, cell.compile(_saved_and_loaded(cell)))


@settings(ranks=2, modes=("eager",), dtypes=TRAINING_DTYPES)
@part_of("checkpoint")
def test_checkpoint_for_serving(cell: Cell) -> None:
    """A distributed checkpoint that two ranks saved loads on one, and computes the same without gradients."""
    with torch.no_grad():
        cell.assert_agrees(_saved_and_loaded(cell)(cell.dense(8, 256)), "the output", depth=2)


def _saved_and_loaded(cell: Cell) -> LoraLinear:
    folder = cell.folder / "checkpoint"
    _require_hooks(cell.subclass(512, 256))
    saved, loaded = shard(cell, LoraLinear(cell, 512, 256)), LoraLinear(cell, 512, 256)
    with checkpoint_errors_unwrapped():
        dcp.save(saved.state_dict(), checkpoint_id=folder)
        dcp.load(loaded.state_dict(), checkpoint_id=folder, no_dist=True)
    torch.distributed.barrier()
    cell.assert_agrees(loaded.base.weight, "the loaded weight", exact=True)
    return loaded


@on_two_ranks
@part_of("gradients", "checkpoint")
def test_full_state_dict(cell: Cell) -> None:
    """A whole state dict loads into a sharded model, with the same values."""
    _require_hooks(cell.subclass(512, 256))
    source = LoraLinear(cell, 512, 256)
    layer = shard(cell, LoraLinear(cell, 512, 256))
    set_model_state_dict(layer, source.state_dict(), options=StateDictOptions(full_state_dict=True))
    layer.forward = cell.compile(layer.forward)
    _train(cell, layer)
