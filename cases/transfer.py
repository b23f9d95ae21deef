"""Moving a weight's memory: on another stream, without waiting, and to another process."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any
from unittest import SkipTest

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchconform import Cell, each, eager_only, settings
from torchconform.checks import assert_same_type, visible_inner_tensors

USES = ("offload",)

# Each moves `weight` to the device of `away`.
MOVES = {
    "to": lambda weight, away, **options: weight.to(away.device, **options),
    "copy": lambda weight, away, **options: away.copy_(weight, **options),
}


class InnerCalls(TorchDispatchMode):
    """Notes what a subclass does with its inner tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.recorded: set[int] = set()
        self.transfers: list[bool] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, aten = kwargs or {}, torch.ops.aten
        # A subclass may try an op on fake tensors first, to learn the shape of its result.
        if FakeTensor in types:
            return None if func is aten.record_stream.default else func(*args, **kwargs)
        if types:
            return NotImplemented
        if func is aten.record_stream.default:
            self.recorded.add(args[0].untyped_storage().data_ptr())
            if args[0].is_cpu:
                return None  # The CPU has no kernel for it.
        elif func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.transfers.append(kwargs.get("non_blocking", False))
        elif func is aten.copy_.default and args[0].device != args[1].device:
            self.transfers.append(any(args[2:]) or kwargs.get("non_blocking", False))
        return func(*args, **kwargs)


@eager_only
def test_record_stream(cell: Cell) -> None:
    """record_stream reaches every inner tensor, or its memory is reused while another stream still reads it."""
    weight = cell.subclass(256, 128)
    with InnerCalls() as calls:
        weight.record_stream(torch.Stream(cell.device))
    inner = visible_inner_tensors(weight).items()
    left = [name for name, tensor in inner if tensor.untyped_storage().data_ptr() not in calls.recorded]
    assert not left, f"record_stream does not reach these inner tensors: {', '.join(left)}"


@eager_only
@settings(harm="cost")
@each(MOVES)
def test_non_blocking(cell: Cell, move: Callable[..., Any]) -> None:
    """With non_blocking=True, no inner tensor waits for its transfer.

    Pass non_blocking on. Otherwise prefetching a layer stalls the one that is running.
    """
    assert all(_transfers(cell, move, non_blocking=True)), "an inner transfer waits, in spite of non_blocking=True"


@eager_only
@settings(harm="values")
@each(MOVES)
def test_blocking(cell: Cell, move: Callable[..., Any]) -> None:
    """Without non_blocking, a transfer ends by waiting, or the host could read values that have not arrived."""
    assert not _transfers(cell, move)[-1], "the last inner transfer does not wait"


def _transfers(cell: Cell, move: Callable[..., Any], **options: bool) -> list[bool]:
    """For each inner tensor that goes to the other device, whether it does so without waiting."""
    weight = cell.subclass(256, 128)
    away = cell.subclass(256, 128).to("meta" if weight.is_cpu else "cpu")
    with InnerCalls() as calls:
        move(weight, away, **options)
    if not calls.transfers:
        raise SkipTest("no inner tensor was seen to go to the other device")
    return calls.transfers


@eager_only
def test_share_memory(cell: Cell) -> None:
    """share_memory_ moves every inner tensor to shared memory, and keeps the values.

    The inherited method works on the wrapper's own storage, which has no memory, and crashes. Override it.
    """
    weight = cell.subclass(256, 128).cpu()
    weight.share_memory_()
    left = [name for name, inner in visible_inner_tensors(weight).items() if inner.numel() and not inner.is_shared()]
    assert not left, f"these inner tensors are not in shared memory: {', '.join(left)}"
    cell.assert_agrees(weight, "the shared weight", exact=True)


@settings(modes=("eager",), ranks=2)
def test_to_another_process(cell: Cell) -> None:
    """A weight that goes through a multiprocessing queue arrives as the subclass, with its values."""
    # Memory is handed over as file descriptors, and only between processes that have the same key.
    multiprocessing.current_process().authkey = b"torchconform"
    weights, messages = [cell.subclass(256, 128).cpu() for _ in range(2)], [b"", b""]
    dist.all_gather_object(messages, bytes(ForkingPickler.dumps(weights[dist.get_rank()])))
    received = ForkingPickler.loads(messages[1 - dist.get_rank()])
    dist.barrier()
    assert_same_type(received, weights[0], "the weight that arrived")
    cell.assert_agrees(received, "the weight that arrived", exact=True)
