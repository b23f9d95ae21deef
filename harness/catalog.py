"""Finding the cases in a topic's file."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from torchconform.reports.errors import UsageError

Function = TypeVar("Function", bound=Callable[..., None])


@dataclass(frozen=True)
class Settings:
    # The modes and the dtypes in which the case has cells. Empty means all.
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    # The scenario breaks the graph on purpose. Breaks that a control has too are then no limit of PyTorch's.
    may_break: bool = False
    # The scenario sets Dynamo loose on the subject's own code, so only the number of graphs is judged.
    counts_only: bool = False
    # Graphs allowed beyond what the controls need.
    spare_graphs: int = 0
    # Above one, the case runs in that many processes, which share a process group.
    ranks: int = 1
    # A distribution without which the case is `not_run`.
    needs: str = ""


def settings(**options: Any) -> Callable[[Function], Function]:
    """Change how a case runs. The options are the fields of `Settings`."""
    return _attach("settings", Settings(**options))


def eager_only(function: Function) -> Function:
    """For a case that has nothing to compile."""
    return settings(modes=("eager",))(function)


def each(variants: Mapping[str, Any]) -> Callable[[Function], Function]:
    """Make a case `topic.name-key` for each entry. The case gets the value as its second argument."""
    return _attach("variants", variants)


def _attach(attribute: str, value: object) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        setattr(function, attribute, value)
        return function

    return decorate


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    function_name: str
    variant: str
    rule: str
    hint: str
    settings: Settings
    # Set by COMPILE_IN_ONE_DTYPE = True in a topic whose rules have little to do with the dtype. Its compiled
    # cells then run in the other dtypes only when those are asked for.
    compile_in_one_dtype: bool

    @property
    def function(self) -> Any:
        return getattr(load_module(self.path), self.function_name)

    def run(self, cell: Any) -> None:
        self.function(cell, *([self.function.variants[self.variant]] if self.variant else []))


def topic_of(path: Path) -> str:
    return path.stem.removeprefix("test_")


def holds_cases(path: Path) -> bool:
    """Whether the file defines a function test_NAME(cell, ...)."""
    if path.suffix != ".py" or not re.search(rb"(?m)^def test_\w+\(\s*cell\b", source := path.read_bytes()):
        return False
    try:
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return True  # Loading it names the mistake.
    return any(f.name.startswith("test_") and "cell" in [a.arg for a in f.args.args[:1]] for f in functions)


def case_files(paths: list[Path]) -> list[Path]:
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return [file for file in files if holds_cases(file)]


def built_in_folder() -> Path:
    from torchconform import cases

    return Path(cases.__file__).parent


@functools.cache
def load_module(path: Path) -> ModuleType:
    # Two topics' files may share a name, and neither may shadow a real module.
    name = f"torchconform_topic_{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Straight from the source: a .pyc can outlive an edit that is made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UsageError(f"cannot import the cases in {path}: {type(error).__name__}: {error}") from error
    return module


def cases_in(path: Path) -> list[Case]:
    """The `test_*` functions of a file. A docstring's first paragraph is the rule, and the rest the hint."""
    cases = []
    for name, function in vars(load_module(path)).items():
        if not (name.startswith("test_") and inspect.isfunction(function)):
            continue
        variants = getattr(function, "variants", None)
        parameters = list(inspect.signature(function).parameters)
        if parameters[:1] != ["cell"] or len(parameters) != (2 if variants else 1):
            raise UsageError(f"{name} in {path} must take `cell`, and a second argument only with @each")
        rule, _, hint = (inspect.getdoc(function) or name).partition("\n\n")
        for variant in variants or [""]:
            cases.append(
                Case(
                    name=f"{topic_of(path)}.{name.removeprefix('test_')}{variant and '-'}{variant}",
                    path=path,
                    function_name=name,
                    variant=variant,
                    rule=" ".join(rule.split()),
                    hint=" ".join(hint.split()),
                    settings=getattr(function, "settings", Settings()),
                    compile_in_one_dtype=getattr(load_module(path), "COMPILE_IN_ONE_DTYPE", False),
                )
            )
    return cases
