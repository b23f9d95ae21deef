"""Conformance tests for PyTorch tensor subclasses. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

from torchconform.plan.catalog import each, eager_only, part_of, settings
from torchconform.subjects import Subject

if TYPE_CHECKING:
    from torchconform.trial.cell import Cell

__all__ = ["Cell", "Subject", "each", "eager_only", "part_of", "settings"]


def __getattr__(name: str) -> Any:
    if name == "Cell":
        from torchconform.trial.cell import Cell

        return Cell
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
