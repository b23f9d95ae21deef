import os
from pathlib import Path


def cache_folder() -> Path:
    """Where compiled kernels and bisect's environments are kept. Deleting it loses only time."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchconform")
    return Path(os.environ.get("TORCHCONFORM_CACHE") or default).absolute()
