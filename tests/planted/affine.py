"""A sound subclass: trainable uint8 with one range for the tensor. It has any view, and dequantizes for the rest."""

from contextlib import nullcontext
from copy import deepcopy

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten


def quantize(dense):
    values = dense.detach().float()
    low, high = values.amin().clamp(max=0), values.amax().clamp(min=0)
    step = ((high - low) / 255).clamp(min=1e-12)
    zero = (-low / step).round()
    return (values / step + zero).round().clamp(0, 255).to(torch.uint8).contiguous(), step, zero


class Affine(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, codes, step, zero, dtype, whole=True):
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), codes.storage_offset(), dtype=dtype, device=codes.device
        )

    def __init__(self, codes, step, zero, dtype, whole=True):
        self.codes, self.step, self.zero = codes, step, zero
        # False for a view of a part, whose range also serves the values outside it.
        self.whole = whole

    def __repr__(self):
        return f"Affine({tuple(self.shape)})"

    def dequantize(self):
        return ((self.codes - self.zero.view(1)) * self.step).to(self.dtype).view(self.shape)

    @property
    def data(self):
        return super().data

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        vars(self).update(vars(other))

    def share_memory_(self):
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def __deepcopy__(self, memo):
        return rebuild(deepcopy(vars(self), memo), self.dtype, self.requires_grad)

    def __reduce_ex__(self, protocol):
        return rebuild, (vars(self), self.dtype, self.requires_grad)

    def __tensor_flatten__(self):
        return ["codes", "step", "zero"], (self.dtype, self.whole)

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return Affine(inner["codes"], inner["step"], inner["zero"], *meta)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func._can_decompose() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return return_and_correct_aliasing(func, args, kwargs, dispatch(func, args, dict(kwargs)))


def dispatch(func, args, kwargs):
    w = args[0]
    if isinstance(w, Affine):
        if func.is_view:

            def view(codes):
                whole = w.whole and codes.numel() == w.numel()
                return Affine(codes, w.step, w.zero, w.dtype, whole)

            with like(w):
                return tree_map(view, func(w.codes, *args[1:], **kwargs))
        if func in (
            aten.clone.default,
            aten._to_copy.default,
            aten.empty_like.default,
            aten._pin_memory.default,
        ):
            dtype = kwargs.pop("dtype", None) or w.dtype
            return Affine(*(func(inner, *args[1:], **kwargs) for inner in (w.codes, w.step, w.zero)), dtype)
        if func is aten.is_pinned.default:
            return w.codes.is_pinned()
        if func is aten.copy_.default:
            return store(*args)
        if func is aten.copy.default:
            return store(w.clone(), args[1])
        if func in (aten.add_.Tensor, aten.mul_.Tensor):
            return store(w, func(w.dequantize(), *dense(args[1:]), **kwargs))
    written = [
        args[i] if i < len(args) else kwargs.get(a.name) for i, a in enumerate(func._schema.arguments) if a.is_write
    ]
    # new_empty stages a checkpoint, and the collectives write though their schemas don't say so.
    if func is aten.new_empty.default or func.namespace == "c10d":
        written = args
    if any(isinstance(leaf, Affine) for leaf in tree_leaves(written)):
        raise NotImplementedError(str(func))
    if func is aten.mm.default and isinstance(args[1], Affine):
        # Depending on the other factor keeps the partitioner from saving the dense weight.
        x, weight = dense(w), args[1]
        zero = weight.zero + x.isnan().any()
        return x @ Affine(weight.codes, weight.step, zero, weight.dtype).dequantize()
    return func(*dense(args), **dense(kwargs))


def like(base):
    """A view is an inference tensor only if its base is one."""
    same = base.is_inference() == torch.is_inference_mode_enabled()
    return nullcontext() if same else torch.inference_mode(base.is_inference())


def dense(values):
    return tree_map_only(Affine, Affine.dequantize, values)


def store(target, source, non_blocking=False):
    if not target.whole:
        raise NotImplementedError("writing to a part")
    if isinstance(source, Affine):
        parts = source.codes, source.step, source.zero
    else:
        parts = quantize(source.expand(target.shape))
    for inner, part in zip((target.codes, target.step, target.zero), parts, strict=True):
        inner.copy_(part, non_blocking)
    return target


def make(source):
    if not source.numel():
        raise ValueError("an empty tensor has no range")
    return Affine(*quantize(source), source.dtype)


def rebuild(state, dtype, requires_grad):
    new = Affine(state["codes"], state["step"], state["zero"], dtype)
    vars(new).update(state)
    return new.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([rebuild])
