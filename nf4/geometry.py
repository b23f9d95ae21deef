"""How a tensor's sizes and strides map onto its packed storage."""

import torch
from torch import Tensor

from torchconform.nf4.storage import Piece
from torchconform.nf4.tensor import NF4Tensor


def stand_in(tensor: NF4Tensor) -> Tensor:
    """A plain meta tensor of the same geometry, on which PyTorch works out layouts and checks arguments."""
    storage = tensor.codes.new_empty(tensor.packed.length, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one shape, and keep their values in the same places."""
    return a.shape == b.shape and all(
        size == 1 or left == right for size, left, right in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def as_piece(tensor: NF4Tensor) -> Piece | None:
    """The run of storage that `tensor` covers, unless it has gaps or repeats."""
    if not (tensor.is_contiguous() or same_order(tensor, torch.empty_like(stand_in(tensor)))):
        return None
    return tensor.piece


def dense(tensor: NF4Tensor) -> Tensor:
    return tensor.packed.read(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)
