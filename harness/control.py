"""The controls: tensors known to be sound, so that what they fail too is PyTorch's limit."""

from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from torchconform.subjects import BUILT_IN, Subject


class Wrapper(torch.Tensor):
    """The smallest traceable subclass: it holds one tensor and hands it every op."""

    inner: torch.Tensor

    @staticmethod
    def __new__(cls: Any, inner: torch.Tensor, size: Any = None, stride: Any = None) -> "Wrapper":
        return torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape if size is None else size,
            strides=inner.stride() if stride is None else stride,
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
        )

    def __init__(self, inner: torch.Tensor, size: Any = None, stride: Any = None) -> None:
        self.inner = inner

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Wrapper({self.inner!r})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Any], metadata: None, size: Any, stride: Any) -> "Wrapper":
        return Wrapper(tensors["inner"], size, stride)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        inner_args, inner_kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


def wrap(dense: torch.Tensor) -> Wrapper:
    return Wrapper(dense.clone())


torch.serialization.add_safe_globals([Wrapper])

PLAIN = "a plain tensor"
CONTROLS = {
    PLAIN: BUILT_IN["dense"],
    "a minimal wrapper subclass": Subject(wrap, read=lambda tensor: tensor.inner, trainable=True),
}
