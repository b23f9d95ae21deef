"""Two real ranks, with cuts through a group, a block and a byte, and a rank that gets nothing."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchconform.nf4 import NF4Tensor, quantize_linears, to_nf4
from torchconform.nf4.distributed import fsdp
from torchconform.nf4.storage import Piece

SHAPES = [(256, 128), (192, 256), (130, 100), (257, 129), (5, 7), (1, 9)]


def layer(shape, seed, device="cpu"):
    torch.manual_seed(seed)
    return quantize_linears(nn.Linear(*shape[::-1], bias=False, device=device))


def gathered(module):
    module.unshard()
    assert isinstance(module.weight, NF4Tensor)
    values = module.weight.dequantize()
    module.reshard()
    return values


def check_shape(shape, mesh, folder):
    def sharded(seed, device="cpu"):
        return fully_shard(layer(shape, seed, device), mesh=mesh)

    source = layer(shape, 0)
    values = source.weight.dequantize()
    module = sharded(0)
    assert torch.equal(gathered(module), values)
    assert torch.equal(module.weight.full_tensor(), values)
    stored = sum(inner.untyped_storage().nbytes() for inner in module.weight.to_local().packed.tensors)
    assert stored <= (shape[0] + 1) // 2 * shape[1] * 4.14 / 8 + 80

    dcp.save(module.state_dict(), checkpoint_id=folder / "two")
    whole = layer(shape, 1)
    dcp.load(whole.state_dict(), checkpoint_id=folder / "two", no_dist=True)
    assert torch.equal(whole.weight, values)

    dcp.save(source.state_dict(), checkpoint_id=folder / "one")
    for name in ("one", "two"):
        module = sharded(1, "meta").to_empty(device="cpu")
        dcp.load(module.state_dict(), checkpoint_id=folder / name)
        assert torch.equal(gathered(module), values)

    module = sharded(1)
    gathered(module)  # The second all-gather refills the buffers of the first.
    set_model_state_dict(module, source.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert torch.equal(gathered(module), values)

    # Here dense values arrive, and each rank quantizes its own.
    module = sharded(1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(module, source.state_dict() if dist.get_rank() == 0 else {}, options=options)
    assert (gathered(module) - values).norm() <= 0.1 * values.norm()


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for shape in SHAPES:
        check_shape(shape, mesh, folder / str(shape))
    dist.destroy_process_group()


def test_shards_gather_save_and_load_exactly(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("world_size", [2, 3, 7, 40])
def test_any_number_of_shards_joins_exactly(world_size):
    weight = to_nf4(torch.randn(79), 4, 3)
    sent = []
    for chunk in weight.chunk(world_size):
        shard = weight.new_zeros(-(-79 // world_size))[: len(chunk)].copy_(chunk)
        sent.append(shard.fsdp_pre_all_gather(None)[0])
    whole, _ = shard.fsdp_post_all_gather(list(map(torch.cat, zip(*sent, strict=True))), shard.packed, torch.float32)
    assert torch.equal(whole, weight)


@pytest.mark.parametrize("cut", [64, 100])
@pytest.mark.parametrize("factor", [1e-2, 1e2])
def test_shards_that_disagree_on_a_scale_are_reconciled(cut, factor):
    torch.manual_seed(0)
    values = torch.randn(1024)
    values[cut:] *= factor
    whole = to_nf4(torch.zeros(1024))
    grid = whole.packed.grid
    fsdp.join(whole.packed, 0, [Piece.quantize(values[:cut], grid), Piece.quantize(values[cut:], grid.at(cut))])
    for side in (slice(64), slice(128, None)):
        assert (whole - values)[side].norm() < 0.12 * values[side].norm()


@pytest.mark.parametrize(
    ("shape", "start", "stop", "bits"),
    [((64, 4096), 2048, 4096, 4.2), ((300, 576), 288, 576, 5.3), ((90, 192), 16, 112, 6.6), ((7, 512), 0, 64, 7)],
)
@pytest.mark.parametrize("first_row", [0, 3])
def test_a_copy_of_some_columns_is_exact_and_packed(shape, start, stop, bits, first_row):
    # The clone has the phase of a shard that was cut from the middle.
    weight = to_nf4(torch.randn(shape) * torch.rand(shape[0], 1))[first_row:].clone()
    part = weight[1:, start:stop].contiguous()
    assert isinstance(part, NF4Tensor)
    assert torch.equal(part.dequantize(), weight.dequantize()[1:, start:stop])
    assert 8 * (sum(inner.nbytes for inner in part.packed.tensors) - 100) / part.numel() <= bits


def test_a_copy_of_columns_that_would_split_blocks_finely_is_plain():
    weight = to_nf4(torch.randn(8, 128))
    assert type(part := weight[:, 3:67].contiguous()) is torch.Tensor
    assert torch.equal(part, weight.dequantize()[:, 3:67])
