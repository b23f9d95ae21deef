"""Building the subclass from the values and shapes that real weights have."""

from collections.abc import Callable

import torch

from torchconform import Cell, each, eager_only, part_of, settings
from torchconform.checks import (
    READS_BACK_WRONG,
    assert_equal,
    assert_resembles,
    quantization_error,
    relative_error,
    visible_inner_tensors,
)

SHARED_CAUSE = READS_BACK_WRONG

SHAPES = {
    "odd": (37, 51),
    "small": (3, 5),
    "one_row": (1, 16384),
    "one_column": (16384, 1),
    "vector": (16384,),
    "rank_3": (4, 64, 128),
    "rank_4": (16, 8, 2, 128),
    "ragged_blocks": (129, 200),
}

LAYOUTS = {
    "transposed": lambda t: t.t(),
    "every_other": lambda t: t[:, ::2],
    "offset": lambda t: t[128:],
}


@eager_only
@settings(harm="values")
def test_resembles(cell: Cell) -> None:
    """The value read back resembles the source, and is not systematically too large, too small or shifted.

    Round to the nearest code, and clamp before casting: a cast truncates, and wraps around.
    """
    source = cell.dense(256, 128)
    assert_unbiased(cell, cell.read(cell.build(source)), source)


def assert_unbiased(cell: Cell, values: torch.Tensor, source: torch.Tensor) -> None:
    values, source = values.double(), source.double()
    error = relative_error(values, source)
    assert error <= cell.subject.max_error, f"the relative error is {error:.2g}; {cell.subject.max_error} is allowed"
    # The best possible quantizer shrinks its values by the square of its error.
    slope = float((values * source).sum() / source.square().sum())
    assert abs(slope - 1) <= 0.005 + 2 * error**2, f"the values come back {slope:.3f} times as large"
    flipped = int((values * source < 0)[source.abs() > 2].sum())
    assert not flipped, f"{flipped} of the largest values come back with the other sign"
    shift = float((values - source).mean())
    assert abs(shift) <= 0.002 + error / 2, f"the values come back shifted by {shift:.2g}"


@eager_only
def test_leaves_its_source(cell: Cell) -> None:
    """Building does not change the source.

    Tensor.float() and Tensor.contiguous() may return the source itself, so avoid in-place ops on them.
    """
    source = cell.dense(256, 128)
    before = source.clone()
    cell.build(source)
    assert_equal(source, before, "the source")


@eager_only
def test_reads_the_same_twice(cell: Cell) -> None:
    """Reading the value back does not change it."""
    weight = cell.subclass(256, 128)
    assert_equal(cell.read(weight), cell.read(weight), "the second reading")


@eager_only
@settings(harm="values")
def test_zeros(cell: Cell) -> None:
    """Zeros read back as zeros.

    The scale of an all-zero block is 0, and dividing by it gives NaN.
    """
    largest = cell.read(cell.build(cell.dense(256, 128) * 0)).abs().max()
    assert largest <= 1e-6, f"zeros read back as values up to {largest:.2g}"


@eager_only
@each({"zero": 0.0, "positive": 1.5, "negative": -1.5})
def test_constant_rows(cell: Cell, value: float) -> None:
    """Rows that hold a single value are kept, and do not spoil the others.

    Their range is 0, and dividing by it gives NaN.
    """
    source = cell.dense(256, 128)
    source[3], source[64:96] = value, value
    assert_resembles(cell, cell.read(cell.build(source)), source, "the value read back")


@eager_only
@each({"tiny": 1e-3, "large": 1e3})
def test_scaled(cell: Cell, std: float) -> None:
    """Tiny and large weights are kept as well as ordinary ones.

    Compute scales in float32, and keep any lower bound on them far below real weights.
    """
    source = cell.dense(256, 128, std=std)
    assert_resembles(cell, cell.read(cell.build(source)), source, "the value read back")


@eager_only
@each({"positive": 40.0, "negative": -40.0})
@settings(harm="values")
def test_outlier(cell: Cell, value: float) -> None:
    """An outlier keeps its sign and about its size, and every value stays finite.

    Take the scale from the largest magnitude, and clamp the codes before casting them.
    """
    source = cell.dense(256, 128)
    source[5, 7] = value
    values = cell.read(cell.build(source))
    assert values.isfinite().all(), f"{int((~values.isfinite()).sum())} values are not finite"
    allowed = 0.1 + 2 * quantization_error(cell)
    assert abs(values[5, 7] / value - 1) <= allowed, f"{value:g} reads back as {values[5, 7]:.3g}"


@eager_only
@each({"one": 1.0, "odd": 255 / 128})
def test_clipped(cell: Cell, bound: float) -> None:
    """A weight that was clipped, so that its two extremes are equally large, is kept as well as any other.

    Both can round away from zero, which takes one code more than there is. Clamp before casting.
    """
    source = cell.dense(256, 128).clamp(-bound, bound)
    assert_resembles(cell, cell.read(cell.build(source)), source, "the value read back")


@eager_only
@each(SHAPES)
def test_shape(cell: Cell, shape: tuple[int, ...]) -> None:
    """A tensor of any shape is kept whole, or is refused.

    Pad the last block, and drop the padding when reading.
    """
    source = cell.dense(*shape)
    values = cell.read(cell.build(source))
    # A few values are too few for their error to be typical.
    if source.numel() < 1000:
        assert values.shape == source.shape, f"it reads back with shape {list(values.shape)}"
        error = relative_error(values, source)
        assert error <= 0.02 + 3 * quantization_error(cell), f"the relative error is {error:.2g}"
    else:
        assert_resembles(cell, values, source, "the value read back")


@eager_only
def test_empty(cell: Cell) -> None:
    """A tensor with no elements reads back with its shape, or is refused."""
    values = cell.read(cell.build(cell.dense(0, 128)))
    assert values.shape == (0, 128), f"it reads back with shape {list(values.shape)}"


@eager_only
@each(LAYOUTS)
def test_strided(cell: Cell, view: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """A source that is a view is read by its strides and offset."""
    source = view(cell.dense(256, 256))
    assert_resembles(cell, cell.read(cell.build(source)), source, "the value read back")


@eager_only
def test_nan_is_not_hidden(cell: Cell) -> None:
    """A NaN in the source is refused, or shows in the value read back, or leaves the other values right."""
    source = cell.dense(256, 128)
    assert cell.read(cell.build(source)).isfinite().all(), "even without a NaN in the source, one is read back"
    source = source.clone()
    source[5, 7] = torch.nan
    values = cell.read(cell.build(source))
    kept = values.isfinite() & source.isfinite()
    if values.isfinite().all():
        assert_resembles(cell, values[kept], source[kept], "the other values")
    else:
        assert not values[5, 7].isfinite(), "the NaN became a number, and other values stopped being numbers"


@eager_only
@part_of("gradients")
def test_inner_tensors_need_no_grad(cell: Cell) -> None:
    """A frozen weight has no inner tensor that requires grad (pytorch/pytorch#162964).

    Autograd belongs to the wrapper alone. Detach the source before quantizing it.
    """
    from_parameter = cell.build(cell.dense(256, 128, requires_grad=True))
    for weight in (
        cell.subclass(256, 128),
        from_parameter.detach() if from_parameter.requires_grad else from_parameter,
    ):
        names = [name for name, inner in visible_inner_tensors(weight).items() if inner.requires_grad]
        assert not names, f"these inner tensors require grad: {', '.join(names)}"
