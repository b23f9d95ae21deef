"""Finding GPUs, keeping them away from CPU workers, and joining ranks."""

import os
from pathlib import Path

import torch

from torchconform.reports.errors import UsageError
from torchconform.trial.loading import describe_error


def count_gpus(hide: bool) -> int:
    """With `hide`, nothing in this process sees them afterwards.

    Dynamo starts CUDA on every compile where there is a GPU, as do some imports, and CUDA does not survive a fork.
    """
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if hide:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # The variable comes too late where counting has already loaded the driver. And without a GPU, PyTorch
        # would look for the driver again for every fake tensor.
        torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 0
    return count


def try_gpu() -> str:
    try:
        name = str(torch.cuda.get_device_properties(0).name)
        ones = torch.ones(8, 8, device="cuda")
        assert (ones @ ones).sum().item() == 512, "a product of matrices is wrong"
    except Exception as error:
        raise UsageError(
            f"the device cuda does not work: {describe_error(error)} (--device cpu leaves it out)"
        ) from error
    return name


def still_works(device: str) -> bool:
    """After some errors, such as an index out of range in a kernel, every later CUDA call fails."""
    try:
        if device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def join_process_group(rank: int, ranks: int, store: Path, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    files = torch.distributed.FileStore(os.fspath(store), ranks)
    torch.distributed.init_process_group(backend, store=files, rank=rank, world_size=ranks)
