"""What bisect keeps on disk: environments up to a size limit, and the state of unfinished searches."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, ReadWriteLock, Timeout

from torchconform import cache
from torchconform.builds.environment import Environment, Layer, running_site_packages
from torchconform.builds.index import Build
from torchconform.builds.resolving import Held, Pins
from torchconform.reports.errors import UsageError

LIMIT_VARIABLE = "TORCHCONFORM_ENVIRONMENTS_GB"
DEFAULT_LIMIT_GB = 40
# Written last, so that an interrupted install is never taken for a whole one.
_COMPLETE = "complete"


@contextmanager
def environment_for(build: Build, held: Held) -> Iterator[Environment]:
    """Make or reuse the build's environment. No other run removes it while it is in use."""
    limit = _limit_in_bytes()
    pins = held.resolve(build)
    key = _digest(build.origin, sorted(pins.values()), sys.version, running_site_packages())
    layer = Layer(_folder("environments") / f"{build.package}-{build.version}-{key}")
    with _use_lock(layer.folder) as in_use, in_use.read_lock():
        with FileLock(layer.folder.with_name(f".{layer.folder.name}.install.lock")):
            cache.claim(layer.folder)
            if not (layer.folder / _COMPLETE).exists():
                _install(layer, build, pins)
        _shrink_to(limit)
        layer.check_version(build.package, str(build.version))
        # Kernels compiled against a build of torch count towards the limit, and go with it.
        kernels = {"TORCHCONFORM_CACHE": str(layer.folder / "cache")} if build.package == "torch" else {}
        yield Environment(layer.python, kernels, {name: pin for name, pin in pins.items() if name != build.package})


@contextmanager
def search_folder(*identity: object) -> Iterator[Path]:
    """The same search gets the same folder. It is kept only if the search is cut short."""
    folder = _folder("searches") / _digest(*identity, os.getcwd(), sys.executable)
    with _try_to_hold(folder) as held:
        if not held:
            raise UsageError("the same search is already running")
        cache.claim(folder)
        folder.mkdir(exist_ok=True)
        try:
            yield folder
        except UsageError:
            cache.remove(folder)
            raise
        cache.remove(folder)


def clear() -> int:
    """Remove all that is not in use, and return its size in bytes."""
    folders = [*cache.claimed(_folder("environments")), *cache.claimed(_folder("searches"))]
    sizes = {folder: _size(folder) for folder in folders}
    return sum(size for folder, size in sizes.items() if _remove_if_unused(folder))


def _install(layer: Layer, build: Build, pins: Pins) -> None:
    cache.remove(layer.folder)
    cache.claim(layer.folder)
    try:
        layer.create()
        layer.install(list(pins.values()), build.index, build.package == "torch", is_resolved=True)
        layer.check_version(build.package, str(build.version))
    except BaseException:
        cache.remove(layer.folder)
        raise
    (layer.folder / _COMPLETE).touch()


def _shrink_to(limit: float) -> None:
    sizes = {folder: _size(folder) for folder in cache.claimed(_folder("environments"))}
    total = sum(sizes.values())
    for folder, size in sizes.items():
        if total > limit and _remove_if_unused(folder):
            total -= size


def _remove_if_unused(folder: Path) -> bool:
    with _try_to_hold(folder) as held:
        if held:
            (folder / _COMPLETE).unlink(missing_ok=True)
            cache.remove(folder)
        return held


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _limit_in_bytes() -> float:
    text = os.environ.get(LIMIT_VARIABLE) or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UsageError(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}")


def _folder(name: str) -> Path:
    folder = cache.cache_folder().resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _use_lock(folder: Path) -> closing[ReadWriteLock]:
    """Whoever uses the folder reads, and whoever needs it alone writes."""
    return closing(ReadWriteLock(folder.with_name(f".{folder.name}.use.lock"), is_singleton=False))


@contextmanager
def _try_to_hold(folder: Path) -> Iterator[bool]:
    """Gives True, and keeps all others out, unless the folder is in use."""
    with _use_lock(folder) as lock, ExitStack() as holding:
        held = False
        with suppress(Timeout):
            holding.enter_context(lock.write_lock(blocking=False))
            held = True
        yield held


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
