"""What a generated program runs on. Repro scripts quote this, so it needs nothing but torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from torchconform.checks import assert_close, quantization_error, rounding

if TYPE_CHECKING:
    from torchconform.cell import Cell

Step = Callable[..., dict[str, torch.Tensor]]


class Pool:
    """Tensors by name, each beside a dense twin. A step names its arguments and its results."""

    def __init__(self, cell: Cell, **tensors: torch.Tensor) -> None:
        self.cell, self.tensors = cell, tensors
        self.twins = {name: cell.read(t).requires_grad_(t.requires_grad) for name, t in tensors.items()}

    def run(self, step: Step, kind: str, compiled: bool = True) -> None:
        """`kind` is that of the last result: exact, rounded, product or write. Earlier ones are exact."""
        cell, names = self.cell, list(inspect.signature(step).parameters)
        tolerance = rounding(*(self.twins[name].dtype for name in names)) + cell.subject.tolerance
        expected = step(*(self.twins[name] for name in names))
        results = (cell.compile(step) if compiled else step)(*(self.tensors[name] for name in names))
        for name, result in results.items():
            twin = expected[name]
            found, wanted = (list(result.shape), result.dtype), (list(twin.shape), twin.dtype)
            assert found == wanted, f"{name} has shape and dtype {found}, and its twin {wanted}"
        values, tolerance = cell.read(result), max(tolerance, rounding(twin.dtype))
        if kind == "write" and type(result) is not torch.Tensor:
            error = (values.float() - twin.float()).norm() / max(twin.float().norm(), twin.numel() ** 0.5, 1)
            allowed = (1.5 if twin.numel() > 1000 else 4) * quantization_error(cell) + tolerance
            assert error <= allowed, f"the write to {name} has a relative error of {error:.2g}, above {allowed:.2g}"
        elif kind != "exact":
            assert_close(values, twin.detach(), tolerance, name)
        if twin.requires_grad:
            weights = cell.dense(*twin.shape, dtype=twin.dtype)
            for output in (twin, result):
                (output * weights).sum().backward()
            for x in (x for x in names if self.twins[x].requires_grad):
                ours, theirs = self.tensors[x].grad, self.twins[x].grad
                assert ours is not None and theirs is not None, f"{x} got no gradient through {name}"  # noqa: PT018
                assert_close(cell.read(ours), theirs, tolerance, f"the gradient of {x} through {name}")
        elif kind != "exact" and not torch.equal(twin, values):
            # From here on the twin holds what was really stored, so no later check has to allow for this loss.
            twin.copy_(values)
        self.tensors.update(results)
        self.twins.update(expected)
        last = name
        for name, tensor in self.tensors.items():
            if not tensor.requires_grad:
                exact = type(tensor) is not torch.Tensor
                what = name if name in results else f"{name}, after the step that gave {last}"
                assert_close(cell.read(tensor), self.twins[name], 0 if exact else rounding(tensor.dtype), what)
