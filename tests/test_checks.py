import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from torchconform.checks import assert_close, assert_equal, rounding

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def two_sound_linears(dtype, seed):
    """One scales the codes before the product, and the other after it."""
    generator = torch.Generator().manual_seed(seed)
    x, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in [(8, 128), (256,)])
    codes = torch.randint(-127, 128, (256, 128), generator=generator)
    scale = ((1 + torch.rand(256, generator=generator)) / 100).to(dtype)
    return F.linear(x, (codes * scale.float()[:, None]).to(dtype), bias), x @ codes.to(dtype).t() * scale + bias


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**31))
def test_rounding_passes_and_one_percent_does_not(dtype, seed):
    expected, actual = two_sound_linears(dtype, seed)
    assert_close(actual, expected, rounding(dtype), "it")
    with pytest.raises(AssertionError, match="relative error"):
        assert_close(actual.float() * 1.01, expected, rounding(dtype), "it")


@pytest.mark.parametrize("value", [2.0, torch.nan, torch.inf])
def test_one_bad_element_among_many_is_seen(value):
    expected = torch.ones(1_000_000)
    actual = expected.clone()
    actual[7] = value
    with pytest.raises(AssertionError, match="1 of 1000000"):
        assert_close(actual, expected, rounding(torch.bfloat16), "it")


def test_equality_is_exact_and_takes_equal_specials():
    values = torch.tensor([1.0, torch.nan, torch.inf])
    assert_equal(values, values.clone(), "it")
    with pytest.raises(AssertionError):
        assert_equal(values * (1 + 2**-23), values, "it")


def test_shapes_are_not_broadcast():
    with pytest.raises(AssertionError, match="shape"):
        assert_equal(torch.ones(1, 4), torch.ones(4), "it")
