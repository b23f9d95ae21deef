"""From a subject's name to the subject, and to the modules that are its own."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torchconform.published import BUILT_IN
from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line
from torchconform.subjects import Subject
from torchconform.trial.owners import is_installed, tensor_subclasses

# The shape of an ordinary case's weight. Block quantizers take it, and it is not square.
SHAPE = (256, 128)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {one_line(str(error))}"


def subject_attribute(name: str) -> object:
    module_name, _, attribute = name.partition(":")
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except BaseException as error:  # sys.exit and pytest.importorskip raise no Exception.
        raise UsageError(f"cannot import the subject {name}: {describe_error(error)}") from error


@functools.cache
def load_subject(name: str) -> Subject:
    found = BUILT_IN.get(name) or subject_attribute(name)
    if isinstance(found, Subject):
        return found
    if not callable(found):
        raise UsageError(f"the subject {name} is a {type(found).__name__}: it must be a function or a Subject")
    return Subject(found)


def import_subject(name: str, earlier: set[str]) -> list[ModuleType]:
    """Returns the modules that are the subject's own: those of a package with a tensor subclass, and the user's.

    Those named in `earlier` were there before any of the subject's.
    """
    subject = load_subject(name)
    if name in BUILT_IN:
        # A built-in subject imports its package when it is first built. `try_subject` reports a failure.
        with contextlib.suppress(Exception):
            subject.build(torch.ones(SHAPE))
    homes = [name.partition(":")[0], *(cls.__module__ for cls in tensor_subclasses())]
    packages = {home.partition(".")[0] for home in homes} - {"torch"}
    imported = {key: module for key, module in sys.modules.items() if key not in earlier and type(module) is ModuleType}
    return [module for key, module in imported.items() if key.partition(".")[0] in packages or is_users_module(module)]


def is_users_module(module: object) -> bool:
    if type(module) is not ModuleType or not (file := vars(module).get("__file__")):
        return False
    top = module.__name__.partition(".")[0]
    # Inductor loads each kernel that it builds as a module.
    is_kernel = Path(file).is_relative_to(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return top not in ("torch", "torchconform") and not is_installed(top, file) and not is_kernel


def origins(modules: dict[str, Any]) -> tuple[set[Path], dict[str, Path]]:
    """The folders of the modules that may be edited, and the files of the installed ones."""
    files = {name: vars(module).get("__file__") for name, module in modules.items() if type(module) is ModuleType}
    installed = {
        name: Path(file) for name, file in files.items() if file and is_installed(name.partition(".")[0], file)
    }
    own = [
        Path(file).parent
        for name, file in files.items()
        if file and name not in installed and is_users_module(modules[name])
    ]
    return {
        folder for folder in own if folder.parent not in own or not (folder.parent / "__init__.py").exists()
    }, installed


def write_no_bytecode_for_fresh_edits() -> None:
    """Python trusts a .pyc whose source has the same size and second, so it would miss a quick second edit."""
    write = SourceFileLoader.set_data

    def set_data(loader: SourceFileLoader, *arguments: Any, **options: Any) -> None:
        if time.time() - os.path.getmtime(loader.path) >= 2:
            write(loader, *arguments, **options)

    SourceFileLoader.set_data = set_data  # type: ignore[assignment]
