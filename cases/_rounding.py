"""Seeing whether two ways to one product round alike, where a tolerance lets each differ from the dense answer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from torchconform import Cell
from torchconform.checks import relative_error, rounding

# Every so many features, the input has an outlier and the weight has zeros.
SPACING = 32


def revealing_weight(cell: Cell, outputs: int, inputs: int) -> torch.Tensor:
    source = cell.dense(outputs, inputs, std=0.1)
    return cell.build(source.index_fill(1, torch.arange(0, inputs, SPACING, device=source.device), 0))


def revealing_input(cell: Cell, features: int) -> torch.Tensor:
    """Its outliers add nothing to the product, but make quantizing it coarse enough to show in bfloat16."""
    x = cell.dense(8, features).clone()
    if cell.subject.tolerance:
        x[:, ::SPACING] = 32
    return x


def assert_rounds_alike(
    cell: Cell,
    result: torch.Tensor,
    usual: Callable[[], torch.Tensor],
    x: torch.Tensor,
    values: torch.Tensor,
    what: str,
) -> None:
    """`result` is much nearer to what `usual` gives than either is to the product of `x` with the dense `values`."""
    result, first, second = (cell.read(tensor) for tensor in (result, usual(), usual()))
    errors = [relative_error(side, F.linear(x, values)) for side in (result, first)]
    # A few inputs may round to the other neighbour, and a subject that rounds at random differs even from itself.
    allowed = 2 * rounding(cell.dtype) + max(errors) / 2 + relative_error(second, first)
    assert (apart := relative_error(result, first)) <= allowed, (
        f"{what}: it differs by {apart:.2g} from F.linear with the weight alone. From the dense answer, the two "
        f"differ by {errors[0]:.2g} and {errors[1]:.2g}"
    )
