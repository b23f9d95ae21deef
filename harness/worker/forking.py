"""Whether a copy of this process would work."""

import contextlib
import os
import sys

import torch


def avoid_helper_threads() -> None:
    # PyTorch makes hidden progress bars while it compiles, and tqdm would start a thread to watch them.
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.monitor_interval = 0


def is_safe() -> bool:
    """A fork has only the thread that made it, so a pool of threads waits for ever in the copy."""
    # macOS's own libraries do not survive a fork.
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1 and not torch.cuda.is_initialized()


def open_pipes() -> set[str]:
    """Copies would share these, and read each other's answers from a process pool."""
    targets = set()
    for descriptor in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {target for target in targets if target.startswith(("pipe:", "socket:"))}
