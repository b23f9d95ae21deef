"""What a generated program runs on. Repro scripts quote this, so it needs nothing but torch."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from torchconform.checks import assert_close, is_plain, quantization_error, rounding
from torchconform.trial.compare import difference, snapshots

if TYPE_CHECKING:
    from torchconform.trial.cell import Cell

StepFunction = Callable[..., dict[str, torch.Tensor]]


class Pool:
    """Tensors by name, each beside a dense twin. A step names its arguments and its results."""

    def __init__(self, cell: Cell, **tensors: torch.Tensor) -> None:
        self.cell, self.tensors = cell, tensors
        self.twins = {name: cell.read(t).requires_grad_(t.requires_grad) for name, t in tensors.items()}

    def assert_step(self, step: StepFunction, kind: str, compiled: bool = True) -> None:
        """`kind` is that of the last result: exact, rounded, product or write. Earlier ones are exact."""
        cell, names = self.cell, list(inspect.signature(step).parameters)
        tolerance = rounding(*(self.twins[name].dtype for name in names)) + cell.subject.tolerance
        expected = step(*(self.twins[name] for name in names))
        results = (cell.compile(step) if compiled else step)(*(self.tensors[name] for name in names))
        for name, result in results.items():
            twin = expected[name]
            # Without their values, which are compared once the twin has taken over what the step lost.
            ours, theirs = (snapshots(tensor, lambda _: None) for tensor in (result, twin))
            found = difference(ours, theirs, name, 0)
            assert not found, found.message
        values, tolerance = cell.read(result), max(tolerance, rounding(twin.dtype))
        if kind == "write" and not is_plain(result):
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
                grad, twin_grad = self.tensors[x].grad, self.twins[x].grad
                assert grad is not None and twin_grad is not None, f"{x} got no gradient through {name}"  # noqa: PT018
                assert_close(cell.read(grad), twin_grad, tolerance, f"the gradient of {x} through {name}")
        elif kind != "exact" and not torch.equal(twin, values):
            # From here on the twin holds what was really stored, so no later check has to allow for this loss.
            twin.copy_(values)
        self.tensors.update(results)
        self.twins.update(expected)
        last = name
        for name, tensor in self.tensors.items():
            if not tensor.requires_grad:
                what = name if name in results else f"{name}, after the step that gave {last}"
                assert_close(
                    cell.read(tensor), self.twins[name], rounding(tensor.dtype) if is_plain(tensor) else 0, what
                )
