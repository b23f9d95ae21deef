"""How a tensor's sizes and strides map onto its packed storage."""

import math

import torch
from torch import Tensor

from torchconform.nf4.storage import Grid, Packed, Piece
from torchconform.nf4.tensor import NF4Tensor

# With a scale for every 16 values, a weight takes 6.5 bits a value. Smaller blocks would save too little.
SMALLEST_BLOCK = 16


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


def as_columns(tensor: NF4Tensor) -> Packed | None:
    """An exact copy of some columns of a matrix, as tensor parallelism cuts them, if they can stay packed.

    Its groups and blocks are made small enough that each lies within one of the old ones, and so has one scale.
    """
    if tensor.dim() != 2 or not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride())):
        return None
    (rows, width), (step, inner_step), packed = tensor.shape, tensor.stride(), tensor.packed
    if inner_step != 1 or rows < 2 or not 0 < width < step:
        return None
    old, first = packed.grid, int(tensor.storage_offset())
    group = math.gcd(width, step, old.phase + first, old.group_size)
    block = math.gcd(group, old.block_size)
    if block < SMALLEST_BLOCK or block % 2:
        return None

    def take(inner: Tensor, lead: int, old_unit: int, new_unit: int) -> Tensor:
        """The entry of `inner` that serves each run of `new_unit` values."""
        row_starts = torch.arange(rows, device=inner.device)[:, None] * step + (lead + first)
        places = row_starts + torch.arange(0, width, new_unit, device=inner.device)
        return inner[places.div(old_unit, rounding_mode="trunc").flatten()]

    lead = old.phase % old.block_size
    start = (lead + first) // 2
    codes = packed.codes[start:].as_strided((rows, width // 2), (step // 2, 1)).flatten()
    parts = (
        codes,
        take(packed.scale_codes, lead, old.block_size, block),
        take(packed.group_scales, old.phase, old.group_size, group),
    )
    copy = Packed.zeros(rows * width, Grid(block, group // block), tensor.device)
    for inner, part in zip(copy.tensors, parts, strict=True):
        inner[: len(part)] = part
    return copy


def dense(tensor: NF4Tensor) -> Tensor:
    return tensor.packed.read(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.dtype)
