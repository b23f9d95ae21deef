"""Pinned memory on machines that have no accelerator, and so cannot pin."""

import warnings
from typing import Any

import torch

# The overrides last as long as their library.
_LIBRARIES: list[torch.library.Library] = []


def is_emulated() -> bool:
    return bool(_LIBRARIES)


def end_emulation() -> None:
    while _LIBRARIES:
        _LIBRARIES.pop()._destroy()


def allow_pinning() -> None:
    """Without an accelerator, make pinning put a mark on the storage, for `is_pinned` to read."""
    if _LIBRARIES or torch.cuda.is_available():
        return

    def mark(tensor: Any, pinned: bool | None = True) -> torch.Tensor:
        tensor.untyped_storage().is_marked_pinned = bool(pinned)
        return tensor

    def is_marked(tensor: torch.Tensor, device: Any = None) -> bool:
        return getattr(tensor.untyped_storage(), "is_marked_pinned", False)

    def marking(kernel: Any) -> Any:
        return lambda *args, pin_memory=None, **kwargs: mark(kernel.call_boxed(*args, **kwargs), pin_memory)

    library = torch.library.Library("aten", "IMPL")
    _LIBRARIES.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_pin_memory", lambda tensor, device=None: mark(tensor.clone()), "CPU")
        library.impl("is_pinned", is_marked, "CPU")
        for name in ("empty.memory_format", "empty_strided"):
            library.impl(name, marking(torch.library.get_kernel(f"aten::{name}", "CPU")), "CPU", with_keyset=True)
