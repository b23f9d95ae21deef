"""A call that a plain tensor rejects is rejected."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only, settings

# A valid call, and a mistaken form of it. The weight is 256 x 128, and x is 8 x 128.
MISTAKES = {
    "wider_input": (lambda x, w: F.linear(x, w), lambda x, w: F.linear(torch.cat([x, x], dim=1), w)),
    "narrower_input": (lambda x, w: F.linear(x, w), lambda x, w: F.linear(x[:, :64], w)),
    "bias_size": (lambda x, w: F.linear(x, w, x[:2].flatten()), lambda x, w: F.linear(x, w, x[0])),
    "input_dtype": (lambda x, w: F.linear(x, w), lambda x, w: F.linear(x.double(), w)),
    "matmul_sizes": (lambda x, w: x.view(4, 256) @ w, lambda x, w: x @ w),
    "view_size": (lambda x, w: w.view(256, 128), lambda x, w: w.view(100, 128)),
    "view_of_t": (lambda x, w: (w.t(), w.view(-1)), lambda x, w: w.t().view(-1)),
    "beyond_the_storage": (
        lambda x, w: w.as_strided((256, 128), (128, 1)),
        lambda x, w: w.as_strided((512, 128), (128, 1)),
    ),
    "row_out_of_range": (lambda x, w: w[255], lambda x, w: w[256]),
    "dimension_out_of_range": (lambda x, w: w.transpose(0, 1), lambda x, w: w.transpose(0, 2)),
    "copy_size": (lambda x, w: w.copy_(x.repeat(32, 1)).shape, lambda x, w: w.copy_(x)),
    "copy_same_numel": (lambda x, w: w.copy_(x.repeat(32, 1)).shape, lambda x, w: w.copy_(x.repeat(16, 2))),
}


@eager_only
@settings(harm="lenient")
@each(MISTAKES)
def test_call(cell: Cell, calls: tuple[Callable[..., Any], Callable[..., Any]]) -> None:
    """A call that a plain tensor rejects raises, and changes nothing.

    Check shapes and dtypes before reshaping or casting them into agreement.
    """
    valid, mistake = calls
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    # A subject that raises for the valid call too has not noticed the mistake.
    cell.assert_agrees(valid(x, cell.subclass(256, 128)), "the result of the valid call")
    _assert_raises(lambda: mistake(x, weight))
    cell.assert_agrees(weight, "the weight, after the rejected call", exact=True)


@eager_only
@settings(harm="lenient")
def test_copy_from_another_shape(cell: Cell) -> None:
    """copy_ rejects an instance of another shape, though its packed data may be of the same size."""
    weight, source = cell.subclass(256, 128), cell.subclass(128, 256)
    cell.subclass(256, 128).copy_(weight)
    _assert_raises(lambda: weight.copy_(source))
    cell.assert_agrees(weight, "the weight, after the rejected call", exact=True)


def _assert_raises(call: Callable[[], torch.Tensor]) -> None:
    try:
        call()
    except RecursionError, torch.OutOfMemoryError:
        raise
    except RuntimeError, ValueError, TypeError, IndexError, AssertionError:
        # Any other exception, such as a NameError, is a crash on the way to rejecting the call.
        return
    raise AssertionError("a call that a plain tensor rejects returned a result, and should have raised")
