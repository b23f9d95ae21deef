"""Assertions for cases. Repro scripts quote these, so they need nothing but torch."""

from typing import TYPE_CHECKING, Any
from unittest import SkipTest

import torch
from torch.utils._pytree import tree_leaves

if TYPE_CHECKING:
    from torchconform.trial.cell import Cell

# The relative error that rounding may cause in one product of matrices. Sound linears stay near half of
# it in the 16-bit types, and all three reject an error of 1%.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 8e-3}
READS_BACK_WRONG = "It reads back with other values than it was built from"


class WrongValues(AssertionError):
    """It keeps the values, so that they can be compared with a control's wrong values."""

    def __init__(self, message: str, values: torch.Tensor, right: torch.Tensor, tolerance: float) -> None:
        super().__init__(message)
        self.values, self.right, self.tolerance = values, right, tolerance
        # The least bound under which these values would have passed, if a `Subject`'s tolerance is a part of it.
        self.explained_by = 0.0
        # What the comparison multiplied that tolerance by.
        self.depth = 1.0
        # Set where the check itself knows the cause.
        self.cause = ""


def is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def rounding(*dtypes: torch.dtype | None) -> float:
    """The tolerance for a path through these dtypes."""
    return max(ROUNDING.get(dtype, 0.0) for dtype in dtypes if dtype)


def assert_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str, depth: float = 0) -> None:
    """Bound the error's relative norm, and each element more loosely. A tolerance of 0 asks for equality.

    `depth` is how many times the subject's own tolerance went into this one.
    """
    assert actual.shape == expected.shape, f"{what}: shape {list(actual.shape)}, not {list(expected.shape)}"
    if torch.equal(actual.cpu(), expected.cpu()):
        return
    # Without the cap, a large tolerance would let a result of zeros pass.
    tolerance = min(tolerance, 0.9)
    values, expected = actual.cpu().double(), expected.cpu().double()
    error = (values - expected).abs().masked_fill((values == expected) | values.isnan() & expected.isnan(), 0)
    size = expected.nan_to_num(0, 0, 0).abs()
    scale = 4 * (size + size.square().mean().sqrt())
    if not ((error <= tolerance * scale).all() and error.norm() <= tolerance * size.norm()):
        message = (
            f"{what}: {int((~(error <= tolerance * size)).sum())} of {error.numel()} values differ, by up to "
            f"{error.max():.3g}. The relative error is {error.norm() / size.norm():.2g}; {tolerance:.2g} is allowed"
        )
        wrong = WrongValues(message, actual, expected, tolerance)
        if depth:
            wrong.explained_by = float(max((error / scale).max(), error.norm() / size.norm()))
            wrong.depth = depth
        raise wrong


