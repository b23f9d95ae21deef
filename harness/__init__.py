"""Conformance tests for PyTorch tensor subclasses. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from torchconform.plan.catalog import each, eager_only, part_of, settings
from torchconform.subjects import Subject

if TYPE_CHECKING:
    from torchconform.api import check_subclass
    from torchconform.trial.cell import Cell

__version__ = "0.2.0.dev0"
__all__ = ["Cell", "Subject", "check_subclass", "each", "eager_only", "part_of", "settings"]
# These are imported when they are first used.
_HOMES = {"Cell": "torchconform.trial.cell", "check_subclass": "torchconform.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
