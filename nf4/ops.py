"""Operators that leave their inputs alone: views, copies, factories, and the dense answer for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchconform.nf4.convert import DTYPES
from torchconform.nf4.geometry import as_columns, as_piece, dense, same_order, stand_in
from torchconform.nf4.internals import (
    Op,
    inference_like,
    return_and_correct_aliasing,
    tree_leaves,
    tree_map_only,
)
from torchconform.nf4.storage import Grid, Packed, span
from torchconform.nf4.tensor import NF4Tensor, implements

aten = torch.ops.aten


@implements(None)
def anything_else(op: Op, *args: Any, **kwargs: Any) -> Any:
    # Autograd usually takes composite operators apart, but inference mode skips autograd.
    result = op.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result
    if op.is_view and isinstance(args[0], NF4Tensor):
        return view(op, *args, **kwargs)
    if _writes_to_nf4(op, args, kwargs):
        raise NotImplementedError(f"{op} would change an NF4Tensor in place: only copy_, fill_ and zero_ can.")
    args, kwargs = tree_map_only(NF4Tensor, dense, (args, kwargs))
    return op(*args, **kwargs)


def _writes_to_nf4(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    for position, argument in enumerate(op._schema.arguments):
        # The collectives write to their arguments, though their schemas don't say so.
        if argument.is_write or op.namespace == "c10d":
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if any(isinstance(item, NF4Tensor) for item in tree_leaves(value)):
                return True
    return False


@implements(aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
def view(op: Op, tensor: NF4Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every view is the same storage under the geometry that a plain tensor would get."""
    if not op.is_view and op is not aten._unsafe_view.default and _needs_a_gradient(tensor):
        return op(dense(tensor), *args, **kwargs)  # Autograd takes the parts of an unsafe split for new tensors.

    def wrap(plain: Tensor) -> NF4Tensor:
        if plain.dtype != tensor.dtype or plain.is_neg():
            raise NotImplementedError(f"{op} reinterprets dense bytes, which an NF4Tensor does not have.")
        if op is aten.as_strided.default:  # The meta device does not check this.
            stop = plain.storage_offset() + span(plain.shape, plain.stride())
            if plain.numel() and stop > tensor.packed.length:
                raise RuntimeError(f"as_strided is out of bounds for storage of {tensor.packed.length} values.")
        return tensor.over(tensor.packed, tensor.dtype, plain.shape, plain.stride(), plain.storage_offset())

    geometry = op(stand_in(tensor), *args, **kwargs)
    # A view is an inference tensor only if its base is one, whatever the current mode.
    with inference_like(tensor):
        views = wrap(geometry) if isinstance(geometry, Tensor) else [wrap(plain) for plain in geometry]
    return return_and_correct_aliasing(op, (tensor, *args), kwargs, views)