def assert_equal(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    assert_close(actual, expected, 0.0, what)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def quantization_error(cell: Cell) -> float:
    """What the subject loses of an ordinary weight."""
    source = cell.dense(256, 128)
    if not cell.subject.is_layer:
        return relative_error(cell.read(cell.build(source)), source)
    layer = torch.nn.Linear(128, 256, bias=False, device="meta")
    layer.weight = torch.nn.Parameter(source.clone())
    return relative_error(cell.read_layer(cell.convert(torch.nn.Sequential(layer))[0], 128), source)


def assert_resembles(
    cell: Cell,
    actual: torch.Tensor,
    source: torch.Tensor,
    what: str,
    through: torch.dtype | None = None,
    writes: int = 1,
) -> None:
    """Storing `source` lost little more than the subject loses of an ordinary weight, in each of `writes`."""
    assert actual.shape == source.shape, f"{what}: shape {list(actual.shape)}, not {list(source.shape)}"
    error, usual = relative_error(actual, source), quantization_error(cell)
    # Zeros have a relative error of 1, and must not pass for even the coarsest subject.
    allowed = min(writes * (1.5 * usual + rounding(cell.dtype, through)) + (0.01 if usual else 0), 0.95)
    if not error <= allowed:
        message = f"{what}: the relative error is {error:.2g}, where an ordinary weight's is {usual:.2g}"
        wrong = WrongValues(message, actual, source, allowed)
        wrong.cause = READS_BACK_WRONG if usual > cell.subject.max_error else ""
        raise wrong


def assert_updated(
    cell: Cell, actual: torch.Tensor, before: torch.Tensor, expected: torch.Tensor, what: str, writes: int = 1
) -> None:
    """A write changed the values `before` into about `expected`.

    A coarse subject loses as much by storing as by dropping a small update, so the change itself is measured too.
    """
    assert_resembles(cell, actual, expected, what, writes=writes)
    made, asked = actual.double() - before.double(), expected.double() - before.double()
    share = float((made * asked).sum() / asked.square().sum())
    assert 0.5 <= share <= 1.5, f"{what}: it changed by {share:.0%} of what the write asks for"


def assert_same_type(result: torch.Tensor, source: torch.Tensor, what: str) -> None:
    actual, expected = (torch.Tensor if type(t) is torch.nn.Parameter else type(t) for t in (result, source))
    assert actual is expected, f"{what} has the type {actual.__name__}, not {expected.__name__}"


def inner_tensors(tensor: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    """The plain tensors that hold the data, by name, through any depth of wrappers."""
    if not isinstance(tensor, torch.Tensor):
        return {}
    if is_plain(tensor):
        return {prefix or "the tensor itself": tensor}
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    found = {} if is_wrapper else {prefix or "the tensor itself": tensor}
    for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor):
        for index, part in enumerate(tree_leaves(getattr(tensor, name))):
            found.update(inner_tensors(part, f"{prefix}.{name}{f'[{index}]' if index else ''}".lstrip(".")))
    return found


def visible_inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """As `inner_tensors`, for a rule that would hold for no reason if none were found."""
    if not (found := inner_tensors(tensor)):
        raise SkipTest("no inner tensor can be found, through __tensor_flatten__ or among its attributes")
    return found


def flattened(tensor: Any) -> tuple[list[str], Any]:
    """What `__tensor_flatten__` gives. A rule about that does not apply to a tensor without it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        raise SkipTest("the tensor has no __tensor_flatten__")
    return tensor.__tensor_flatten__()


def assert_on_device(tensor: torch.Tensor, device: str) -> None:
    assert tensor.device.type == device, f"the result is on {tensor.device}, not on {device}"
    left = [name for name, inner in visible_inner_tensors(tensor).items() if inner.device.type != device]
    assert not left, f"the result claims to be on {device}, but these inner tensors are not: {', '.join(left)}"


def assert_pinned(tensor: torch.Tensor) -> None:
    left = [name for name, inner in visible_inner_tensors(tensor).items() if inner.numel() and not inner.is_pinned()]
    assert not left, f"these inner tensors are not pinned: {', '.join(left)}"


def overwrite(cell: Cell, tensor: torch.Tensor) -> None:
    """Give the tensor new values, by the first kind of write that it takes."""
    before, refusals = cell.read(tensor), []
    source = cell.dense(*tensor.shape, dtype=tensor.dtype, std=3).to(tensor.device)
    writes = [
        lambda: tensor.copy_(source if is_plain(tensor) else cell.build(source)),
        lambda: tensor.copy_(source),
        lambda: tensor.mul_(-2),
        lambda: tensor.add_(source),
        lambda: tensor.neg_(),
        lambda: tensor.fill_(1.5),
        lambda: tensor.zero_(),
    ]
    for write in writes:
        try:
            with torch.no_grad():
                write()
        except (NotImplementedError, TypeError) as refusal:
            refusals.append(refusal)
            continue
        if not torch.equal(cell.read(tensor), before):
            return
    if len(refusals) == len(writes):
        raise refusals[1]
    # The topic `write` blames the subject for that.
    raise SkipTest("no write has an effect, so none can show what is shared")


def assert_unchanged(cell: Cell, tensor: torch.Tensor, before: torch.Tensor, what: str) -> None:
    """For a tensor that a write should not have reached. Which values it got instead does not matter."""
    try:
        assert_equal(cell.read(tensor), before, what)
    except WrongValues as changed:
        raise AssertionError(str(changed)) from None


def assert_independent(cell: Cell, copy: torch.Tensor, source: torch.Tensor, what: str) -> None:
    """Overwrite `copy`, and see that `source` stays. Shared memory is a fault only when a write shows it."""
    before = cell.read(source)
    overwrite(cell, copy)
    assert_unchanged(cell, source, before, f"the source, after a write to {what}")


def assert_is_linear(
    cell: Cell, output: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, what: str, bias: torch.Tensor | None = None
) -> None:
    """The output was computed from the values that the weight has now."""
    expected = torch.nn.functional.linear(x.detach(), cell.read(weight), bias)
    assert_close(cell.read(output), expected, rounding(cell.dtype, x.dtype) + cell.subject.tolerance, what, depth=1)


def other_dtype(cell: Cell) -> torch.dtype:
    return torch.bfloat16 if cell.dtype == torch.float32 else torch.float32
