"""Naming the first call that goes wrong in eager mode, so that the many cells it fails read as one finding."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torchconform.catalog import Case
from torchconform.cell import Cell, is_plain, leaves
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
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").replace("__matmul__", "matmul")
        # A write is lossy, and an empty tensor has no values to compare.
        comparable = (
            (not name.endswith("_") or name == "__getitem__") and "empty" not in name and name != "dequantize"
        )
        given = [leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        if comparable and not self.culprit and isinstance(result, torch.Tensor | tuple):
            if not all(map(is_plain, given)) and self._differs(func, args, kwargs, result):
                self.culprit = name
        return result

    def _differs(self, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        with torch.random.fork_rng(devices=[]):
            twin = Cell(*self.setup)
            cell = Cell(*self.setup, twin=twin)
        try:
            dense_args, dense_kwargs = tree_map_only(torch.Tensor, twin.read, (args, kwargs))
            twin.assert_agrees(func(*dense_args, **dense_kwargs), "")
            cell.assert_agrees(result, "")
        except Exception:
            return False
        return any(not mismatch.check.startswith("requires_grad") for mismatch in cell.mismatches)


def first_wrong_call(case: Case, subject: Subject, dtype: str, device: str) -> str:
    with _CrossCheck(subject, getattr(torch, dtype), device) as check:
        run_trial(case, subject, dtype, device, "eager")
    return check.culprit
