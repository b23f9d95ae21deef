"""The controls: tensors known to be sound, so that what they fail too is PyTorch's limit."""

from operator import attrgetter
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map, tree_map_only

from torchconform.subjects import BUILT_IN, Subject


class Wrapper(torch.Tensor):
    """A minimal traceable subclass, which hands every op to its inner tensors.

    It has two, since some of PyTorch's limits begin with the second.
    """

    first: torch.Tensor
    second: torch.Tensor

    @staticmethod
    def __new__(cls: Any, first: torch.Tensor, second: torch.Tensor, size: Any, stride: Any) -> "Wrapper":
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
    def __tensor_unflatten__(cls, inner: dict[str, Any], metadata: None, size: Any, stride: Any) -> "Wrapper":
        return cls(inner["first"], inner["second"], size, stride)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        inner_options = dict(kwargs or {})
        # Packed data keeps its own dtype, so real subclasses hand _to_copy none, and Inductor treats that apart.
        if func is torch.ops.aten._to_copy.default and inner_options.get("dtype") == args[0].dtype:
            del inner_options["dtype"]
        results = []
        for name in ("first", "second"):
            inner_args, inner_kwargs = tree_map_only(cls, attrgetter(name), (args, inner_options))
            results.append(func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, tree_map(cls._pair, *results))

    @classmethod
    def _pair(cls, first: Any, second: Any) -> Any:
        return cls(first, second, first.shape, first.stride()) if isinstance(first, torch.Tensor) else first

    @classmethod
    def wrap(cls, dense: torch.Tensor) -> "Wrapper":
        first = dense.detach().clone()
        return cls(first, first.clone(), first.shape, first.stride())


class FunctionWrapper(Wrapper):
    """The same with a __torch_function__ that changes nothing. Dynamo has further limits for these."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


torch.serialization.add_safe_globals([Wrapper, FunctionWrapper])

PLAIN = "a plain tensor"
CONTROLS = {
    PLAIN: BUILT_IN["dense"],
    "a minimal wrapper subclass": Subject(Wrapper.wrap, attrgetter("first"), trainable=True),
    "a minimal wrapper with __torch_function__": Subject(FunctionWrapper.wrap, attrgetter("first"), trainable=True),
}
