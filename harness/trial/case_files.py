"""Importing a file of cases, and noticing when one of its assertions is reached."""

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

import torch

from torchconform.plan.catalog import Case, Settings, topic_of
from torchconform.reports.errors import UsageError

MODULE_PREFIX = "torchconform_topic_"


class Assertions:
    """Counts the assertions that cases have reached in this process."""

    reached = 0

    @staticmethod
    def count() -> None:
        # Dynamo would guard on the count, and compile again each time that it changes.
        if not torch.compiler.is_compiling():
            Assertions.reached += 1


class _CountAssertions(ast.NodeTransformer):
    """Puts a call of `Assertions.count` before each statement that checks something."""

    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        if isinstance(node, ast.stmt) and _checks_something(node):
            return [
                ast.copy_location(ast.Expr(ast.Call(ast.Name("__count_assertion__", ast.Load()), [], [])), node),
                node,
            ]
        return node


def _checks_something(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assert(test):
            return any(isinstance(part, ast.Name) for part in ast.walk(test))
        case ast.Expr(ast.Call(function)):
            # The cell keeps its own record of what these two really compared.
            return _name(function).startswith("assert") and _name(function) not in (
                "assert_agrees",
                "assert_matches_dense",
            )
        case ast.With(items):
            return any(_name(getattr(item.context_expr, "func", None)) == "raises" for item in items)
        case ast.If() | ast.Try():
            return any(map(_fails, [*statement.body, *statement.orelse]))
    return False


def _fails(statement: ast.stmt) -> bool:
    match statement:
        case ast.Raise(raised):
            return _name(getattr(raised, "func", raised)) == "AssertionError"
        case ast.Expr(ast.Call(function)):
            return _name(function) == "fail"
    return False


def _name(node: ast.expr | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


@functools.cache
def load_module(path: Path) -> ModuleType:
    # Two topics' files may share a name, and neither may shadow a real module.
    name = f"{MODULE_PREFIX}{path.stem}_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__count_assertion__"] = Assertions.count
    try:
        tree = _CountAssertions().visit(ast.parse(path.read_bytes(), path))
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
        if name.startswith("test_") and inspect.isfunction(member):
            cases += _cases_of(member, name, path)
    return cases


def _cases_of(function: Any, name: str, path: Path) -> list[Case]:
    """A docstring's first paragraph is the rule, and the rest is the hint."""
    variants = getattr(function, "variants", None)
    parameters = list(inspect.signature(function).parameters)
    if parameters[:1] != ["cell"] or len(parameters) != (2 if variants else 1):
        raise UsageError(f"{name} in {path} must take `cell`, and a second argument only with @each")
    rule, _, hint = (inspect.getdoc(function) or name).partition("\n\n")
    return [
        Case(
            name=f"{topic_of(path)}.{name.removeprefix('test_')}{variant and '-'}{variant}",
            path=path,
            function_name=name,
            variant=variant,
            rule=" ".join(rule.split()),
            hint=" ".join(hint.split()),
            settings=Settings(**getattr(function, "settings", {})),
            compile_in_one_dtype=getattr(load_module(path), "COMPILE_IN_ONE_DTYPE", False),
        )
        for variant in variants or [""]
    ]
