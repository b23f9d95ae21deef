"""Importing a file of cases, and finding the cases in it."""

import ast
import functools
import importlib.util
import inspect
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torchconform.plan.catalog import Case, Settings, is_built_in, parameter_names, topic_of
from torchconform.reports.errors import UsageError
from torchconform.trial.assertions import NoteStatements, Reached

MODULE_PREFIX = "torchconform_topic_"


@functools.cache
def load_module(path: Path) -> ModuleType:
    # Two topics' files may share a name, and neither may shadow a real module.
    name = f"{MODULE_PREFIX}{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__reached__"] = Reached.note
    try:
        tree = NoteStatements().visit(ast.parse(path.read_bytes(), path))
        exec(compile(ast.fix_missing_locations(tree), path, "exec"), vars(module))
    except BaseException as error:  # pytest.importorskip and sys.exit raise no Exception.
        raise UsageError(f"cannot import the cases in {path}: {type(error).__name__}: {error}") from error
    return module


def function_of(case: Case) -> Callable[[Any], Any]:
    """The case as a function of its cell alone."""
    function = getattr(load_module(case.path), case.function_name)
    return (lambda cell: function(cell, function.variants[case.variant])) if case.variant else function


def cases_in(path: Path, only: str = "") -> list[Case]:
    """The cases of all `test_*` functions in the file, or of the one that `only` names."""
    cases = []
    for name, member in vars(load_module(path)).items():
        if only and name != only:
            continue
        if name.startswith("Test") and inspect.isclass(member) and member.__module__.startswith(MODULE_PREFIX):
            raise UsageError(f"{name} in {path} would never run: a case is a function test_NAME(cell), not a method")
        if name.startswith("test_") and isinstance(member, functools.partial):
            raise UsageError(f"{name} in {path} would never run: a case is a function, and @each gives it variants")
        if name.startswith("test_") and inspect.isfunction(member):
            cases += _cases_of(member, name, path)
    return cases


def _cases_of(function: Any, name: str, path: Path) -> list[Case]:
    """A docstring's first paragraph is the rule, and the rest is the hint."""
    variants = getattr(function, "variants", None)
    parameters = parameter_names(function)
    if parameters[:1] != ["cell"] or len(parameters) != (2 if variants else 1):
        raise UsageError(f"{name} in {path} must take `cell`, and a second argument only with @each")
    module, options = load_module(path), getattr(function, "settings", {})
    # A user's own test module may have a USES that means something else.
    topics_uses = getattr(module, "USES", ()) if is_built_in(path) else ()
    settings = Settings(**options | {"uses": (*topics_uses, *options.get("uses", ()))})
    rule, _, hint = (inspect.getdoc(function) or name).partition("\n\n")
    return [
        Case(
            name=f"{topic_of(path)}.{name.removeprefix('test_')}{variant and '-'}{variant}",
            path=path,
            function_name=name,
            variant=variant,
            rule=" ".join(rule.split()),
            hint=" ".join(hint.split()),
            settings=settings,
            compile_in_one_dtype=getattr(module, "COMPILE_IN_ONE_DTYPE", False),
            needs_dynamo=getattr(module, "NEEDS_DYNAMO", False),
            shared_cause=getattr(module, "SHARED_CAUSE", ""),
        )
        for variant in variants or [""]
    ]
