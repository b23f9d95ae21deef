"""A complete, trainable tensor subclass to copy from. docs/writing-a-subclass.md explains each part.

It keeps the upper 24 bits of each float32, in two inner tensors of its own shape. From this folder:

    torchconform run --subject float24:make
"""

import contextlib
import copy
import hashlib
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
# These give the subclass again. Any other op that is no view gives a plain tensor.
COPIES = (aten.clone, aten._to_copy, aten._pin_memory, aten.empty_like, aten.new_empty, aten.new_zeros)
# These are views too, though their schemas don't say so.
UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
SOURCE = Path(__file__).read_bytes()


def encode(values):
    # Adding 0x80 rounds to the nearest, but could turn a NaN into a number.
    bits = torch.where(values.isnan(), 0x7FC00000, values.float().view(torch.int32) + 0x80)
    return (bits >> 16).to(torch.int16), (bits >> 8).to(torch.uint8)


def make(dense):
    return Float24(*encode(dense.detach().contiguous()), dense.dtype)


class Float24(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, high, low, dtype):
        layout = high.shape, high.stride(), high.storage_offset()
        return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=high.device)

    def __init__(self, high, low, dtype):
        self.high, self.low = high, low

    def dequantize(self):
        bits = self.high.int() << 16 | self.low.int() << 8
        return bits.view(torch.float32).to(self.dtype) * 1  # Inductor cannot all-reduce a view of another dtype.

    def __repr__(self):
        return f"Float24(size={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if not all(issubclass(other, (Float24, FakeTensor, FunctionalTensor)) for other in types):
            return NotImplemented  # The other subclass gets its turn.
        # Under inference mode, composite ops such as linear arrive whole.
        result = op.decompose(*args, **(kwargs or {}))
        return dispatch(op, args, kwargs or {}) if result is NotImplemented else result

    def __tensor_flatten__(self):
        return ["high", "low"], self.dtype

    @staticmethod
    def __tensor_unflatten__(inner, dtype, size, stride):
        return Float24(inner["high"], inner["low"], dtype)

    def _stable_hash_for_caching(self):
        layout = self.shape, self.stride(), self.storage_offset(), self.dtype, self.device, self.requires_grad
        return hashlib.sha256(SOURCE + repr((layout, self.is_inference())).encode()).hexdigest()

    # The rest goes round the dispatcher, to the wrapper's own storage, which holds nothing.

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        other = other if isinstance(other, Float24) else make(other)
        torch.Tensor.data.__set__(self, other)
        self.high, self.low = other.high, other.low

    def share_memory_(self):
        self.high.share_memory_(), self.low.share_memory_()
        return self

    def __deepcopy__(self, memo):
        return rebuild(copy.deepcopy(vars(self), memo), self.dtype, self.requires_grad)

    def __reduce_ex__(self, protocol):
        return rebuild, (vars(self), self.dtype, self.requires_grad)


def rebuild(attributes, dtype, requires_grad):
    tensor = Float24(attributes["high"], attributes["low"], dtype)
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([rebuild])


def dispatch(op, args, kwargs):
    first = args[0]
    if torch.Tag.inplace_view in op.tags or op in (aten.view.dtype, aten.view_as_complex.default):
        raise NotImplementedError(f"Float24 does not support {op}")
    if isinstance(first, Float24):

        def on_inner(**options):
            return [op(inner, *args[1:], **options) for inner in (first.high, first.low)]

        if op.is_view or op.overloadpacket in UNMARKED_VIEWS:
            # A view is an inference tensor only if its base is one, whatever the current mode.
            other_mode = first.is_inference() != torch.is_inference_mode_enabled()
            with torch.inference_mode(first.is_inference()) if other_mode else contextlib.nullcontext():
                views = tree_map(lambda high, low: Float24(high, low, first.dtype), *on_inner(**kwargs))
            return return_and_correct_aliasing(op, args, kwargs, views)
        # A compiled backward expects a gradient of the result's own type, and ours are plain.
        needs_gradient = first.requires_grad and torch.is_grad_enabled()
        dtype = kwargs.get("dtype") or first.dtype
        # Composite ops ask for an empty tensor in order to resize it, which only a plain one allows.
        will_grow = op is aten.new_empty.default and list(args[1]) == [0]
        if op.overloadpacket in COPIES and dtype.is_floating_point and not (needs_gradient or will_grow):
            options = {name: value for name, value in kwargs.items() if name != "dtype"}
            if options.get("device") == first.device:
                del options["device"]  # Inductor turns a move to the same device into no copy at all.
            return Float24(*on_inner(**options), dtype)
        if op in (aten.is_pinned.default, aten.record_stream.default):
            return on_inner(**kwargs)[0]
        if op is aten.copy_.default:
            return store(*args, **kwargs)
    return with_dense_values(op, args, kwargs)


def store(target, source, non_blocking=False):
    parts = (source.high, source.low) if isinstance(source, Float24) else encode(source.to(target.dtype))
    for inner, part in zip((target.high, target.low), parts, strict=True):
        inner.copy_(part, non_blocking)
    return target


def with_dense_values(op, args, kwargs):
    """Run the op on plain tensors, and store what it wrote to them."""
    dense = {id(t): t.dequantize() for t in tree_leaves((args, kwargs)) if isinstance(t, Float24)}
    dense_args, dense_kwargs = tree_map_only(Float24, lambda t: dense[id(t)], (args, kwargs))
    result = op(*dense_args, **dense_kwargs)
    # The collectives write too, though their schemas don't say so, and may not have finished.
    if is_collective := op.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in op._schema.arguments if argument.is_write or is_collective]
    originals = {id(dense[id(t)]): store(t, dense[id(t)]) for t in tree_leaves(written) if isinstance(t, Float24)}
    return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), result)
