"""Whose code a frame runs: the subject's, a case's, PyTorch's or another library's."""

import enum
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

import torch

from torchconform.checks import is_plain
from torchconform.trial.case_files import MODULE_PREFIX


class Owner(enum.Enum):
    SUBJECT = enum.auto()
    CASE = enum.auto()
    TORCH = enum.auto()
    OTHER = enum.auto()


class Owners:
    def __init__(self, builder: object) -> None:
        self._packages = {"torchconform.nf4"}
        self.types: set[type] = set()
        self._add_packages([getattr(builder, "__module__", None) or ""])
        self.find_subclasses()

    def find_subclasses(self) -> None:
        """Call this again after a build, which may have imported the subject's library."""
        self._add_packages(cls.__module__ for cls in tensor_subclasses())

    def add(self, built: type) -> None:
        """Note a type that the subject has built. It may be one of PyTorch's own subclasses."""
        if built not in self.types:
            self.types.add(built)
            self.find_subclasses()
            if built.__module__.startswith("torch.") and built is not torch.nn.Parameter:
                self._packages.add(built.__module__.rpartition(".")[0])

    def add_layer(self, layer: torch.nn.Module) -> None:
        self._add_packages([type(layer).__module__])
        for tensor in (*layer.parameters(), *layer.buffers()):
            if not is_plain(tensor):
                self.add(type(tensor))

    def _add_packages(self, modules: Iterable[str]) -> None:
        self._packages |= {name.partition(".")[0] for name in modules} - {"torch", "torchconform", "functools"}

    def __call__(self, frame: FrameType) -> Owner:
        module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
        top = module.partition(".")[0]
        if module.startswith(MODULE_PREFIX):
            return Owner.CASE
        if any(module == package or module.startswith(f"{package}.") for package in self._packages):
            return Owner.SUBJECT
        if top == "torchconform":
            return Owner.CASE
        if top in ("torch", "functorch", "thunder") or file.startswith("<") or "torchinductor" in file:
            return Owner.TORCH
        # What is not installed is the user's own, such as a helper module beside the subject.
        return Owner.OTHER if is_installed(top, file) else Owner.SUBJECT


def is_installed(package: str, file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file or package in sys.stdlib_module_names


def tensor_subclasses(base: type[torch.Tensor] = torch.Tensor) -> Iterator[type]:
    for cls in base.__subclasses__():
        yield cls
        yield from tensor_subclasses(cls)
