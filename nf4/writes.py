"""Writes. The values of a group share a scale, so a write must replace whole groups, or be refused."""

from typing import Any

import torch
from torch import Tensor

from torchconform.nf4 import codec
from torchconform.nf4.distributed.fsdp import LoadTarget
from torchconform.nf4.geometry import as_piece, dense, same_order
from torchconform.nf4.internals import Op, is_graph_epilogue, is_traced
from torchconform.nf4.storage import Piece
from torchconform.nf4.tensor import NF4Tensor, implements

aten = torch.ops.aten


@implements(aten.copy_.default)
def copy_(op: Op, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy codes and scales where both sides have the same grid. Anything else is quantized."""
    if not isinstance(target, NF4Tensor):
        assert isinstance(source, NF4Tensor)
        return op(target, dense(source), non_blocking)
    if isinstance(source, NF4Tensor) and is_graph_epilogue(target.codes):
        # `source` is the new value of a graph's input. Only a copy_ of whole inner tensors is allowed here.
        target.packed.overwrite(source.packed)
        return target
    torch.empty(source.shape, device="meta").expand(target.shape)  # Raises unless the shapes broadcast.
    if target.numel() == 0 or target is source:
        return target

    place = _place(target)
    piece = as_piece(source) if isinstance(source, NF4Tensor) else None
    if piece and piece.packed is place.packed and abs(piece.start - place.start) < max(piece.length, place.length):
        _reject_overlap(target, source, place, piece)
    if not same_order(target, source):
        piece = None
    if piece and place.packed.blank and place.start == 0:
        _adopt_grid(place, piece)
    _require_whole_groups(place.packed.whole if isinstance(place.packed, LoadTarget) else place)

    if not piece or piece.grid != place.grid:
        piece = Piece.quantize(_in_storage_order(source, target), place.grid)
    if isinstance(place.packed, LoadTarget):
        place.packed.receive(place.start, piece)
    else:
        place.packed.splice(place.start, piece, non_blocking)
    place.packed.blank = False
    return target


@implements(aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def fill_(op: Op, target: Tensor, value: Any = 0) -> Tensor:
    if isinstance(value, NF4Tensor):
        return op(target, dense(value))
    for dim, step in enumerate(target.stride()):  # Unlike copy_, these accept an expanded tensor.
        if step == 0 and target.shape[dim] > 1:
            fill_(op, target.narrow(dim, 0, 1), value)
            return target
    constant = torch.empty((), dtype=target.dtype, device=target.device).fill_(value)
    return copy_(aten.copy_.default, target, constant)


def _place(target: NF4Tensor) -> Piece:
    if any(step == 0 and size > 1 for size, step in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError("More than one element of the written-to tensor refers to a single memory location.")
    place = as_piece(target)
    if place is None:
        raise NotImplementedError("An NF4Tensor cannot be written through a view with gaps.")
    return place


def _reject_overlap(target: Tensor, source: Tensor, place: Piece, piece: Piece) -> None:
    overlaps = piece.start < place.start + place.length and place.start < piece.start + piece.length
    if overlaps and not (piece == place and same_order(target, source)):
        raise RuntimeError("The source and the written-to tensor overlap in memory: clone() the source first.")


def _adopt_grid(place: Piece, piece: Piece) -> None:
    """Let storage fresh from `new_zeros` take on the grid of the first piece copied to its start.

    That is how FSDP2 makes a shard, and zeros are the same on any grid.
    """
    packed = place.packed
    if piece.grid == packed.grid.at(piece.grid.phase - packed.grid.phase):
        packed.grid, packed.padding_from = piece.grid, place.length


def _require_whole_groups(place: Piece) -> None:
    packed, stop = place.packed, place.start + place.length
    starts_well = place.start == 0 or place.grid.phase == 0
    ends_well = stop == packed.length or packed.grid.at(stop).phase == 0 or _only_padding_follows(place)
    if not (starts_well and ends_well):
        raise NotImplementedError(
            f"Writing values {place.start} to {stop} of an NF4Tensor would change their neighbours, which "
            f"share a scale in groups of {packed.grid.group_size}. Write whole groups, or the whole tensor."
        )


def _only_padding_follows(place: Piece) -> bool:
    """Whether this is a short shard. Its padding is zero under any scale, unless someone has used it."""
    packed, stop = place.packed, place.start + place.length
    if stop != packed.padding_from:
        return False
    if is_traced(packed.codes):
        return packed.blank or packed.codes.is_meta
    padding = packed.grid.halves(stop, packed.length)
    return bool((codec.split_codes(packed.codes[:, None]).flatten()[padding] == codec.ZERO).all())


def _in_storage_order(source: Tensor, target: NF4Tensor) -> Tensor:
    values = dense(source) if isinstance(source, NF4Tensor) else source
    ordered = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device=target.device)
    return ordered.copy_(values).as_strided((target.numel(),), (1,))
