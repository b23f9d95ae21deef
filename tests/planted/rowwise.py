"""A sound subclass: frozen int8 rows with a scale each. F.linear is its own, and most ops are refused."""

from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten


@dataclass(frozen=True)
class Meta:
    dtype: torch.dtype


def quantize(dense):
    values = dense.detach().float()
    scale = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / 127
    return (values / scale).round().clamp(-127, 127).to(torch.int8).contiguous(), scale


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(weight)
        return F.linear(x, weight.dequantize().to(x.dtype), bias).clone()

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        # save_on_cpu may hand back a plain tensor.
        if isinstance(weight, Rowwise):
            # Depending on the gradient keeps the partitioner from saving the dense weight.
            codes = weight.codes + grad.isnan().any().to(torch.int8)
            weight = (codes * weight.scale).to(weight.dtype)
        grad_input = grad @ weight.to(grad.dtype)
        grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[2] else None
        return grad_input, None, grad_bias


def linear(input, weight, bias=None):
    if not isinstance(weight, Rowwise) or isinstance(input, Rowwise) or weight.requires_grad:
        raise NotImplementedError("Rowwise is a frozen weight")
    if torch.is_autocast_enabled(input.device.type):
        lower = torch.get_autocast_dtype(input.device.type)
        input, bias = input.to(lower), None if bias is None else bias.to(lower)
    elif input.dtype != weight.dtype:
        raise RuntimeError("the dtypes differ")
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("torch.func")
    return Linear.apply(input, weight, bias)


class Rowwise(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale, dtype):
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, codes.stride(), codes.storage_offset(), dtype=dtype, device=codes.device
        )

    def __init__(self, codes, scale, dtype):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return f"Rowwise({tuple(self.shape)})"

    def dequantize(self):
        if self.dim() == 1:
            return (self.codes.view(len(self.scale), -1) * self.scale).to(self.dtype).view(-1)
        return (self.codes * self.scale).to(self.dtype)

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
        return ["codes", "scale"], Meta(self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return Rowwise(inner["codes"], inner["scale"], meta.dtype)

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        if size[0] % mesh.size():
            raise NotImplementedError("uneven shards")
        return (self.codes, self.scale), None

    def fsdp_post_all_gather(self, gathered, metadata, dtype, *, out=None):
        codes, scale = gathered
        return None if out is not None else (Rowwise(codes, scale, dtype), gathered)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return linear(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = dispatch(func, *args, **kwargs)
        return return_and_correct_aliasing(func, args, kwargs, result)


def dispatch(func, w, *args, **kwargs):
    if func in (aten.copy_.default, aten.copy.default):
        return copy(w if func is aten.copy_.default else w.clone(), *args)
    if not isinstance(w, Rowwise):
        raise NotImplementedError(str(func))
    if func in (aten.detach.default, aten.alias.default):
        return Rowwise(w.codes.detach(), w.scale.detach(), w.dtype)
    if func is aten.clone.default:
        return Rowwise(w.codes.clone(), w.scale.clone(), w.dtype)
    if func in (aten._to_copy.default, aten.empty_like.default):
        dtype = kwargs.pop("dtype", None) or w.dtype
        codes, scale = func(w.codes, **kwargs), func(w.scale, **kwargs)
        return Rowwise(codes, scale, dtype)
    if func is aten._pin_memory.default:
        return Rowwise(w.codes.pin_memory(), w.scale.pin_memory(), w.dtype)
    if func is aten.is_pinned.default:
        return w.codes.is_pinned()
    if func is aten.new_zeros.default and len(args[0]) == 2:
        dtype = kwargs.pop("dtype", None) or w.dtype
        return Rowwise(func(w.codes, args[0], **kwargs), func(w.scale, [args[0][0], 1], **kwargs), dtype)
    if func is aten.slice.Tensor and args[0] == 0 and w.dim() == 2:
        return Rowwise(func(w.codes, *args), func(w.scale, *args), w.dtype)
    if func is aten.split.Tensor and args[1:] in ((), (0,)):
        return [w[start : start + args[0]] for start in range(0, len(w), args[0])]
    if func is aten.slice_scatter.default and args[1] == 0:
        whole = w.clone()
        copy(aten.slice(whole, *args[1:]), args[0])
        return whole
    if func is aten.view.default and list(args[0]) == [-1]:
        return Rowwise(w.codes.view(-1), w.scale, w.dtype)
    if func is aten.view.default and len(args[0]) == 2 and args[0][0] == len(w.scale):
        return Rowwise(w.codes.view(args[0]), w.scale, w.dtype)
    if func is aten.as_strided.default:
        return as_strided(w, *args)
    raise NotImplementedError(str(func))


def as_strided(w, size, stride, offset=None):
    """Whole rows, as a matrix or flat."""
    columns = w.codes.numel() // max(len(w.scale), 1)
    offset = w.storage_offset() if offset is None else offset
    rows, step = (size[0], stride[0] // columns) if len(size) == 2 else (size[0] // columns, 1)
    if size[-1] % columns or offset % columns or stride[-1] != 1 or (len(size) == 2 and stride[0] % columns):
        raise NotImplementedError("a view that splits rows")
    scale = w.scale.as_strided((rows, 1), (step, 1), offset // columns)
    return Rowwise(w.codes.as_strided(size, stride, offset), scale, w.dtype)


def copy(target, source, non_blocking=False):
    if not isinstance(target, Rowwise):
        return target.copy_(source.dequantize())
    if target.dim() == 1:
        raise NotImplementedError("writing to a flat view")
    if isinstance(source, Rowwise):
        codes, scale = source.codes, source.scale
    else:
        codes, scale = quantize(source.expand(target.shape))
    target.codes.copy_(codes, non_blocking)
    target.scale.copy_(scale, non_blocking)
    return target


def make(dense):
    if dense.dim() != 2:
        raise ValueError("only matrices")
    return Rowwise(*quantize(dense), dense.dtype)


def rebuild(state, dtype, requires_grad):
    new = Rowwise(state["codes"], state["scale"], dtype)
    vars(new).update(state)
    return new.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([rebuild])
