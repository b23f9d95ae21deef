"""Assertions for cases. Repro scripts quote these, so they need nothing but torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torchconform.cell import Cell

# The relative error that rounding may cause in one product of matrices. Sound linears stay near half of
# it in the 16-bit types, and all three reject an error of 1%.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}


def rounding(*dtypes: torch.dtype | None) -> float:
    """The tolerance for a path through these dtypes."""
    return max(ROUNDING.get(dtype, 0.0) for dtype in dtypes if dtype)


def assert_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str) -> None:
    """Bound the error's relative norm, and each element more loosely. A tolerance of 0 asks for equality."""
    assert actual.shape == expected.shape, f"{what}: shape {list(actual.shape)}, not {list(expected.shape)}"
    actual, expected = actual.cpu().double(), expected.cpu().double()
    error = (actual - expected).abs().masked_fill((actual == expected) | actual.isnan() & expected.isnan(), 0)
    size = expected.nan_to_num(0, 0, 0).abs()
    close = error <= 4 * tolerance * (size + size.square().mean().sqrt())
    assert close.all() and error.norm() <= tolerance * size.norm(), (  # noqa: PT018
        f"{what}: {int((~(error <= tolerance * size)).sum())} of {error.numel()} values differ, by up to "
        f"{error.max():.3g}. The relative error is {error.norm() / size.norm():.2g}; {tolerance:.2g} is allowed"
    )


def assert_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    assert_close(actual, expected, 0.0, what)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def quantization_error(cell: Cell) -> float:
    """What the subject loses of an ordinary weight."""
    source = cell.dense(256, 128)
    return relative_error(cell.read(cell.build(source)), source)


def assert_resembles(
    cell: Cell, actual: torch.Tensor, source: torch.Tensor, what: str, through: torch.dtype | None = None
) -> None:
    """Storing `source` lost little more than the subject loses of an ordinary weight."""
    assert actual.shape == source.shape, f"{what}: shape {list(actual.shape)}, not {list(source.shape)}"
    error, usual = relative_error(actual, source), quantization_error(cell)
    assert error <= 1.5 * usual + rounding(cell.dtype, through) + (0.01 if usual else 0), (
        f"{what}: the relative error is {error:.2g}, where an ordinary weight's is {usual:.2g}"
    )


def assert_same_type(result: torch.Tensor, source: torch.Tensor, what: str) -> None:
    actual, expected = (torch.Tensor if type(t) is torch.nn.Parameter else type(t) for t in (result, source))
    assert actual is expected, f"{what} is a {actual.__name__}, not a {expected.__name__}"


def inner_tensors(tensor: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The plain tensors that hold the data, by name, through any depth of wrappers."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {prefix or "the tensor itself": tensor} if isinstance(tensor, torch.Tensor) else {}
    found = {}
    for name in tensor.__tensor_flatten__()[0]:
        found.update(inner_tensors(getattr(tensor, name), f"{prefix}.{name}".lstrip(".")))
    return found


def assert_on_device(tensor: torch.Tensor, device: str) -> None:
    assert tensor.device.type == device, f"the result is on {tensor.device}, not on {device}"
    left = [name for name, inner in inner_tensors(tensor).items() if inner.device.type != device]
    assert not left, f"the result claims to be on {device}, but these inner tensors are not: {', '.join(left)}"


def assert_pinned(tensor: torch.Tensor) -> None:
    left = [name for name, inner in inner_tensors(tensor).items() if inner.numel() and not inner.is_pinned()]
    assert not left, f"these inner tensors are not pinned: {', '.join(left)}"


def overwrite(cell: Cell, tensor: torch.Tensor) -> None:
    """Give the tensor new values, by whichever copy_ it takes."""
    before = cell.read(tensor)
    source = cell.dense(*tensor.shape, dtype=tensor.dtype, std=3).to(tensor.device)
    with torch.no_grad():
        try:
            tensor.copy_(source if type(tensor) is torch.Tensor else cell.build(source))
        except NotImplementedError:
            tensor.copy_(source)
    if torch.equal(cell.read(tensor), before):
        # The topic `write` blames the subject for that.
        raise NotImplementedError("copy_ has no effect, so no write can show what is shared")


def assert_independent(cell: Cell, copy: torch.Tensor, source: torch.Tensor, what: str) -> None:
    """Overwrite `copy`, and see that `source` stays. Shared memory is a fault only when a write shows it."""
    before = cell.read(source)
    overwrite(cell, copy)
    assert_equal(cell.read(source), before, f"the source, after a write to {what}")


def assert_is_linear(cell: Cell, output: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, what: str) -> None:
    """The output was computed from the values that the weight has now."""
    expected = torch.nn.functional.linear(x.detach(), cell.read(weight))
    assert_close(cell.read(output), expected, rounding(cell.dtype, x.dtype) + cell.subject.tolerance, what)


def other_dtype(cell: Cell) -> torch.dtype:
    return torch.bfloat16 if cell.dtype == torch.float32 else torch.float32
