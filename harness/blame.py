"""Naming the first call that goes wrong in eager mode, so that the many cells it fails read as one finding."""

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torchconform.catalog import Case
from torchconform.cell import Cell, is_plain, leaves
from torchconform.checks import relative_error
from torchconform.subjects import Subject
from torchconform.trial import run_trial


class _CrossCheck(TorchFunctionMode):
    """Repeats each call that is given the subclass on dense values, until the two results differ."""

    def __init__(self, subject: Subject, dtype: torch.dtype, device: str) -> None:
        super().__init__()
        self.setup = (subject, dtype, device, 0)
        self.culprit = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        given = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        # Attributes and readings are not calls of the case's, and an empty tensor has no values to compare.
        if self.culprit or all(map(is_plain, given)) or name in ("__get__", "dequantize") or "empty" in name:
            return func(*args, **kwargs)
        with torch.random.fork_rng(devices=[]):
            twin = Cell(*self.setup)
            cell = Cell(*self.setup, twin=twin)
        dense = None
        with contextlib.suppress(Exception):
            dense = tree_map_only(torch.Tensor, twin.read, (args, kwargs))
        result = func(*args, **kwargs)
        with contextlib.suppress(Exception):
            if dense and _differs(cell, twin, name, result, func(*dense[0], **dense[1])):
                self.culprit = name
        return result


def _differs(cell: Cell, twin: Cell, name: str, result: Any, expected: Any) -> bool:
    if name.endswith("_") and not name.endswith("__"):
        # A write is lossy, but not by more than the subject may ever lose.
        return relative_error(cell.read(result), expected) > cell.subject.max_error
    if not isinstance(result, torch.Tensor | tuple) or "rand" in name:
        return False
    twin.assert_agrees(expected, "")
    cell.assert_agrees(result, "", exact=name == "clone")
    return any(not mismatch.check.startswith("requires_grad") for mismatch in cell.mismatches)


def first_wrong_call(case: Case, subject: Subject, dtype: str, device: str) -> str:
    with _CrossCheck(subject, getattr(torch, dtype), device) as check:
        run_trial(case, subject, dtype, device, "eager")
    return check.culprit
