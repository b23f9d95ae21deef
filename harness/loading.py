"""From a subject's name to a subject that is known to work at all."""

import functools
import importlib
import importlib.metadata
import itertools
import sys
import time
from pathlib import Path

import torch

from torchconform.cell import is_plain
from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line
from torchconform.selection import DTYPES
from torchconform.subjects import BUILT_IN, Subject, dequantize

# The shape of an ordinary case's weight. Block quantizers take it, and it is not square.
_SHAPE = (256, 128)


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(str(error))}"


def subject_attribute(name: str) -> object:
    module_name, _, attribute = name.partition(":")
    already = set(sys.modules)
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import the subject {name}: {describe_error(error)}") from error
    _forget_racy_bytecode(set(sys.modules) - already)
    return found


@functools.cache
def load_subject(name: str) -> Subject:
    found = BUILT_IN.get(name) or subject_attribute(name)
    if isinstance(found, Subject):
        return found
    if not callable(found):
        raise UsageError(f"the subject {name} is a {type(found).__name__}: it must be a function or a Subject")
    return Subject(found)


def _forget_racy_bytecode(modules: set[str]) -> None:
    """Python trusts a .pyc whose source has the same size and second, so it would miss a quick second edit."""
    for name in modules:
        spec = vars(sys.modules[name]).get("__spec__")
        if spec and spec.cached and Path(spec.origin).exists() and time.time() - Path(spec.origin).stat().st_mtime < 2:
            Path(spec.cached).unlink(missing_ok=True)


def try_subject(name: str) -> tuple[str, str | None] | UsageError:
    """Build an ordinary weight and read it back. Returns the first dtype that works, and the subject's package.

    One dtype and device are enough: the cells of the others will be `unsupported`. An error is returned, not
    raised, since this may run in another process.
    """
    failures = []
    try:
        subject = load_subject(name)
        dtypes = [dtype for dtype in DTYPES if subject.dtypes is None or getattr(torch, dtype) in subject.dtypes]
        if not dtypes:
            raise UsageError(f"the dtypes of the subject {name} include none of torch.{', torch.'.join(DTYPES)}")
        for device, dtype in itertools.product(["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"], dtypes):
            try:
                tensor = subject.build(torch.randn(_SHAPE, dtype=getattr(torch, dtype), device=device))
            except (Exception, SystemExit) as error:
                failures.append(describe_error(error))
            else:
                _check_built(name, subject, tensor)
                return dtype, subject.package
    except UsageError as error:
        return UsageError(str(error))
    return UsageError(f"the subject {name} cannot be built from a tensor of shape {list(_SHAPE)}: {failures[0]}")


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
