"""The reference, a plain tensor, and PyTorch's own subclasses."""

import functools
from typing import Any

from torchconform.subjects import Subject


def reference_nf4(dense: Any) -> Any:
    """torchconform's reference NF4Tensor."""
    from torchconform.nf4 import to_nf4

    return to_nf4(dense)


def clone(tensor: Any) -> Any:
    """A plain tensor."""
    return tensor.clone()


def two_tensor(dense: Any) -> Any:
    """PyTorch's test subclass, which runs each op on two tensors."""
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(dense.clone(), dense.clone())


def first_of_two(tensor: Any) -> Any:
    return tensor.a


def masked(dense: Any) -> Any:
    """PyTorch's MaskedTensor, with nothing masked out."""
    import torch

    return torch.masked.masked_tensor(dense.detach().clone(), torch.ones_like(dense, dtype=torch.bool))


def masked_data(tensor: Any) -> Any:
    return tensor.get_data()


def semi_structured(model: Any) -> None:
    """PyTorch's 2:4 sparse weight."""
    import torch

    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        groups = layer.weight.detach().view(-1, 4)
        pruned = groups.scatter(1, groups.abs().topk(2, largest=False).indices, 0).view_as(layer.weight)
        layer.weight = torch.nn.Parameter(torch.sparse.to_sparse_semi_structured(pruned))


def to_dense(tensor: Any) -> Any:
    return tensor.to_dense()


@functools.cache
def line_of_ranks(device: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device, (2,))


def dtensor_rows(dense: Any) -> Any:
    """A DTensor on two ranks, sharded by rows."""
    from torch.distributed.tensor import Shard

    return distributed(dense, Shard(0))


def dtensor_columns(dense: Any) -> Any:
    """A DTensor on two ranks, sharded by columns."""
    from torch.distributed.tensor import Shard

    return distributed(dense, Shard(1))


def dtensor_replicated(dense: Any) -> Any:
    """A DTensor on two ranks, each of which holds all of it."""
    from torch.distributed.tensor import Replicate

    return distributed(dense, Replicate())


def distributed(dense: Any, placement: Any) -> Any:
    from torch.distributed.tensor import distribute_tensor

    mesh = line_of_ranks("cuda" if dense.is_cuda else "cpu")
    return distribute_tensor(dense.detach().clone(), mesh, [placement], src_data_rank=None)


def full_tensor(tensor: Any) -> Any:
    return tensor.full_tensor()


def replicated(operand: Any, dtensor: Any) -> Any:
    return type(dtensor).from_local(operand, dtensor.device_mesh)


_DTENSOR: dict[str, Any] = {"read": full_tensor, "join": replicated, "ranks": 2, "trainable": True}
SUBJECTS = {
    "nf4": Subject(reference_nf4),
    "dense": Subject(clone, read=clone, trainable=True),
    "two-tensor": Subject(two_tensor, read=first_of_two, trainable=True),
    "masked": Subject(masked, read=masked_data, uses=[]),
    "dtensor-rows": Subject(dtensor_rows, shapes=lambda shape: len(shape) > 0, **_DTENSOR),
    "dtensor-columns": Subject(dtensor_columns, shapes=lambda shape: len(shape) > 1, **_DTENSOR),
    "dtensor-replicated": Subject(dtensor_replicated, **_DTENSOR),
    "sparse-2-4": Subject.from_model(semi_structured, read=to_dense, devices=["cuda"]),
}
