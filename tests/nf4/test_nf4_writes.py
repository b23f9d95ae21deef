"""Writes, on a grid so small that every way to cut a byte, a block and a group can be tried."""

import itertools

import pytest
import torch

from torchconform.nf4 import NF4Tensor, to_nf4

LENGTH, GROUP = 31, 12
SPANS = list(itertools.combinations(range(LENGTH + 1), 2))


def weight(seed):
    return to_nf4(torch.randn(LENGTH, generator=torch.Generator().manual_seed(seed)), 4, 3)


def test_a_write_is_whole_groups_and_exact_or_else_refused():
    source = weight(1)
    for start, stop in SPANS:
        target = weight(0)
        expected = target.dequantize()
        if start % GROUP == 0 and (stop % GROUP == 0 or stop == LENGTH):
            target[start:stop] = source[start:stop]
            expected[start:stop] = source[start:stop]
        else:
            with pytest.raises(NotImplementedError, match="neighbours"):
                target[start:stop] = source[start:stop]
        assert torch.equal(target, expected), (start, stop)


def test_any_run_of_values_is_cloned_and_sharded_exactly():
    source = weight(0)
    for start, stop in SPANS:
        piece, length = source[start:stop], stop - start
        shard = source.new_zeros(length + 3)
        shard[:length] = piece
        assert torch.equal(shard, torch.cat([piece, torch.zeros(3)])), (start, stop)
        for copy in (piece.clone(), torch.empty_like(piece).copy_(piece), shard[:length].clone()):
            assert isinstance(copy, NF4Tensor)
            assert torch.equal(copy, piece), (start, stop)


def test_a_short_shard_can_be_written_only_while_its_padding_is_zero():
    shard = weight(0).new_zeros(10)
    shard[:7] = weight(0)[5:12]
    shard[:7] = weight(1)[5:12]
    assert torch.equal(shard, torch.cat([weight(1)[5:12], torch.zeros(3)]))
    shard = weight(0).new_zeros(10)
    shard[:7] = weight(0)[1:8]
    shard[:7] = 1.0
    assert shard.tolist() == [1] * 7 + [0] * 3
    shard.fill_(2)
    with pytest.raises(NotImplementedError):
        shard[:7] = 1.0


def test_a_view_made_before_sharding_follows_the_new_grid():
    shard = weight(0).new_zeros(9)
    view = shard[2:]
    shard.copy_(weight(0)[5:14])
    assert torch.equal(view, weight(0)[7:14])


def test_overlapping_copies_are_rejected():
    square = to_nf4(torch.randn(4, 4))
    with pytest.raises(RuntimeError, match="overlap"):
        square.copy_(square.t())
    assert torch.equal(square.clone(), square.copy_(square))


@pytest.mark.parametrize(
    "call",
    [
        lambda w: w.add_(1),
        lambda w: w.normal_(),
        lambda w: w.unsqueeze_(0),
        lambda w: w.resize_(3),
        lambda w: w[::2].zero_(),
        lambda w: w.view(torch.int32),
        lambda w: torch.neg(torch.ones(LENGTH), out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: setattr(w, "data", torch.ones(LENGTH)),
    ],
)
def test_refusals_leave_the_tensor_alone(call):
    target = weight(0)
    with pytest.raises(NotImplementedError, match="NF4Tensor"):
        call(target)
    assert torch.equal(target, weight(0))


def test_as_strided_cannot_reach_past_the_last_value():
    assert weight(0)[:3].as_strided((2,), (LENGTH - 1,))[1] == weight(0)[-1]
    with pytest.raises(RuntimeError, match="out of bounds"):
        weight(0).as_strided((2,), (LENGTH,))
