"""Sending a subject that workers cannot import, such as one from a notebook, to them by value."""

import functools
import inspect
import marshal
import pickle
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch

from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line
from torchconform.trial.owners import tensor_subclasses


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        # The classes and functions of `__main__` that have gone along.
        self.definitions: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            return _op, (str(value),)
        if type(value) is torch._ops._OpNamespace:
            return _op, (value.name,)
        if value is torch.ops:
            return _op, ("",)
        if type(value) is CodeType:
            # cloudpickle would drop the name of its file, which a finding shows.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is ForwardRef:
            # One in a dataclass's field holds the whole scope that it was written in.
            return ForwardRef, (value.__forward_arg__,)
        if (
            inspect.isfunction(value)
            and getattr(value, "_torchdynamo_disable", False)
            and hasattr(value, "__wrapped__")
        ):
            return torch.compiler.disable, (value.__wrapped__, getattr(value, "_torchdynamo_disable_recursive", True))
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == "__main__":
            self.definitions[value.__name__] = value
        try:
            return super().reducer_override(value)
        except NameError:
            # cloudpickle evaluates a function's annotations, which may name what only a type checker imports.
            value.__annotations__ = get_annotations(value, format=Format.STRING)
            return super().reducer_override(value)


def _op(name: str) -> Any:
    return functools.reduce(getattr, filter(None, name.split(".")), torch.ops)


def send(subject: object, name: str, path: Path, hidden_module: ModuleType | None) -> None:
    """Workers then find it as `__main__.NAME`. What it needs of `hidden_module` goes by value too."""
    if hidden_module:
        cloudpickle.register_pickle_by_value(hidden_module)
    safe = [each for each in torch.serialization.get_safe_globals() if getattr(each, "__module__", "") == "__main__"]
    with path.open("wb") as file:
        pickler = _Pickler(file)
        try:
            pickler.dump((subject, safe))
        except Exception as error:
            reason = one_line(f"{type(error).__name__}: {error}")
            raise UsageError(f"cannot send the subject to the workers ({reason}): define it in a module") from error
        main = vars(sys.modules["__main__"])
        pickler.dump(
            {key: each for key, each in pickler.definitions.items() if main.get(key) is each} | {name: subject}
        )


def receive(path: Path) -> None:
    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        torch.serialization.add_safe_globals(unpickler.load()[1])
        # Saving a tensor looks its class up there.
        vars(sys.modules["__main__"]).update(unpickler.load())


def refuse_stranded_handlers(homes: set[str]) -> None:
    """Workers import a library afresh, so a handler that one of these modules has added to it would be missing."""

    def functions_in(value: Any, depth: int) -> Iterator[Any]:
        if inspect.isfunction(function := value.__func__ if type(value) is classmethod else value):
            yield function
        for inner in list(value.values()) if depth and isinstance(value, dict) else ():
            yield from functions_in(inner, depth - 1)

    for kind in tensor_subclasses():
        tables = [kind, sys.modules.get(kind.__module__)] if kind.__module__ not in homes else []
        for function in (each for table in filter(None, tables) for each in functions_in(dict(vars(table)), 3)):
            if function.__module__ in homes:
                added = f"{function.__name__} was added to {kind.__name__} from {function.__module__}"
                raise UsageError(f"{added}, where the workers cannot see it: define it in a module with the subject")
