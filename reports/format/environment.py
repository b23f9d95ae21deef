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


def changed_packages(old: Versions, new: Versions) -> list[str]:
    """Those that both runs had, in different versions. Torch also counts if only its commit differs."""

    def differs(name: str) -> bool:
        return bool(version(old, name) and version(new, name)) and version(old, name) != version(new, name)

    return ["torch"] * (differs("torch") or differs("torch_git")) + list(filter(differs, packages(new)))


def identity(environment: Versions) -> dict[str, str]:
    """What the parts of one run must agree on. Their machines may differ in platform, compiler and Python's patch."""
    names = ["torch", "torch_git", *packages(environment)]
    found = {f"version of {name}": str(environment.get(name) or "") for name in names}
    found["version of Python"] = ".".join(str(environment.get("python", "")).split(".")[:2])
    # The first version did not record itself.
    found["version of torchconform"] = str(environment.get("torchconform") or "0.1.0")
    return {name: value for name, value in found.items() if value}
