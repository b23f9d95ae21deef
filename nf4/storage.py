"""A flat run of packed values. It is to an NF4Tensor what a storage is to a plain tensor."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconform.nf4 import codec
from torchconform.nf4.internals import is_traced

INNER_TENSORS = ("codes", "scale_codes", "group_scales")

# Eager code works through this many values at a time, so that its temporaries stay in the CPU's cache.
TILE = 2**18


@dataclass(frozen=True)
class Grid:
    """Where blocks and groups begin. Codes can move between two places whose grids are equal."""

    block_size: int
    blocks_per_group: int
    # The place of the first value in its group. Not 0 in a piece cut from the middle of a weight.
    phase: int = 0

    @property
    def group_size(self) -> int:
        return self.block_size * self.blocks_per_group

    def at(self, index: int) -> Grid:
        """The grid of a piece that starts at `index`."""
        return Grid(self.block_size, self.blocks_per_group, int((self.phase + index) % self.group_size))

    def halves(self, start: int, stop: int) -> slice:
        """Where these values lie in `codes`, in half bytes."""
        lead = self.phase % self.block_size
        return slice(lead + start, lead + stop)

    def blocks(self, start: int, stop: int) -> slice:
        """The entries of `scale_codes` that these values use."""
        return _covering(self.halves(start, stop), self.block_size)

    def groups(self, start: int, stop: int) -> slice:
        """The entries of `group_scales` that these values use."""
        return _covering(slice(self.phase + start, self.phase + stop), self.group_size)

    def per_block(self, group_scales: Tensor, blocks: slice) -> Tensor:
        """The scale of the group that each of these blocks is in."""
        index = torch.arange(blocks.start, blocks.stop, dtype=torch.int32, device=group_scales.device)
        # Not `//`: Inductor splits a CPU loop at such a divisor, and skips what remains after the last multiple.
        group = (index + self.phase // self.block_size).div(self.blocks_per_group, rounding_mode="trunc")
        return group_scales.index_select(0, group)

    def inner_sizes(self, length: int) -> tuple[int, int, int]:
        """Enough for any phase, so that all shards of a weight are of one size.

        No size is ever 0 or 1, either: the compiler would build a separate graph for those.
        """
        return length // 2 + self.block_size, length // self.block_size + 2, length // self.group_size + 2


@dataclass(eq=False)
class Packed:
    """The packed values that a tensor and all its views share."""

    codes: Tensor  # uint8, two values to a byte
    scale_codes: Tensor  # uint8, one to a block
    group_scales: Tensor  # float32, one to a group
    grid: Grid
    odd: bool  # Whether the length is odd: all that the size of `codes` does not tell.

    # What FSDP2 and distributed checkpoints need in eager mode: see writes.py and distributed/fsdp.py.
    blank: bool = False
    padding_from: int | None = None
    arrived: dict[int, Piece] = field(default_factory=dict)

    @staticmethod
    def zeros(length: int, grid: Grid, device: torch.device) -> Packed:
        codes, blocks, groups = grid.inner_sizes(length)
        return Packed(
            torch.full((codes,), codec.TWO_ZEROS, dtype=torch.uint8, device=device),
            torch.zeros(blocks, dtype=torch.uint8, device=device),
            torch.zeros(groups, dtype=torch.float32, device=device),
            grid,
            odd=_is_odd(length),
        )

    @staticmethod
    def quantize(values: Tensor, grid: Grid) -> Packed:
        """Pack a 1-D tensor."""
        length, size = values.numel(), grid.block_size
        code_count, blocks, groups = grid.inner_sizes(length)
        skipped, lead = grid.phase // size, grid.phase % size
        tiles = _tiles(blocks, size, values, at_least=8)  # Its temporaries are several times a tile.

        def rows(tile: slice) -> Tensor:
            """These blocks, one to a row, with zeros where they reach outside `values`."""
            start, stop = tile.start * size - lead, tile.stop * size - lead
            inside, before = values[max(start, 0) : stop], max(-start, 0)
            return F.pad(inside, (before, stop - start - before - inside.numel())).view(-1, size)

        largest = torch.cat([rows(tile).float().abs().amax(dim=1) for tile in tiles])
        finite = largest.nan_to_num(nan=0.0, posinf=0.0)
        finite = F.pad(finite, (skipped, groups * grid.blocks_per_group - skipped - blocks))
        group_scales = finite.view(groups, grid.blocks_per_group).amax(dim=1)

        per_block = grid.per_block(group_scales, slice(0, blocks))
        scale_codes = codec.encode_scales(largest, per_block)
        # Values are rounded against the scale that will be read back, so that its error does not add.
        scales = codec.decode_scales(scale_codes, per_block)
        codes = torch.cat([codec.encode_values(rows(tile), scales[tile]).flatten() for tile in tiles])
        codes = F.pad(codes, (0, code_count - codes.numel()), value=codec.TWO_ZEROS)
        return Packed(codes, scale_codes, group_scales, grid, odd=_is_odd(length))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.codes, self.scale_codes, self.group_scales

    @property
    def length(self) -> int:
        return (self.codes.numel() - self.grid.block_size) * 2 + int(self.odd)

    def map(self, function: Callable[[Tensor], Tensor]) -> Packed:
        """The same layout around `function` of each inner tensor."""
        codes, scale_codes, group_scales = (function(tensor) for tensor in self.tensors)
        return Packed(codes, scale_codes, group_scales, self.grid, self.odd, padding_from=self.padding_from)

    def blocks(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The codes, one block to a row, and the scales of the blocks that these values are in."""
        blocks, width = self.grid.blocks(start, stop), self.grid.block_size // 2
        codes = self.codes[blocks.start * width : blocks.stop * width].view(blocks.stop - blocks.start, width)
        per_block = self.grid.per_block(self.group_scales, blocks)
        return codes, codec.decode_scales(self.scale_codes[blocks], per_block)

    def read(self, offset: int, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A plain tensor with this geometry. Only the blocks that it spans are decoded."""
        if any(count == 0 for count in size):
            return self.codes.new_empty_strided(size, stride, dtype=dtype)
        codes, scales = self.blocks(offset, offset + span(size, stride))
        count, block_size = codes.shape[0], self.grid.block_size
        tiles = _tiles(count, block_size, codes)
        if len(tiles) == 1:
            values = codec.decode_values(codes, scales).to(dtype)
        else:
            values = codes.new_empty((count, 1, block_size), dtype=dtype)
            for tile in tiles:
                values[tile] = codec.decode_values(codes[tile], scales[tile])
        return values.as_strided(size, stride, (self.grid.phase + offset) % block_size)

    def overwrite(self, source: Packed, non_blocking: bool = False) -> None:
        for old, new in zip(self.tensors, source.tensors, strict=True):
            old.copy_(new, non_blocking)

    def splice(self, at: int, piece: Piece, non_blocking: bool = False) -> None:
        """Copy the codes and scales of `piece`, which must have the grid of this place.

        Other values that share a group with the piece keep their codes, but get its scales. Only a copy of
        the whole storage can do without waiting.
        """
        source = piece.packed
        if piece.length == self.length == source.length:
            self.overwrite(source, non_blocking)
            return
        here, there = (at, at + piece.length), (piece.start, piece.start + piece.length)
        self.group_scales[self.grid.groups(*here)] = source.group_scales[source.grid.groups(*there)]
        self.scale_codes[self.grid.blocks(*here)] = source.scale_codes[source.grid.blocks(*there)]

        halves = self.grid.halves(*here)
        old = self.codes[_covering(halves, 2)]
        new = source.codes[_covering(source.grid.halves(*there), 2)].to(old.device, copy=True)
        if halves.start % 2:
            new[0] = (old[0] & 0x0F) | (new[0] & 0xF0)
        if halves.stop % 2:
            new[-1] = (new[-1] & 0x0F) | (old[-1] & 0xF0)
        old.copy_(new)


@dataclass(frozen=True)
class Piece:
    """Consecutive values of a `Packed`."""

    packed: Packed
    start: int
    length: int

    @property
    def grid(self) -> Grid:
        return self.packed.grid.at(self.start)

    @staticmethod
    def quantize(values: Tensor, grid: Grid) -> Piece:
        return Piece(Packed.quantize(values, grid), 0, values.numel())

    def copy(self) -> Piece:
        """The same codes and scales, in storage of just their size."""
        packed = Packed.zeros(self.length, self.grid, self.packed.codes.device)
        if self.length:
            packed.splice(0, self)
        return Piece(packed, 0, self.length)

    def after(self, count: int) -> Piece:
        return dataclasses.replace(self, start=self.start + count, length=self.length - count)


def span(size: Sequence[int], stride: Sequence[int]) -> int:
    """How much storage lies between the first and the last value of a tensor, both included."""
    return 1 + sum((count - 1) * step for count, step in zip(size, stride, strict=True))


def _covering(run: slice, unit: int) -> slice:
    return slice(run.start // unit, (run.stop + unit - 1) // unit)


def _is_odd(length: int) -> bool:
    return True if length % 2 else False  # noqa: SIM210  (Dynamo keeps bool() of a symbol symbolic)


def _tiles(blocks: int, block_size: int, like: Tensor, at_least: int = 1) -> list[slice]:
    """Runs of blocks to work on in turn. Traced code takes just one, so its graph never grows."""
    if is_traced(like):
        return [slice(0, blocks)]
    tile = min(tile_size(like), max(blocks * block_size // at_least, TILE // 20))
    step = max(tile // block_size, 1)
    return [slice(first, min(first + step, blocks)) for first in range(0, blocks, step)]


def tile_size(like: Tensor) -> int:
    return TILE if like.is_cpu else 32 * TILE  # On an accelerator the launches cost more than the misses.
