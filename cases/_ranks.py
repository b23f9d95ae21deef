"""What the cases with several ranks share."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from torchconform import Cell


@functools.cache
def mesh(device: str, shape: tuple[int, ...] = (2,), names: tuple[str, ...] | None = None) -> DeviceMesh:
    return init_device_mesh(device, shape, mesh_dim_names=names)


def shard(cell: Cell, module: Any, **options: Any) -> Any:
    """The dense twin stays whole."""
    return module if cell.is_twin else fully_shard(module, **{"mesh": mesh(cell.device), **options})


def whole_values(cell: Cell, tensor: torch.Tensor) -> torch.Tensor:
    """As `cell.read`, also for a DTensor. Only plain values travel."""
    if not isinstance(tensor, DTensor):
        return cell.read(tensor)
    local = cell.read(tensor.to_local()).to(cell.device)
    parts = DTensor.from_local(local, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())
    return parts.full_tensor().clone()


@contextlib.contextmanager
def checkpoint_errors_unwrapped() -> Iterator[None]:
    """A distributed checkpoint's own exception hides whether the subject failed or refused."""
    try:
        yield
    except CheckpointException as wrapper:
        raise next(iter(wrapper.failures.values()))[0] from None
