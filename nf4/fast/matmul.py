"""Matrix products that neither hold the dense weight nor keep it for backward.

There is no `autograd.Function` here. `F.linear` and `@` arrive as the operators below, after autograd has
saved the NF4Tensor itself in the usual way. So saved-tensor hooks see the weight, and a change to it
before backward is noticed: both are lost when a weight is kept as an attribute of `ctx` (pytorch/ao#323).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchconform.nf4 import codec
from torchconform.nf4.geometry import dense
from torchconform.nf4.internals import Op, is_traced
from torchconform.nf4.storage import Packed, tile_size
from torchconform.nf4.tensor import NF4Tensor, implements

aten = torch.ops.aten


@implements(aten.mm.default)
def mm(op: Op, left: Tensor, right: Tensor) -> Tensor:
    if product := _fast_product(left, right):
        return product(left, right)
    if (
        left.dim() == right.dim() == 2
        and isinstance(left, NF4Tensor)
        and (product := _fast_product(right.t(), left.t()))
    ):
        return product(right.t(), left.t()).t().contiguous()
    return op(*_dense_operands(left, right))


@implements(aten.addmm.default, aten.addmv.default, aten.baddbmm.default)
def addmm(op: Op, bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    bias = bias.dequantize() if isinstance(bias, NF4Tensor) else bias
    plain_sum = op is aten.addmm.default and not factors and bias.dtype == left.dtype
    if plain_sum and (product := _fast_product(left, right)):
        return product(left, right).add_(bias)
    return op(bias, *_dense_operands(left, right), **factors)


@implements(aten.mv.default)
def mv(op: Op, matrix: Tensor, vector: Tensor) -> Tensor:
    if matrix.dim() == 2 and vector.dim() == 1 and (product := _fast_product(vector[None], matrix.t())):
        return product(vector[None], matrix.t())[0]
    return op(*_dense_operands(matrix, vector))


@implements(aten.bmm.default)
def bmm(op: Op, left: Tensor, right: Tensor) -> Tensor:
    """`matmul` expands the weight to a batch when it cannot flatten the input without a copy."""
    expanded = left.dim() == right.dim() == 3 and right.stride(0) == 0 and left.shape[0] == right.shape[0] > 0
    if expanded and isinstance(right, NF4Tensor) and not is_traced(right.codes):
        return mm(aten.mm.default, left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    return op(*_dense_operands(left, right))


def _fast_product(x: Tensor, weight: Tensor) -> Callable[..., Tensor] | None:
    """A way to `x @ weight` that never makes all of `weight` dense, if one applies.

    For a call with wrong shapes or dtypes there is none, so that the dense operator raises its own error.
    """
    if isinstance(x, NF4Tensor) or not isinstance(weight, NF4Tensor) or not x.dim() == weight.dim() == 2:
        return None
    if (x.dtype, x.device) != (weight.dtype, weight.device) or x.shape[1] != weight.shape[0]:
        return None
    if is_traced(weight.codes):
        return _fused_mm if _is_fusable(x, weight) else None
    return _banded_mm if weight.numel() > tile_size(x) else None


def _dense_operands(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return _dense_for(left, right), _dense_for(right, left)


def _dense_for(weight: Tensor, other: Tensor) -> Tensor:
    """`weight` as a plain tensor, for one product with `other` and no more."""
    if not isinstance(weight, NF4Tensor):
        return weight
    return dense(weight.with_storage(_tied_to(other, weight.packed)))


def _tied_to(other: Tensor, packed: Packed) -> Packed:
    """`packed` plus a zero that the compiler can only get from `other`.

    AOTAutograd unrolls the subclass before it splits forward from backward, and would then share one dense
    weight between the two (compare Lightning-AI/lightning-thunder#1489). Decoding that depends on the
    gradient cannot move to the forward graph.
    """
    if not is_traced(packed.codes) or isinstance(other, NF4Tensor):
        return packed
    zero = other[..., :0].sum()
    return packed.map(lambda inner: inner + zero.to(inner.dtype))


def _is_fusable(x: Tensor, weight: NF4Tensor) -> bool:
    """Whether `x` is one row, and the weight's rows in storage are whole blocks of whole words."""
    # A symbolic size is not asked for its value: that would be a guard, and could cost a graph.
    if not all(isinstance(size, int) for size in (*x.shape, *weight.shape, *weight.stride())):
        return False
    rows = weight if weight.is_contiguous() else weight.t()
    size = weight.packed.grid.block_size
    aligned = size % 16 == rows.shape[1] % size == weight.piece.grid.phase % size == 0
    return x.shape[0] == 1 and rows.is_contiguous() and aligned and rows.numel() > 0


def _fused_mm(x: Tensor, weight: NF4Tensor) -> Tensor:
    """`x @ weight` as a sum of products, which Inductor computes while it decodes."""
    start, size = int(weight.storage_offset()), weight.packed.grid.block_size
    codes, scales = _tied_to(x, weight.packed).blocks(start, start + weight.numel())
    values = (codec.levels_by_lookup(codes) * scales[:, None, None]).to(weight.dtype)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # The loops must have the shape of the words that are decoded, or they are not vectorized.
    words = (-1, size // 16, 16)
    if weight.is_contiguous():
        total = (values.view(x.shape[1], *words) * wide.reshape(-1, 1, 1, 1)).sum(0)
    else:
        total = (values.view(weight.shape[1], *words) * wide.reshape(words)).sum((1, 2, 3))
    return total.view(1, -1).to(x.dtype)


def _banded_mm(x: Tensor, weight: NF4Tensor) -> Tensor:
    """`x @ weight`, decoding a band of the weight at a time."""
    dim = 0 if weight.stride(0) > weight.stride(1) else 1
    count, width = weight.shape[dim], weight.shape[1 - dim]
    step = max(min(max(tile_size(x) * 4 // width, 2 * len(x)), count // 4), 1)

    def band(first: int) -> Tensor:
        size = list(weight.shape)
        size[dim] = min(step, count - first)
        offset = int(weight.storage_offset()) + first * weight.stride(dim)
        return weight.packed.read(offset, size, weight.stride(), weight.dtype)

    firsts = range(0, count, step)
    if dim == 1:
        return torch.cat([x @ band(first) for first in firsts], dim=1)
    # A running sum in 16 bits would lose a little with every band.
    total = x.new_zeros((len(x), width), dtype=torch.promote_types(x.dtype, torch.float32))
    for first in firsts:
        total += x[:, first : first + step] @ band(first)
    return total.to(x.dtype)
