"""Putting a weight together from shards, for FSDP2's all-gather and for distributed checkpoints.

A shard keeps the codes and scales of its source, and its place within block and group. Where a cut goes
through a group, both sides hold that group's scales. Joining the shards is then a copy of bytes.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchconform.nf4.storage import Packed, Piece


def outgoing(shard: Piece) -> tuple[Tensor, ...]:
    """What a rank sends: its storage, which is padded to the same size on all ranks, and a header."""
    packed = shard.packed
    header = torch.tensor([packed.grid.phase, shard.start, shard.length], device=packed.codes.device)
    return tuple(tensor[None] for tensor in (*packed.tensors, header))


def incoming(received: Sequence[Tensor], like: Packed) -> list[Piece]:
    """Undo `outgoing`, for each row of what was received."""
    *inner, headers = received
    pieces = []
    for codes, scale_codes, group_scales, (phase, start, length) in zip(*inner, headers.tolist(), strict=True):
        grid = dataclasses.replace(like.grid, phase=phase)
        pieces.append(Piece(Packed(codes, scale_codes, group_scales, grid, like.odd), start, length))
    return pieces


def assemble(gathered: Sequence[Tensor], shard: Packed, into: Packed | None = None) -> Packed:
    """The whole weight, from what all ranks sent."""
    pieces = incoming(gathered, shard)
    if into is None:
        into = Packed.zeros(sum(piece.length for piece in pieces), pieces[0].grid, gathered[0].device)
    # A compiled forward saved these tensors, and refilling them is no change that autograd should see.
    join(into.map(lambda tensor: tensor.data), 0, pieces)
    return into


def join(target: Packed, start: int, pieces: Iterable[Piece]) -> None:
    """Write `pieces` one after the other. Exact if they were cut from one weight.

    Shards that were quantized separately disagree on the scales of a group that they share. Such a group
    is quantized again, as a whole.
    """
    at = start
    for piece in pieces:
        if piece.length == 0:
            continue
        grid = target.grid.at(at)
        shared = min(grid.phase, at - start)
        if piece.grid != grid:
            redone = piece.length
        elif shared and not _same_scales(target, at, piece):
            redone = min(piece.length, grid.group_size - grid.phase)
        else:
            redone = 0
        if redone:
            before = target.read(at - shared, (shared,), (1,), torch.float32)
            after = piece.packed.read(piece.start, (redone,), (1,), torch.float32)
            values = torch.cat([before, after.to(before.device)])
            target.splice(at - shared, Piece.quantize(values, target.grid.at(at - shared)))
        if redone < piece.length:
            target.splice(at + redone, piece.after(redone))
        at += piece.length


def _same_scales(target: Packed, at: int, piece: Piece) -> bool:
    """Whether the values before `at` would keep their scales if `piece` were spliced in there."""

    def scales(packed: Packed, index: int) -> tuple[float, float | None]:
        group = packed.group_scales[packed.grid.groups(index, index).start].item()
        splits_block = piece.grid.phase % piece.grid.block_size
        return group, packed.scale_codes[packed.grid.blocks(index, index).start].item() if splits_block else None

    return scales(target, at) == scales(piece.packed, piece.start)


class LoadTarget(Packed):
    """The storage of a tensor that a distributed checkpoint is about to overwrite, a saved shard at a time.

    Writing one shard would disturb the old values that share its last group, so the shards are held
    back until they cover the tensor.
    """

    def __init__(self, whole: Piece) -> None:
        super().__init__(*whole.packed.tensors, whole.packed.grid, whole.packed.odd)
        self.whole = whole

    def receive(self, at: int, piece: Piece) -> None:
        packed = self.whole.packed
        arrived, packed.blank = packed.arrived, False
        if any(at < start + other.length and start < at + piece.length for start, other in arrived.items()):
            arrived.clear()  # Left by a load that failed.
        arrived[at] = piece
        if sum(other.length for other in arrived.values()) == self.whole.length:
            join(packed, self.whole.start, [arrived.pop(start) for start in sorted(arrived)])
