"""Naming the first call that goes wrong in eager mode, so that the many cells it fails read as one finding."""

import contextlib
import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchconform.checks import is_plain, relative_error, rounding
from torchconform.trial import building
from torchconform.trial.compare import difference, snapshots
from torchconform.trial.run import Attempt
from torchconform.verdict.records import Trial


def find_wrong_call(attempt: Attempt) -> Trial:
    with _CrossCheck(attempt) as check:
        attempt.run()
    return Trial(finished=True, wrong_call=check.culprit)


class _CrossCheck(TorchFunctionMode):
    """Repeats each call that is given the subclass on dense values, until the two results differ."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        self._subject, self._dtype = attempt.subject, getattr(torch, attempt.dtype)
        self._read = functools.partial(building.read, attempt.subject)
        self.culprit = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        # Attributes and readings are not calls of the case's, and an empty tensor has no values to compare.
        if self.culprit or all(map(is_plain, given)) or name in ("__get__", "dequantize") or "empty" in name:
            return func(*args, **kwargs)
        dense = None
        with contextlib.suppress(Exception):
            dense = tree_map_only(torch.Tensor, self._read, (args, kwargs))
        result = func(*args, **kwargs)
        with contextlib.suppress(Exception):
            if dense and self._differs(name, result, func(*dense[0], **dense[1])):
                self.culprit = name
        return result

    def _differs(self, name: str, result: Any, expected: Any) -> bool:
        if name.endswith("_") and not name.endswith("__"):
            # A write is lossy, but not by more than the subject may ever lose.
            return relative_error(self._read(result), expected) > self._subject.max_error
        if not isinstance(result, torch.Tensor | tuple) or "rand" in name:
            return False
        ours, theirs = (snapshots(value, self._read) for value in (result, expected))
        found = difference(ours, theirs, "", rounding(self._dtype), self._subject.tolerance, exact=name == "clone")
        return found is not None and not found.check.startswith("requires_grad")
