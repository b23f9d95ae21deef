"""What bisect keeps on disk: environments up to a size limit, and the state of unfinished searches."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from torchconform.bisect.environment import Environment, Layer, running_site_packages
from torchconform.bisect.index import Build
from torchconform.cache import cache_folder
from torchconform.reports.errors import UsageError

LIMIT_VARIABLE = "TORCHCONFORM_ENVIRONMENTS_GB"
DEFAULT_LIMIT_GB = 40
# Written last, so that an interrupted install is never taken for a whole one. Its time is the last use.
_COMPLETE = "complete"


@contextmanager
def environment_for(build: Build, extras: Sequence[str]) -> Iterator[Environment]:
    """Make or reuse the build's environment. No other run removes it while it is in use."""
    limit = _limit_in_bytes()
    key = _digest(build.origin, sorted(extras), sys.version, running_site_packages())
    layer = Layer(_folder("environments") / f"{build.package}-{build.version}-{key}")
    with _lock_file(layer.folder) as in_use, _lock_file(layer.folder, "install") as installing:
        fcntl.flock(in_use, fcntl.LOCK_SH)
        fcntl.flock(installing, fcntl.LOCK_EX)
        if not (layer.folder / _COMPLETE).exists():
            _install(layer, build, extras)
        installing.close()
        (layer.folder / _COMPLETE).touch()
        _shrink_to(limit)
        layer.check_version(build.package, str(build.version))
        # Kernels compiled against a build of torch count towards the limit, and go with it.
        kernels = {"TORCHCONFORM_CACHE": str(layer.folder / "cache")} if build.package == "torch" else {}
        yield Environment(layer.python, kernels)


@contextmanager
def search_folder(*identity: object) -> Iterator[Path]:
    """The same search gets the same folder. It is kept only if the search is cut short."""
    folder = _folder("searches") / _digest(*identity, os.getcwd(), sys.executable)
    with _lock_file(folder) as lock:
        if not _try_lock(lock):
            raise UsageError("the same search is already running")
        folder.mkdir(exist_ok=True)
        try:
            yield folder
        except UsageError:
            shutil.rmtree(folder)
            raise
        shutil.rmtree(folder)


def clear() -> int:
    """Remove all that is not in use, and return its size in bytes."""
    folders = [*_entries("environments"), *_entries("searches")]
    sizes = {folder: _size(folder) for folder in folders}
    return sum(size for folder, size in sizes.items() if _remove_if_unused(folder))


def _install(layer: Layer, build: Build, extras: Sequence[str]) -> None:
    shutil.rmtree(layer.folder, ignore_errors=True)
    try:
        layer.create()
        layer.install([f"{build.package}=={build.version}", *extras], build.index, build.package == "torch")
        layer.check_version(build.package, str(build.version))
    except BaseException:
        shutil.rmtree(layer.folder, ignore_errors=True)
        raise


def _shrink_to(limit: float) -> None:
    sizes = {folder: _size(folder) for folder in _entries("environments")}
    total = sum(sizes.values())
    for folder in sorted(sizes, key=_last_use):
        if total > limit and _remove_if_unused(folder):
            total -= sizes[folder]


def _remove_if_unused(folder: Path) -> bool:
    with _lock_file(folder) as lock:
        if not _try_lock(lock):
            return False
        (folder / _COMPLETE).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        return True


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _last_use(folder: Path) -> float:
    try:
        return (folder / _COMPLETE).stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _limit_in_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}")


def _folder(name: str) -> Path:
    folder = cache_folder().resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _entries(name: str) -> list[Path]:
    return [entry for entry in _folder(name).iterdir() if entry.is_dir()]


def _lock_file(folder: Path, purpose: str = "use") -> IO[str]:
    return folder.with_name(f".{folder.name}.{purpose}.lock").open("a")


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
