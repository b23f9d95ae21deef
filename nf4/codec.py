"""The arithmetic of NF4: a value is one of 16 levels times the scale of its block.

Decoding only looks up and multiplies in float32, so eager and compiled code give the same bits.
"""

import functools
import itertools

import torch
from torch import Tensor

from torchconform.nf4.internals import is_traced

# Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero (QLoRA, appendix E).
LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
MIDPOINTS = tuple((low + high) / 2 for low, high in itertools.pairwise(LEVELS))
ZERO = LEVELS.index(0.0)
TWO_ZEROS = 0x11 * ZERO

# The scale code of a block that holds a NaN or an infinity. The whole block reads back as NaN.
NOT_FINITE = 255


def encode_values(blocks: Tensor, scales: Tensor) -> Tensor:
    """The nearest level of each value, two to a byte, the first in the low half. One block to a row."""
    unit = blocks.float() / torch.where(scales > 0, scales, torch.inf)[:, None]
    # Count the midpoints below each value. In floats, that is many times faster than torch.bucketize.
    if is_traced(unit):
        # Inductor would generate the code for `unit` again for each step of the loop below.
        codes = (unit > torch.stack(_scalars(MIDPOINTS, unit.device))[:, None, None]).sum(0, dtype=unit.dtype)
    else:
        codes = torch.zeros_like(unit)
        for midpoint in MIDPOINTS:
            codes += unit.clone().gt_(midpoint)
    return torch.add(codes[:, 0::2], codes[:, 1::2], alpha=16).to(torch.uint8)


def decode_values(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 values of `codes`, which has one block to a row, as [blocks, words, values of a word]."""
    levels = _levels_by_bits(codes) if is_traced(codes) else _levels_by_pairs(codes)
    return levels * scales[:, None, None]


def _levels_by_pairs(codes: Tensor) -> Tensor:
    """Fastest in eager mode: one lookup of 64 bits fetches both values of a byte."""
    pairs = _level_pairs(codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(len(codes), 1, -1)


@functools.cache
def _level_pairs(device: torch.device) -> Tensor:
    pairs = [(low, high) for high in LEVELS for low in LEVELS]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def _levels_by_bits(codes: Tensor) -> Tensor:
    """Fastest under Inductor, whose lookups are slow: each bit of a code halves the candidates."""
    code, levels = split_codes(codes), _scalars(LEVELS, codes.device)
    for bit in (1, 2, 4, 8):
        is_set = code & bit != 0
        levels = [torch.where(is_set, high, low) for low, high in zip(levels[::2], levels[1::2], strict=True)]
    return levels[0]


def levels_by_lookup(codes: Tensor) -> Tensor:
    """The only way that is short enough for Inductor to fuse it into a sum."""
    return torch.stack(_scalars(LEVELS, codes.device))[split_codes(codes)]


def _scalars(values: tuple[float, ...], device: torch.device) -> list[Tensor]:
    # Not torch.tensor(values): torch.export loses a constant that is made while it unrolls a subclass.
    return [torch.full((), value, dtype=torch.float32, device=device) for value in values]


def split_codes(codes: Tensor) -> Tensor:
    """One code to an element. The 16 codes of a (little-endian) 64-bit word fill a vector register."""
    words = codes.view(torch.int64) if codes.shape[1] % 8 == 0 else codes
    shifts = torch.arange(0, 8 * words.element_size(), 4, device=codes.device)
    return (words[..., None] >> shifts).int() & 15


def encode_scales(scales: Tensor, group_scales: Tensor) -> Tensor:
    """Each block's scale as a byte, given the largest finite scale of its group.

    The steps follow a fourth power. They are under 2% apart near the largest scale, and yet the blocks
    that share a group with an outlier a million times their size keep their values.
    """
    fraction = scales / torch.where(group_scales > 0, group_scales, 1.0)
    codes = (fraction.sqrt().sqrt() * (NOT_FINITE - 1)).round()
    return torch.where(scales.isfinite(), codes, NOT_FINITE).to(torch.uint8)


def decode_scales(codes: Tensor, group_scales: Tensor) -> Tensor:
    finite = (codes != NOT_FINITE).float()
    root = codes.float() * (1 / (NOT_FINITE - 1)) * (finite / finite)  # 0 / 0 is NaN.
    square = root * root
    return square * square * group_scales
