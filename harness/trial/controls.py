"""The controls: tensors known to be sound, so that what they fail too is PyTorch's limit.

They have every fix that docs/writing-a-subclass.md teaches, or a failure that a subclass can avoid would be
excused. The one exception is that Dynamo may enter them: they set the budget of graphs, and hiding
would fail every subclass whose few lines of dispatch cost nothing.
"""

import contextlib
import copy
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchconform.published import BUILT_IN
from torchconform.subjects import Subject
from torchconform.verdict.records import Control


class Wrapper(torch.Tensor):
    """A minimal traceable subclass, which hands every op to its inner tensors.

    It has two, since some of PyTorch's limits begin with the second.
    """

    first: torch.Tensor
    second: torch.Tensor

    @staticmethod
    def __new__(cls: Any, first: torch.Tensor, second: torch.Tensor, size: Any, stride: Any) -> Wrapper:
        return torch.Tensor._make_wrapper_subclass(
            cls, size, stride, first.storage_offset(), dtype=first.dtype, device=first.device
        )

    def __init__(self, first: torch.Tensor, second: torch.Tensor, size: Any, stride: Any) -> None:
        self.first, self.second = first, second

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Wrapper({self.first!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["first", "second"], None

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Any], metadata: None, size: Any, stride: Any) -> Wrapper:
        first = inner["first"]
        # Torch 2.11 passes wrong strides for a graph's result. Those of a real inner tensor are right.
        return cls(first, inner["second"], size, first.stride() if type(first) is torch.Tensor else stride)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, other: Any) -> None:
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.first, self.second = other.first, other.second

    def share_memory_(self) -> Wrapper:
        self.first.share_memory_()
        self.second.share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Wrapper:
        new = _rebuild(type(self), copy.deepcopy(vars(self), memo), self.requires_grad)
        new.grad = copy.deepcopy(self.grad, memo)
        return new

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (type(self), vars(self), self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(other, (Wrapper, FakeTensor, FunctionalTensor)) for other in types):
            return NotImplemented
        # Under inference mode, composite ops arrive whole.
        if (
            torch.is_inference_mode_enabled()
            and (whole := func.decompose(*args, **(kwargs or {}))) is not NotImplemented
        ):
            return whole
        inner_options = dict(kwargs or {})
        # Packed data keeps its own dtype, so real subclasses hand _to_copy none, and Inductor treats that apart.
        if func is torch.ops.aten._to_copy.default and inner_options.get("dtype") == args[0].dtype:
            del inner_options["dtype"]

        def on_inner(name: str) -> Any:
            inner_args, inner_kwargs = tree_map_only(cls, attrgetter(name), (args, inner_options))
            return func(*inner_args, **inner_kwargs)

        # A plain tensor is written to only once.
        if func._schema.arguments[0].is_write and not any(isinstance(part, Wrapper) for part in tree_leaves(args[0])):
            return on_inner("first")
        results = on_inner("first"), on_inner("second")
        # A view is an inference tensor only if its base is one, whatever the current mode.
        other_mode = func.is_view and args[0].is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(args[0].is_inference()) if other_mode else contextlib.nullcontext():
            wrapped = tree_map(cls._pair, *results)
        return return_and_correct_aliasing(func, args, kwargs or {}, wrapped)

    @classmethod
    def _pair(cls, first: Any, second: Any) -> Any:
        return cls(first, second, first.shape, first.stride()) if isinstance(first, torch.Tensor) else first

    @classmethod
    def wrap(cls, dense: torch.Tensor) -> Wrapper:
        first = dense.detach().clone()
        return cls(first, first.clone(), first.shape, first.stride())


class FunctionWrapper(Wrapper):
    """The same with a __torch_function__ that changes nothing. Dynamo has further limits for these."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def _nested(dense: torch.Tensor) -> TwoTensor:
    return TwoTensor(Wrapper.wrap(dense), Wrapper.wrap(dense))


def _rebuild(cls: type[Wrapper], attributes: dict[str, Any], requires_grad: bool) -> Wrapper:
    new = cls._pair(attributes["first"], attributes["second"])
    vars(new).update(attributes)
    return new.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([Wrapper, FunctionWrapper, _rebuild])

CONTROLS = {
    Control.PLAIN: BUILT_IN["dense"],
    Control.WRAPPER: Subject(Wrapper.wrap, attrgetter("first"), trainable=True),
    Control.FUNCTION_WRAPPER: Subject(FunctionWrapper.wrap, attrgetter("first"), trainable=True),
    Control.NESTED_WRAPPER: Subject(_nested, attrgetter("a.first"), trainable=True),
}
