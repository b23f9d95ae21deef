"""Matrix products that neither hold the dense weight nor keep it for backward.

There is no `autograd.Function` here. `F.linear` and `@` arrive as the operators below, after autograd has
saved the NF4Tensor itself in the usual way. So saved-tensor hooks see the weight, and a change to it
before backward is noticed: both are lost when a weight is kept as an attribute of `ctx` (pytorch/ao#323).
"""

from typing import Any

import torch
from torch import Tensor

from torchconform.nf4.geometry import read
from torchconform.nf4.internals import Op, is_traced
from torchconform.nf4.storage import tile_size
from torchconform.nf4.tensor import NF4Tensor, implements

aten = torch.ops.aten


@implements(aten.mm.default)
def mm(op: Op, left: Tensor, right: Tensor) -> Tensor:
    if _worth_tiling(right, left) and left.shape[1] == right.shape[0]:
        return _tiled_mm(left, right)
    if _worth_tiling(left, right) and left.shape[1] == right.shape[0]:
        return _tiled_mm(right.t(), left.t()).t().contiguous()
    return op(*_dense_operands(left, right))


@implements(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def addmm(op: Op, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    tiled = op is aten.addmm.default and (_worth_tiling(right, left) or _worth_tiling(left, right))
    if tiled and not factors and bias.dtype == left.dtype:
        return mm(aten.mm.default, left, right).add_(bias)
    bias = bias.dequantize() if isinstance(bias, NF4Tensor) else bias
    return op(bias, *_dense_operands(left, right), **factors)


@implements(aten.mv.default)
def mv(op: Op, matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.dim() == 1 and _worth_tiling(matrix, vector[:, None]):
        return mm(aten.mm.default, matrix, vector[:, None]).squeeze(1)
    return op(*_dense_operands(matrix, vector))


@implements(aten.bmm.default)
def bmm(op: Op, left: Tensor, right: Tensor) -> Tensor:
    """`matmul` expands the weight to a batch when it cannot flatten the input without a copy."""
    expanded = left.dim() == right.dim() == 3 and right.stride(0) == 0 and left.shape[0] == right.shape[0] > 0
    if expanded and isinstance(right, NF4Tensor) and not is_traced(right.codes):
        return mm(aten.mm.default, left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    return op(*_dense_operands(left, right))


def _dense_operands(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return _dense_for(left, right), _dense_for(right, left)


def _dense_for(weight: Tensor, other: Tensor) -> Tensor:
    """`weight` as a plain tensor, for one product with `other` and no more."""
    if not isinstance(weight, NF4Tensor):
        return weight
    packed = weight.packed
    if is_traced(weight.codes) and not isinstance(other, NF4Tensor):
        # AOTAutograd unrolls the subclass before it splits forward from backward, and would then share
        # one dense weight between the two (compare Lightning-AI/lightning-thunder#1489). Decoding cannot
        # move to the forward graph if it depends on the gradient, so add a zero that does.
        zero = other[..., :0].sum()
        packed = packed.map(lambda inner: inner + zero.to(inner.dtype))
    return read(packed, weight.dtype, weight.shape, weight.stride(), int(weight.storage_offset()))


def _worth_tiling(weight: Tensor, other: Tensor) -> bool:
    """Whether this is a large eager product. Odd calls go to the dense operator, which knows its errors."""
    return (
        isinstance(weight, NF4Tensor)
        and not isinstance(other, NF4Tensor)
        and not is_traced(weight.codes)
        and weight.dim() == other.dim() == 2
        and (weight.dtype, weight.device) == (other.dtype, other.device)
        and weight.numel() > tile_size(other)
    )


def _tiled_mm(x: Tensor, weight: Any) -> Tensor:
    """`x @ weight`, decoding a band of the weight at a time."""
    dim = 0 if weight.stride(0) > weight.stride(1) else 1
    count, width = weight.shape[dim], weight.shape[1 - dim]
    step = max(min(max(tile_size(x) * 4 // width, 2 * len(x)), count // 4), 1)

    def band(first: int) -> Tensor:
        size = list(weight.shape)
        size[dim] = min(step, count - first)
        offset = weight.storage_offset() + first * weight.stride(dim)
        return read(weight.packed, weight.dtype, size, weight.stride(), offset)

    firsts = range(0, count, step)
    if dim == 1:
        return torch.cat([x @ band(first) for first in firsts], dim=1)
    # A running sum in 16 bits would lose a little with every band.
    total = x.new_zeros((len(x), width), dtype=torch.promote_types(x.dtype, torch.float32))
    for first in firsts:
        total += x[:, first : first + step] @ band(first)
    return total.to(x.dtype)
