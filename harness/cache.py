"""The cache on disk. It may share a folder with the user's files, so only what is marked as ours is ever removed."""

import os
import shutil
from pathlib import Path

_MARK = ".made-by-torchconform"


def cache_folder() -> Path:
    """Where compiled kernels and bisect's environments are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchconform")
    return Path(os.environ.get("TORCHCONFORM_CACHE") or default).absolute()


def claim(folder: Path) -> None:
    """Mark the folder as ours, and as just used. Its name must hold a digest, so that it is no name of the user's."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    _mark_of(folder).touch()


def claimed(parent: Path) -> list[Path]:
    """Our folders in `parent`, the least recently used first."""
    last_use = {}
    for mark in parent.glob(f".*{_MARK}"):
        try:
            last_use[parent / mark.name[1 : -len(_MARK)]] = mark.stat().st_mtime
        except FileNotFoundError:
            continue  # Another run has just removed it.
    return sorted(last_use, key=last_use.__getitem__)


def remove(folder: Path) -> None:
    """Remove the folder if it is ours."""
    if _mark_of(folder).exists():
        shutil.rmtree(folder, ignore_errors=True)
        _mark_of(folder).unlink(missing_ok=True)


def _mark_of(folder: Path) -> Path:
    # Beside the folder, because uv creates an environment only in an empty one.
    return folder.with_name(f".{folder.name}{_MARK}")
