"""What a run's environment says about the software under test."""

from typing import Any

# Every other key names a package that a subject comes from.
_NOT_PACKAGES = {"torch", "torch_git", "torchconform", "python", "platform", "compiler", "gpu", "settings"}

Versions = dict[str, Any]


def packages(environment: Versions) -> list[str]:
    return [name for name in environment if name not in _NOT_PACKAGES]


def version(environment: Versions, name: str = "torch") -> str:
    """The version as an index lists it, without a local part such as +cpu."""
    return str(environment.get(name) or "").partition("+")[0]


def differences(old: Versions, new: Versions) -> list[tuple[str, str, str]]:
    """The name, old value and new value of everything that changed."""
    return [
        (name, str(old.get(name, "none")), str(new.get(name, "none")))
        for name in old | new
        if old.get(name) != new.get(name)
    ]
