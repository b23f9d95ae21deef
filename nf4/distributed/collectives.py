"""The collectives with which `set_model_state_dict` hands out a whole state dict. Both are synchronous."""

from typing import Any

import torch
from torch import Tensor

from torchconform.nf4.distributed import fsdp
from torchconform.nf4.internals import Op
from torchconform.nf4.storage import Piece
from torchconform.nf4.tensor import NF4Tensor, implements


def scatter_(op: Op, outputs: list[Tensor], inputs: list[list[Tensor]], *args: Any, **kwargs: Any) -> Any:
    """Packed bytes travel, so every rank must pass NF4Tensors of one format, as `distribute_tensor` does."""
    (output,) = outputs
    received, *sent = (fsdp.outgoing(_compact(tensor)) for tensor in [output, *(inputs[0] if inputs else [])])
    for index, buffer in enumerate(received):
        _, work = op([buffer], [[parts[index] for parts in sent]] if sent else [], *args, **kwargs)
        _wait(work)
    assert isinstance(output, NF4Tensor)
    (piece,) = fsdp.incoming(received, output.packed)
    if output.numel() == output.packed.length:
        output.packed.grid = piece.grid  # It was made like the first shard, whichever one it is to hold.
    output.copy_(NF4Tensor.over(piece.packed, output.dtype, output.shape, output.stride()))
    return outputs, work


def broadcast_(op: Op, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Dense values travel, because the ranks that have no state dict receive into plain tensors."""
    (tensor,) = tensors
    values = tensor.dequantize()
    _, work = op([values], *args, **kwargs)
    _wait(work)
    if not torch.equal(values, tensor):
        tensor.copy_(values)
    return tensors, work


def _compact(tensor: Tensor) -> Piece:
    """A copy in storage of just its size."""
    if not (isinstance(tensor, NF4Tensor) and tensor.is_contiguous()):
        raise NotImplementedError("scatter takes only contiguous NF4Tensors, or only plain tensors.")
    return tensor.piece.copy()


def _wait(work: Any) -> None:
    if work := torch.distributed.Work.unbox(work):
        work.wait()


if torch.distributed.is_available():
    implements(torch.ops.c10d.scatter_.default)(scatter_)
    implements(torch.ops.c10d.broadcast_.default)(broadcast_)
