"""The wrapper subclass: sizes, strides and an offset over packed storage, as in a plain tensor."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchconform.nf4.distributed import fsdp
from torchconform.nf4.internals import TRACING_TYPES, Op, dense_order, hide_from_dynamo, is_traced, repair_strides
from torchconform.nf4.storage import INNER_TENSORS, Grid, Packed, Piece

Handler = Callable[..., Any]
Offset = int | torch.SymInt

# What each operator does, called as handler(op, *args, **kwargs). The key None serves all the rest.
HANDLERS: dict[Op | None, Handler] = {}


def implements(*ops: Op | None) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops, handler))
        return handler

    return register


@dataclass(frozen=True)
class Metadata:
    """What the compiler guards on: a tensor with other metadata gets another graph.

    So it holds no shape. It is frozen because Dynamo can hash it and pass it to a constructor inside
    a graph only then (pytorch/ao#799).
    """

    dtype: torch.dtype
    block_size: int
    blocks_per_group: int
    phase: int
    odd: bool
    # `__tensor_unflatten__` is told sizes and strides, but no offset.
    offset: int
    # Empty, except on a PyTorch that needs it: see `dense_order`.
    order: tuple[int, ...] = ()


class NF4Tensor(Tensor):
    """A floating-point tensor that is stored in about 4.13 bits per value. `to_nf4` makes one."""

    packed: Packed

    # Everything happens below autograd, autocast and the composite operators, so those work unchanged.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    @hide_from_dynamo
    def __new__(
        cls: type[NF4Tensor],
        codes: Tensor,
        scale_codes: Tensor,
        group_scales: Tensor,
        metadata: Metadata,
        size: Sequence[int],
        stride: Sequence[int],
    ) -> NF4Tensor:
        grid = Grid(metadata.block_size, metadata.blocks_per_group, metadata.phase)
        self = Tensor._make_wrapper_subclass(
            cls, size, stride, metadata.offset, dtype=metadata.dtype, device=codes.device
        )
        self.packed = Packed(codes, scale_codes, group_scales, grid, metadata.odd)
        return self

    @classmethod
    def over(
        cls,
        packed: Packed,
        dtype: torch.dtype,
        size: Sequence[int],
        stride: Sequence[int],
        offset: Offset = 0,
    ) -> NF4Tensor:
        """A tensor that shares `packed`."""
        self = cls(*packed.tensors, describe(packed, dtype, offset), size, stride)
        self.packed = packed
        return self

    def with_storage(self, packed: Packed) -> NF4Tensor:
        return self.over(packed, self.dtype, self.shape, self.stride(), self.storage_offset())

    codes = property(lambda self: self.packed.codes)
    scale_codes = property(lambda self: self.packed.scale_codes)
    group_scales = property(lambda self: self.packed.group_scales)

    @property
    def piece(self) -> Piece:
        """The run of storage that this tensor covers, provided that it has no gaps or repeats."""
        return Piece(self.packed, int(self.storage_offset()), self.numel())

    def dequantize(self) -> Tensor:
        """The values as a new plain tensor of the same dtype. Gradients pass straight through."""
        return self * 1 if self.requires_grad else torch.dequantize(self)

    @classmethod
    @hide_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Op, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not all(issubclass(other, (NF4Tensor, *TRACING_TYPES)) for other in types):
            return NotImplemented  # The other subclass gets its turn.
        return HANDLERS.get(op, HANDLERS[None])(op, *args, **(kwargs or {}))

    # torch.compile

    def __tensor_flatten__(self) -> tuple[list[str], Metadata]:
        if self.packed.blank and not is_traced(self.codes):
            self.packed.blank = False  # The caller may write to the inner tensors, or wrap them again.
        return list(INNER_TENSORS), describe(self.packed, self.dtype, self.storage_offset(), dense_order(self))

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], metadata: Metadata, size: Sequence[int], stride: Sequence[int]
    ) -> NF4Tensor:
        stride = repair_strides(metadata.order, size, stride)
        return cls(inner["codes"], inner["scale_codes"], inner["group_scales"], metadata, size, stride)

    def _stable_hash_for_caching(self) -> str:
        """The key of AOTAutograd's cache, which would otherwise serve graphs traced from older source."""
        layouts = [(t.shape, t.stride(), t.device, t.requires_grad) for t in (self, *self.packed.tensors)]
        key = _source_digest(), type(self), self.__tensor_flatten__(), layouts, self.is_inference()
        return hashlib.sha256(repr(key).encode()).hexdigest()

    # What a plain tensor does through its storage, where no operator is called

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, NF4Tensor):
            raise NotImplementedError("The .data of an NF4Tensor must be an NF4Tensor: use to_nf4 or copy_.")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.packed = other.packed

    def share_memory_(self) -> NF4Tensor:
        for inner in self.packed.tensors:
            inner.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(inner.is_shared() for inner in self.packed.tensors)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"NF4Tensor(size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> NF4Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support deepcopy.")
        new = self.with_storage(copy.deepcopy(self.packed, memo))
        new.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo)
        vars(new).update(copy.deepcopy(vars(self), memo))
        return new

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        names, metadata = self.__tensor_flatten__()
        saved = {
            "format": SAVED_FORMAT,
            "inner": {name: getattr(self, name) for name in names},
            "metadata": {name: value for name, value in vars(metadata).items() if name != "order"},
            "size": tuple(self.shape),
            "stride": self.stride(),
            "requires_grad": self.requires_grad,
            "attributes": {name: value for name, value in vars(self).items() if name != "packed"},
        }
        return rebuild, (saved,)

    # FSDP2 and distributed checkpoints

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], Packed]:
        # The form with five arguments accepts only dense shapes when the shards are uneven.
        return fsdp.outgoing(self.piece), self.packed

    def fsdp_post_all_gather(
        self, gathered: Sequence[Tensor], shard: Packed, dtype: torch.dtype, *, out: NF4Tensor | None = None
    ) -> tuple[NF4Tensor, tuple[Tensor, ...]] | None:
        if out is not None:
            fsdp.assemble(gathered, shard, into=out.packed)
            return None
        whole = fsdp.assemble(gathered, shard)
        return self.over(whole, dtype, (whole.length,), (1,)), whole.tensors

    def __get_tensor_shard__(self, index: Any) -> NF4Tensor:
        return self.with_storage(fsdp.LoadTarget(self.piece))


def describe(packed: Packed, dtype: torch.dtype, offset: Offset, order: tuple[int, ...] = ()) -> Metadata:
    # int() makes the compiler guard on a symbolic offset, which metadata could not keep up to date.
    grid = packed.grid
    return Metadata(dtype, grid.block_size, grid.blocks_per_group, grid.phase, packed.odd, int(offset), order)


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


SAVED_FORMAT = 1


def rebuild(saved: dict[str, Any]) -> NF4Tensor:
    """Undo `NF4Tensor.__reduce_ex__`. Saved files name this function, so it must never move."""
    if saved["format"] != SAVED_FORMAT:
        raise ValueError(f"This NF4Tensor was saved in format {saved['format']}: upgrade torchconform.")
    metadata = Metadata(**saved["metadata"])
    tensor = NF4Tensor.__tensor_unflatten__(saved["inner"], metadata, saved["size"], saved["stride"])
    vars(tensor).update(saved["attributes"])
    tensor.requires_grad = saved["requires_grad"]
    return tensor


torch.serialization.add_safe_globals([rebuild])
