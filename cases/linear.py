"""`F.linear` and the other products with a weight."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._rounding import assert_rounds_alike, revealing_input, revealing_weight

INPUT_SHAPES = {
    "vector": (128,),
    "one_row": (1, 128),
    "batched": (2, 4, 128),
    "one_token": (8, 1, 128),
    "many_rows": (1100, 128),
    "rank_4": (2, 2, 2, 128),
    "empty": (0, 128),
}

WEIGHT_SHAPES = {
    "square": (128, 128),
    "wide": (128, 256),
    "odd": (37, 51),
    "one_output": (1, 128),
    "ragged": (384, 192),
    "large": (1152, 1024),
}

PRODUCTS = {
    "x_wt": lambda x, w, b: x @ w.t(),
    "x_wT": lambda x, w, b: x @ w.T,
    "x_w": lambda x, w, b: x @ w,
    "w_x": lambda x, w, b: w @ x.t(),
    "mm": lambda x, w, b: torch.mm(x, w),
    "mv": lambda x, w, b: torch.mv(w, b),
    "batched": lambda x, w, b: torch.matmul(x.view(2, 4, 128), w),
    "addmm": lambda x, w, b: torch.addmm(b, x, w.t()),
    "addmm_scaled": lambda x, w, b: torch.addmm(b, x, w, beta=4, alpha=0.5),
    "linear_of_t": lambda x, w, b: F.linear(x, w.t()),
    "weight_as_input": lambda x, w, b: F.linear(w, x),
}
SPELLINGS = {
    "matmul": lambda x, w: x @ w.t(),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(256), x, w.t()),
    "batched": lambda x, w: F.linear(x.view(2, 4, 128), w).view(8, 256),
    "keywords": lambda x, w: F.linear(input=x, weight=w),
    "inference_mode": lambda x, w: torch.inference_mode()(F.linear)(x, w),
}


def test_plain(cell: Cell) -> None:
    """F.linear multiplies by the transposed weight."""
    x, weight = cell.dense(8, 128), cell.subclass(128, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)


def test_bias(cell: Cell) -> None:
    """F.linear adds a bias."""
    x, weight, bias = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256, std=4)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, bias)


def test_keyword_bias(cell: Cell) -> None:
    """F.linear adds a bias that is passed by keyword.

    __torch_function__ gets the arguments as the caller wrote them. Bind them with a function that has
    F.linear's own signature.
    """
    x, weight, bias = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256, std=4)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, bias=b), x, weight, bias)


def test_all_keywords(cell: Cell) -> None:
    """F.linear takes its input and its weight by keyword.

    Bind the arguments with a function that has F.linear's own signature.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(input=x, weight=w, bias=None), x, weight)


@each(INPUT_SHAPES)
def test_input(cell: Cell, shape: tuple[int, ...]) -> None:
    """F.linear takes an input of any rank and batch size."""
    x, weight, bias = cell.dense(*shape), cell.subclass(256, 128), cell.dense(256, std=4)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, bias)


def test_strided_input(cell: Cell) -> None:
    """F.linear takes an input that is not contiguous."""
    x, weight = cell.dense(4, 2, 128).transpose(0, 1), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)


@each(WEIGHT_SHAPES)
def test_weight(cell: Cell, shape: tuple[int, int]) -> None:
    """F.linear takes a weight of any shape that the subject can be built from."""
    x, weight, bias = cell.dense(64, shape[1]), cell.subclass(*shape), cell.dense(shape[0])
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, bias)


@each(PRODUCTS)
def test_product(cell: Cell, product: Callable[..., Any]) -> None:
    """A product of matrices uses the weight as it is given, transposed only where the caller did that."""
    cell.assert_matches_dense(product, cell.dense(8, 128), cell.subclass(128, 128), cell.dense(128))


@eager_only
def test_draws_no_random_numbers(cell: Cell) -> None:
    """F.linear leaves the random generator alone, so that dropout and checkpointing repeat."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    generators = [torch, torch.cuda] if x.is_cuda else [torch]
    before = [generator.get_rng_state() for generator in generators]
    F.linear(x, weight)
    after = [generator.get_rng_state() for generator in generators]
    assert all(map(torch.equal, after, before, strict=True)), "the random generator has advanced"


def test_two_weights(cell: Cell) -> None:
    """Two weights of one shape keep their own values within one function."""
    x, first, second = cell.dense(8, 128), cell.subclass(256, 128), cell.subclass(256, 128, std=2)
    cell.assert_matches_dense(lambda x, v, w: (F.linear(x, v), F.linear(x, w)), x, first, second)


@eager_only
@each(SPELLINGS)
def test_spellings_agree(cell: Cell, spelling: Callable[..., Any]) -> None:
    """Each way to write one product gives the same result, so none skips a rounding that the others do.

    Compute all of them in one function, below __torch_dispatch__.
    """
    x, weight = revealing_input(cell, 128), revealing_weight(cell, 256, 128)
    assert_rounds_alike(cell, spelling(x, weight), lambda: F.linear(x, weight), x, cell.read(weight), "the product")


@eager_only
def test_zero_rows(cell: Cell) -> None:
    """Rows of zeros in the input, such as padding, give the bias (pytorch/ao#4713).

    A scale that is taken from such a row is 0, and dividing by it gives NaN.
    """
    x, weight, bias = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256)
    x[4:] = 0
    cell.assert_matches_dense(lambda x, w, b: (F.linear(x, w, b), F.linear(x * 0, w, b)), x, weight, bias)


@settings(modes=("eager",), dtypes=("float16",))
def test_large_sums(cell: Cell) -> None:
    """A product that is far within float16's range does not overflow on the way (pytorch/ao#1662).

    A sum of codes is far larger than one of values. Scale before the product, or sum in float32.
    """
    x, weight = cell.dense(8, 1024, std=8).abs(), cell.build(cell.dense(128, 1024, std=0.01).abs())
    cell.assert_matches_dense(F.linear, x, weight)