@implements(aten.set_.source_Tensor, aten.as_strided_copy.default, aten.as_strided_scatter.default)
def refuse_raw_storage(op: Op, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(f"{op} addresses dense storage, which an NF4Tensor does not have.")


@implements(aten.dequantize.self)
def dequantize(op: Op, tensor: NF4Tensor) -> Tensor:
    values = dense(tensor)
    return values if values.storage_offset() == 0 and as_piece(tensor) else values.clone()


@implements(aten.clone.default, aten._to_copy.default)
def copy(op: Op, tensor: NF4Tensor, **options: Any) -> Tensor:
    """Copy the packed bytes. A copy that would break up blocks is dense."""
    like = _layout_of_copy(tensor, options)
    if _needs_a_gradient(tensor):
        return op(dense(tensor), **options)
    if like.dtype in DTYPES and (columns := as_columns(tensor)) and like.is_contiguous():
        tensor = tensor.over(columns, tensor.dtype, like.shape, like.stride())
    if not _stays_packed(tensor, like):
        return op(dense(tensor), **options)
    placement = {name: options[name] for name in ("device", "non_blocking", "pin_memory") if options.get(name)}
    if placement.get("device") == tensor.device:
        del placement["device"]  # Inductor turns a move to the same device into no copy at all.
    packed, piece = tensor.packed, tensor.piece
    # An offloaded shard keeps its padding on the way back, so that all ranks still send as many bytes.
    keeps_padding = "device" in placement and piece.length == packed.padding_from
    if piece.start != 0 or not (piece.length == packed.length or keeps_padding):
        packed = piece.copy().packed
    return tensor.over(packed.map(lambda inner: op(inner, **placement)), like.dtype, like.shape, like.stride())


@implements(aten.empty_like.default, aten.zeros_like.default)
def zeros_like(op: Op, tensor: NF4Tensor, **options: Any) -> Tensor:
    """Storage of its own with the same grid, so that a `copy_` there and back is exact.

    Activation offloading depends on that, and on `device` and `pin_memory` (pytorch/ao#881).
    """
    like = _layout_of_copy(tensor, options)
    if not _stays_packed(tensor, like) or _needs_a_gradient(tensor):
        return _plain_zeros(tensor, like, options)
    return _zeros(tensor, like, tensor.piece.grid, options)


@implements(aten.new_empty.default, aten.new_zeros.default)
def new_zeros(op: Op, tensor: NF4Tensor, size: Sequence[int], **options: Any) -> Tensor:
    like = stand_in(tensor).new_empty(size, dtype=options.get("dtype"))
    if like.dtype not in DTYPES:
        return _plain_zeros(tensor, like, options)
    grid = tensor.packed.grid
    zeros = _zeros(tensor, like, Grid(grid.block_size, grid.blocks_per_group), options)
    zeros.packed.blank = True
    return zeros


@implements(aten.constant_pad_nd.default)
def pad(op: Op, tensor: NF4Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    """Rows of zeros at the end, which is how DTensor evens out shards, leave the rest packed."""
    at_the_end = len(widths) == 2 * tensor.dim() > 0 and not any(widths[:-1]) and widths[-1] >= 0
    if not (at_the_end and value == 0 and tensor.is_contiguous()) or _needs_a_gradient(tensor):
        return op(dense(tensor), widths, value)
    padded = tensor.new_zeros((tensor.shape[0] + widths[-1], *tensor.shape[1:]))
    padded.narrow(0, 0, tensor.shape[0]).copy_(tensor)
    return padded


def _layout_of_copy(tensor: NF4Tensor, options: dict[str, Any]) -> Tensor:
    memory_format = options.get("memory_format") or torch.preserve_format
    return torch.empty_like(stand_in(tensor), dtype=options.get("dtype"), memory_format=memory_format)


def _needs_a_gradient(tensor: NF4Tensor) -> bool:
    """A compiled backward expects a gradient of the result's own type, and gradients are always dense."""
    return tensor.requires_grad and torch.is_grad_enabled()


def _stays_packed(tensor: NF4Tensor, like: Tensor) -> bool:
    return like.dtype in DTYPES and (tensor.numel() == 0 or same_order(tensor, like))


def _zeros(tensor: NF4Tensor, like: Tensor, grid: Grid, options: dict[str, Any]) -> NF4Tensor:
    packed = Packed.zeros(like.numel(), grid, options.get("device") or tensor.device)
    if options.get("pin_memory"):
        packed = packed.map(lambda inner: torch.empty_like(inner, pin_memory=True).copy_(inner))
    return tensor.over(packed, like.dtype, like.shape, like.stride())


def _plain_zeros(tensor: NF4Tensor, like: Tensor, options: dict[str, Any]) -> Tensor:
    device = options.get("device") or tensor.device
    return torch.empty_like(like, device=device, pin_memory=bool(options.get("pin_memory"))).zero_()


@implements(aten._pin_memory.default)
def pin_memory(op: Op, tensor: NF4Tensor, *args: Any, **kwargs: Any) -> NF4Tensor:
    return tensor.with_storage(tensor.packed.map(lambda inner: op(inner, *args, **kwargs)))


@implements(aten.is_pinned.default)
def is_pinned(op: Op, tensor: NF4Tensor, *args: Any, **kwargs: Any) -> bool:
    return all(op(inner, *args, **kwargs) for inner in tensor.packed.tensors)


@implements(aten.record_stream.default)
def record_stream(op: Op, tensor: NF4Tensor, stream: torch.Stream) -> None:
    for inner in tensor.packed.tensors:
        op(inner, stream)
