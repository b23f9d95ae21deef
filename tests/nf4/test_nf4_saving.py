import copy
import io
from pathlib import Path

import pytest
import torch

from torchconform.nf4 import NF4Tensor, tensor, to_nf4


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def test_a_file_of_format_1_still_opens():
    sample = torch.load(Path(__file__).parent / "samples" / "format-1.pt", weights_only=True)
    assert set(sample) == {"whole", "view", "shard", "parameter"}
    for packed, values in sample.values():
        assert type(packed) is NF4Tensor
        torch.testing.assert_close(packed.dequantize(), values, rtol=0, atol=0)
    assert isinstance(sample["parameter"][0], torch.nn.Parameter)


def test_a_later_format_is_named(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(tensor, "SAVED_FORMAT", 2)
        file = saved(to_nf4(torch.ones(4)))
    with pytest.raises(ValueError, match="format 2"):
        torch.load(file, weights_only=True)


def test_map_location_moves_the_wrapper():
    assert torch.load(saved(to_nf4(torch.ones(4))), map_location="meta").is_meta


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: torch.load(saved(value))])
def test_views_that_are_copied_together_still_share_storage(duplicate):
    weight = to_nf4(torch.ones(4, 4))
    base, view = duplicate([weight, weight.t()[1:]])
    base.zero_()
    assert not view.any()
    assert weight.all()


def test_share_memory_moves_the_inner_tensors():
    weight = to_nf4(torch.ones(4, 4))
    assert not weight.is_shared()
    assert weight.share_memory_().is_shared()
    assert weight.all()
