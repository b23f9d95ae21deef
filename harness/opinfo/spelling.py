"""Writing a call of PyTorch's, and its tensors, as source text."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

# A tensor with more values is drawn at random from its range.
_LONGEST_LITERAL = 256


def tensor_source(tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> str:
    """With `shape`, other values from the same range."""
    options = f"dtype={'dtype' if tensor.dtype == torch.float32 else tensor.dtype}, device=device"
    size = tuple(tensor.shape) if shape is None else shape
    if not tensor.numel():
        return f"torch.zeros({size}, {options})"
    if shape is not None and tensor.dtype == torch.bool:
        return f"torch.rand({size}, device=device) < 0.5"
    if tensor.is_floating_point() and (shape is not None or tensor.numel() > _LONGEST_LITERAL):
        low, high = tensor.nan_to_num(0, 0, 0).aminmax()
        return f"torch.empty({size}, {options}).uniform_({low:.4g}, {high:.4g})"
    return f"torch.tensor({_rounded(tensor.tolist())}, {options})"


def _rounded(values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_rounded, values))
    return float(f"{values:.5g}") if isinstance(values, float) else values


def call_source(function: Callable[..., Any], arguments: Any, keywords: Any, names: dict[int, str]) -> str:
    """`names` has the tensors by id. OpInfo wraps many ops in a function of its own, and that is run to see inside."""
    if _public_name(function):
        return _call(function, arguments, keywords, names)
    with _Recorder(names) as recorder:
        result = function(*arguments, **keywords)
    return recorder.names.get(id(result)) or _literal(result, recorder.names)


class _Recorder(TorchFunctionMode):
    """Names each result by the expression that gave it."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = dict(names)
        # An id is only good while its object lives.
        self._results: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        expression, result = _call(func, args, kwargs or {}, self.names), func(*args, **(kwargs or {}))
        self._results.append(result)
        self.names[id(result)] = expression
        if isinstance(result, tuple | list):
            self.names.update({id(part): f"{expression}[{index}]" for index, part in enumerate(result)})
        return result


def _call(function: Any, arguments: Any, keywords: Any, names: dict[int, str]) -> str:
    name = _public_name(function) or "unknown"
    parts = [_literal(argument, names) for argument in arguments]
    parts += [f"{key}={_literal(value, names)}" for key, value in keywords.items()]
    if not name.startswith("torch.Tensor."):
        return f"{name}({', '.join(parts)})"
    # As an attribute of the tensor, so that a subclass's own method is the one that runs.
    attribute = name.removeprefix("torch.Tensor.")
    if attribute.endswith(".__get__"):
        return f"{parts[0]}.{attribute.removesuffix('.__get__')}"
    return f"{parts[0]}.{attribute}({', '.join(parts[1:])})"


def _public_name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"torch.ops.{function}"
    homes = {"torch": torch, "F": torch.nn.functional, "torch.masked": torch.masked, "operator": operator}
    name = getattr(function, "__name__", "")
    for prefix, home in (homes | {"torch.Tensor": torch.Tensor}).items():
        if getattr(home, name, None) is function:
            return f"{prefix}.{name}"
    return (resolve_name(function) or "").replace("torch.nn.functional", "F")


def _literal(value: Any, names: dict[int, str]) -> str:
    if isinstance(value, torch.Tensor):
        return names.get(id(value), "unknown")
    if isinstance(value, list | tuple):
        items = ", ".join(_literal(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    is_the_device = isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")
    return "device" if is_the_device else repr(value)
