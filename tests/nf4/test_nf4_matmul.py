"""The products that never make the whole weight dense, and the graphs of those that do."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd

from torchconform.nf4 import codec, storage, to_nf4

PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w),
    "bias": lambda x, w: F.linear(x, w, x.new_ones(len(w))),
    "untransposed": lambda x, w: x[:, : len(w)] @ w,
    "left": lambda x, w: w @ x.t(),
    "vector": lambda x, w: w @ x[0],
    "slice": lambda x, w: F.linear(x[:, 3::2], w[5:, 3::2]),
    "rows": lambda x, w: F.linear(x, w[5:]),
    "batch": lambda x, w: F.linear(torch.stack([x, -x, x]).transpose(0, 1), w),
}


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(storage, "TILE", 256)


def assert_same_product(function, product, x, weight):
    results = []
    for run, w in ((function, weight), (product, weight.dequantize())):
        output = run(x.requires_grad_(), w)
        results.append((output, *torch.autograd.grad(output, x, output.detach())))
    for ours, theirs in zip(*results, strict=True):
        assert (ours.shape, ours.dtype, ours.is_contiguous()) == (theirs.shape, theirs.dtype, True)
        assert (ours - theirs).norm() <= 4 * torch.finfo(x.dtype).eps * theirs.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_eager_products_work_in_bands(name, dtype, monkeypatch):
    x, weight = torch.randn(3, 131, dtype=dtype), to_nf4(torch.randn(101, 131, dtype=dtype))
    assert_same_product(PRODUCTS[name], PRODUCTS[name], x, weight)

    spans, blocks = [], storage.Packed.blocks
    monkeypatch.setattr(storage.Packed, "blocks", lambda p, a, b: spans.append(b - a) or blocks(p, a, b))
    PRODUCTS[name](x, weight).sum().backward()
    assert max(spans) <= weight.numel() / 4


@pytest.mark.parametrize("name", ["bias", "untransposed", "left", "rows"])
def test_compiled_products_of_one_row(name):
    compiled = torch.compile(PRODUCTS[name], backend="aot_eager", fullgraph=True)
    assert_same_product(compiled, PRODUCTS[name], torch.randn(1, 128), to_nf4(torch.randn(64, 128)))


@pytest.mark.parametrize("width", [32, 3])
def test_every_way_to_decode_gives_the_same_levels(width):
    codes = torch.arange(256 * width).to(torch.uint8).view(-1, width)
    expected = torch.tensor([[codec.LEVELS[byte & 15], codec.LEVELS[byte >> 4]] for byte in range(256)])
    for decode in (codec._levels_by_pairs, codec._levels_by_bits, codec.levels_by_lookup):
        assert torch.equal(decode(codes).flatten(), expected.flatten().repeat(width))


def test_the_graph_does_not_grow_with_the_weight():
    sizes = []
    backend = aot_autograd(fw_compiler=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph)
    for size in (128, 1024):
        run = torch.compile(lambda x, w: F.linear(x, to_nf4(w)), backend=backend, fullgraph=True, dynamic=False)
        run(torch.randn(2, size), torch.randn(size, size))
    assert sizes[0] == sizes[1]


def test_the_cache_key_covers_metadata_but_no_values():
    weight = to_nf4(torch.randn(8, 8))
    others = [weight.t(), weight[:4], weight[4:], weight.half(), to_nf4(torch.randn(8, 8), 32)]
    assert len({tensor._stable_hash_for_caching() for tensor in (weight, *others)}) == 6
    assert weight._stable_hash_for_caching() == to_nf4(torch.randn(8, 8))._stable_hash_for_caching()


def test_eager_use_does_not_import_dynamo():
    script = (
        "import sys, torch; from torchconform.nf4 import to_nf4\n"
        "w = to_nf4(torch.randn(8, 8)); (torch.randn(2, 8, requires_grad=True) @ w.t()).sum().backward()\n"
        "torch.empty_like(w).copy_(w.half()); sys.exit('torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_inductor_scales_the_blocks_of_a_last_partial_group():
    scales = torch.compile(lambda t: storage.Grid(64, 256).per_block(t, slice(0, 600)) * 2, fullgraph=True)
    assert scales(torch.tensor([1.0, 2.0, 3.0])).tolist() == [2] * 256 + [4] * 256 + [6] * 88


def test_a_result_with_symbolic_strides_has_the_right_values():
    weight = to_nf4(torch.randn(10, 6))
    copies = torch.compile(lambda w: (w.clone(), w.t().clone()), backend="aot_eager", dynamic=True)(weight)
    assert torch.equal(copies[0], weight)
    assert torch.equal(copies[1], weight.t())
