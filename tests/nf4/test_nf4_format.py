"""What quantizing does to values: the error, the size, and the awkward inputs."""

import math

import pytest
import torch
from torch import nn

from torchconform.nf4 import NF4Tensor, codec, quantize_linears, storage, to_nf4

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def error(source, **options):
    values = to_nf4(source, **options).dequantize()
    assert (type(values), values.shape, values.dtype) == (torch.Tensor, source.shape, source.dtype)
    return ((values.double() - source.double()).norm() / source.double().norm()).item()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("std", [1e-3, 1e-1, 1, 1e2])
def test_error_on_gaussian_weights(dtype, std):
    assert 0.09 < error((std * torch.randn(1024, 1024)).to(dtype)) <= 0.0925


@pytest.mark.parametrize("shape", [(256, 256), (576, 576), (1001, 1003)])
def test_bits_per_value(shape):
    weight = to_nf4(torch.randn(shape))
    stored = sum(getattr(weight, name).untyped_storage().nbytes() for name in weight.__tensor_flatten__()[0])
    assert 8 * stored / weight.numel() <= 4.14


def test_levels_are_quantiles_of_the_normal_distribution():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    negative, positive = (torch.special.ndtri(torch.linspace(0.5, edge, count)) for count in (8, 9))
    levels = torch.cat([-negative[1:].flip(0), positive]) / positive[-1]
    torch.testing.assert_close(torch.tensor(codec.LEVELS), levels)


def test_each_value_gets_the_nearest_level():
    source = torch.linspace(-1, 1, 1000)
    levels = torch.tensor(codec.LEVELS)
    nearest = levels[(source[:, None] - levels).abs().argmin(dim=1)]
    assert torch.equal(to_nf4(source, block_size=1000).dequantize(), nearest)


@pytest.mark.parametrize("shape", [(), (1,), (63,), (65,), (7, 9), (3, 5, 7), (2, 3, 4, 5), (129, 129)])
@pytest.mark.parametrize(("block", "group"), [(64, 256), (2, 1), (6, 5), (16, 4)])
def test_any_shape_and_block_size(shape, block, group):
    assert error(torch.randn(shape), block_size=block, scaler_block_size=group) < 0.13


@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0, 2)])
def test_empty(shape):
    assert to_nf4(torch.empty(shape)).clone().dequantize().shape == shape


def test_a_source_with_strides_reads_like_its_contiguous_copy():
    source = torch.randn(70, 90).t()[::2]
    assert torch.equal(to_nf4(source).dequantize(), to_nf4(source.contiguous()).dequantize())


@pytest.mark.parametrize("dtype", DTYPES)
def test_constants_are_exact(dtype):
    limits = torch.finfo(dtype)
    for value in (0.0, 0.3, -7.0, limits.max, -limits.max, limits.tiny, limits.tiny * limits.eps):
        source = torch.full((3, 50), value, dtype=dtype)
        assert torch.equal(to_nf4(source).dequantize(), source), value


@pytest.mark.parametrize(("outlier", "bound"), [(1e3, 0.1), (1e6, 0.13)])
def test_an_outlier_spares_the_other_blocks_of_its_group(outlier, bound):
    source = torch.randn(256, 64)
    source[0, 0] = outlier
    assert (to_nf4(source).dequantize() - source)[1:].norm() < bound * source[1:].norm()


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_stays_in_its_block(bad):
    source = torch.randn(256, 64)
    source[5, 9] = bad
    values = to_nf4(source).dequantize()
    others = torch.arange(256) != 5
    assert values[5].isnan().all()
    assert (values - source)[others].norm() < 0.1 * source[others].norm()


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantizing_twice_changes_nothing(dtype):
    values = to_nf4(torch.randn(300, 100).to(dtype)).dequantize()
    assert torch.equal(to_nf4(values).dequantize(), values)


def test_tiles_change_nothing(monkeypatch):
    source = torch.randn(101, 77)
    whole = to_nf4(source).dequantize()
    monkeypatch.setattr(storage, "TILE", 200)
    assert torch.equal(to_nf4(source).dequantize(), whole)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1.0],), TypeError, "not list"),
        ((torch.ones(4, dtype=torch.int32),), TypeError, "not torch.int32"),
        ((torch.ones(4), 0), ValueError, "block_size must be a positive even integer, not 0"),
        ((torch.ones(4), 7), ValueError, "not 7"),
        ((torch.ones(4), 64.0), ValueError, "not 64.0"),
        ((torch.ones(4), 2**40), ValueError, "at most"),
        ((torch.ones(4), 64, 0), ValueError, "scaler_block_size must be a positive integer, not 0"),
    ],
)
def test_bad_input(arguments, kind, message):
    with pytest.raises(kind, match=message):
        to_nf4(*arguments)


def test_quantize_linears_respects_ties_and_skip():
    layers = {name: nn.Linear(8, 8) for name in ("a", "b", "head", "skipped")}
    model = nn.ModuleDict({**layers, "embedding": nn.Embedding(8, 8)})
    model.b.weight, model.head.weight = model.a.weight, model.embedding.weight
    quantize_linears(model, skip=["skipped"])
    assert [name for name, layer in layers.items() if isinstance(layer.weight, NF4Tensor)] == ["a", "b"]
    assert model.a.weight is model.b.weight
    assert model.head.weight is model.embedding.weight
    assert (model.a.weight.requires_grad, model.a.bias.requires_grad) == (False, True)
    with pytest.raises(ValueError, match="'embedding'"):
        quantize_linears(model, skip=["embedding"])
