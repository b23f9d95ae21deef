"""From a subject's name to a subject that is known to work at all."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torchconform.checks import is_plain
from torchconform.plan.catalog import DTYPES
from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line
from torchconform.subjects import BUILT_IN, Subject, dequantize
from torchconform.trial.exceptions import is_installed, tensor_subclasses

# The shape of an ordinary case's weight. Block quantizers take it, and it is not square.
_SHAPE = (256, 128)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(str(error))}"


def subject_attribute(name: str) -> object:
    module_name, _, attribute = name.partition(":")
    try:
        with _no_bytecode_for_fresh_edits():
            return functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except BaseException as error:  # sys.exit and pytest.importorskip raise no Exception.
        raise UsageError(f"cannot import the subject {name}: {describe_error(error)}") from error


@functools.cache
def load_subject(name: str) -> Subject:
    found = BUILT_IN.get(name) or subject_attribute(name)
    if isinstance(found, Subject):
        return found
    if not callable(found):
        raise UsageError(f"the subject {name} is a {type(found).__name__}: it must be a function or a Subject")
    return Subject(found)


def import_subject(name: str) -> list[ModuleType]:
    """Returns the modules that are the subject's own: those of a package with a tensor subclass, and the user's."""
    earlier = set(sys.modules)
    subject = load_subject(name)
    if name in BUILT_IN:
        # A built-in subject imports its package when it is first built. `try_subject` reports a failure.
        with contextlib.suppress(Exception):
            subject.build(torch.ones(_SHAPE))
    homes = [name.partition(":")[0], *(cls.__module__ for cls in tensor_subclasses())]
    packages = {home.partition(".")[0] for home in homes} - {"torch"}
    imported = {key: module for key, module in sys.modules.items() if key not in earlier and type(module) is ModuleType}
    return [module for key, module in imported.items() if key.partition(".")[0] in packages or is_users_module(module)]


def is_users_module(module: object) -> bool:
    if type(module) is not ModuleType or not (file := vars(module).get("__file__")):
        return False
    top = module.__name__.partition(".")[0]
    # Inductor loads each kernel that it builds as a module.
    is_kernel = Path(file).is_relative_to(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return top not in ("torch", "torchconform") and not is_installed(top, file) and not is_kernel


@contextlib.contextmanager
def _no_bytecode_for_fresh_edits() -> Iterator[None]:
    """Python trusts a .pyc whose source has the same size and second, so it would miss a quick second edit."""
    write = SourceFileLoader.set_data

    def set_data(loader: SourceFileLoader, *arguments: Any, **options: Any) -> None:
        if time.time() - os.path.getmtime(loader.path) >= 2:
            write(loader, *arguments, **options)

    SourceFileLoader.set_data = set_data  # type: ignore[assignment]
    try:
        yield
    finally:
        SourceFileLoader.set_data = write  # type: ignore[method-assign]


def try_subject(name: str, device: str) -> list[str]:
    """Build an ordinary weight and read it back. Returns the dtypes in which it can be built."""
    subject, failures, taken = load_subject(name), [], list[str]()
    dtypes = [dtype for dtype in DTYPES if subject.dtypes is None or getattr(torch, dtype) in subject.dtypes]
    if not dtypes:
        raise UsageError(f"the dtypes of the subject {name} include none of torch.{', torch.'.join(DTYPES)}")
    for dtype in dtypes:
        try:
            tensor = subject.build(torch.randn(_SHAPE, dtype=getattr(torch, dtype), device=device))
        except BaseException as error:
            failures.append(describe_error(error))
        else:
            if not taken:
                _check_built(name, subject, tensor)
            # Returning a plain tensor is a way to decline a dtype.
            if name == "dense" or not is_plain(tensor):
                taken.append(dtype)
    if not taken:
        shape = list(_SHAPE)
        raise UsageError(f"the subject {name} cannot be built from a {device} tensor of shape {shape}: {failures[0]}")
    return taken


def _check_built(name: str, subject: Subject, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or (is_plain(tensor) and name != "dense"):
        raise UsageError(f"the subject {name} returned a {type(tensor).__name__}, not a tensor subclass")
    if tensor.shape != _SHAPE:
        raise UsageError(f"the subject {name} turned the shape {list(_SHAPE)} into {list(tensor.shape)}")
    reader = "dequantize()" if subject.read is dequantize else "its read function"
    advice = "Define dequantize(), or give a torchconform.Subject(build, read=...)"
    try:
        values = subject.read(tensor)
    except Exception as error:
        raise UsageError(f"cannot read the subject {name} back: {reader} raised {describe_error(error)}") from error
    if not isinstance(values, torch.Tensor) or not is_plain(values):
        kind = type(values).__name__
        raise UsageError(f"cannot read the subject {name} back: {reader} gave a {kind}, not a plain tensor. {advice}")
    if values.shape != _SHAPE:
        raise UsageError(f"the subject {name} of shape {list(_SHAPE)} reads back with shape {list(values.shape)}")
