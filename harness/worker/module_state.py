"""Putting a subject's own globals back between trials.

A table that is filled on first use, or a counter, would otherwise make a trial in a batch differ from one that
runs alone, and could hide a fault that shows only on first use.
"""

import operator
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_ABSENT = object()


class ModuleState:
    """The globals of these modules, the attributes of their classes, and the containers and caches among those."""

    def __init__(self, modules: list[ModuleType]) -> None:
        owners = [owner for module in modules for owner in (module, *_classes_of(module))]
        self._attributes = [(owner, dict(vars(owner))) for owner in owners]
        values = {id(v): v for _, saved in self._attributes for name, v in saved.items() if not name.startswith("__")}
        # What they have imported, such as one of PyTorch's registries, is not theirs to put back.
        own = set(map(id, modules))
        for other in list(sys.modules.values()) if modules else ():
            if type(other) is ModuleType and id(other) not in own:
                for value in list(vars(other).values()):
                    values.pop(id(value), None)
        self._containers = [(v, v.copy()) for v in values.values() if issubclass(type(v), dict | list | set)]
        caches = [v for v in values.values() if type(v).__name__ == "_lru_cache_wrapper"]
        self._caches = [(cache, cache.cache_info().currsize) for cache in caches]

    def restore(self) -> bool:
        """Returns whether a global, an attribute or a container had changed."""
        changed = False
        for owner, saved in self._attributes:
            if not _is_unchanged(vars(owner), saved):
                changed |= _restore_attributes(owner, saved)
        for container, saved in self._containers:
            if not _is_unchanged(container, saved):
                changed = True
                container.clear()
                container.extend(saved) if isinstance(container, list) else container.update(saved)
        for cache, size in self._caches:
            if cache.cache_info().currsize > size:
                cache.cache_clear()
        return changed


def _classes_of(module: ModuleType) -> Iterator[type]:
    classes = (value for value in vars(module).values() if issubclass(type(value), type))
    return (cls for cls in classes if cls.__module__ == module.__name__)


def _is_unchanged(now: Any, saved: Any) -> bool:
    # By identity, since == between tensors is an op.
    now, saved = (now.values(), saved.values()) if isinstance(saved, dict) else (now, saved)
    return len(now) == len(saved) and all(map(operator.is_, now, saved, strict=True))


def _restore_attributes(owner: Any, saved: dict[str, Any]) -> bool:
    changed = False
    for name in {*vars(owner), *saved}:
        now = vars(owner).get(name, _ABSENT)
        if now is saved.get(name, _ABSENT):
            continue
        # Python and Dynamo keep their own notes under such names, and a submodule is imported only once.
        if name.startswith("__") or issubclass(type(now), ModuleType):
            saved.pop(name, None)
            saved.update({} if now is _ABSENT else {name: now})
        else:
            setattr(owner, name, saved[name]) if name in saved else delattr(owner, name)
            changed = True
    return changed
