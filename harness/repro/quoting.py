"""Quoting a definition together with all that it needs, so that it runs without torchconform."""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

# What the script has a stand-in for, and the decorators that only the harness reads.
_LEFT_OUT = ("Cell", "each", "eager_only", "part_of", "settings")


@functools.cache
def _parse(module: ModuleType) -> tuple[str, ast.Module]:
    source = inspect.getsource(module)
    return source, ast.parse(source)


def _names_used(node: ast.AST) -> Iterator[str]:
    """Annotations do not count: the script never evaluates them."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _names_used(child)


def _names_bound(node: ast.AST) -> set[str]:
    parts = list(ast.walk(node))
    stored = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return stored | {part.arg for part in parts if isinstance(part, ast.arg)}


class Quotes:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        # Each comes after those that it needs.
        self.definitions: list[str] = []
        self._seen: set[tuple[str, str]] = set()

    def add(self, module: ModuleType, name: str) -> None:
        """Quote whatever gives `name` its meaning in the module."""
        if name in _LEFT_OUT or (module.__name__, name) in self._seen:
            return
        self._seen.add((module.__name__, name))
        for node in _parse(module)[1].body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, name)
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                if node.name == name:
                    self._add_definition(module, node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(name in _names_bound(target) for target in targets):
                    self._add_needs(module, node)
                    self.definitions.append(self._text(module, node))

    def expression(self, value: Any) -> str:
        """Source text for a function or for plain data."""
        if type(value) is tuple and any(map(inspect.isfunction, value)):
            return f"({', '.join(map(self.expression, value))},)"
        if not inspect.isfunction(value):
            return repr(value)
        module = sys.modules[value.__module__]
        if value.__name__ != "<lambda>":
            self.add(module, value.__name__)
            return value.__name__
        on_its_line = [
            node
            for node in ast.walk(_parse(module)[1])
            if isinstance(node, ast.Lambda) and node.lineno == value.__code__.co_firstlineno
        ]
        node = next((node for node in on_its_line if _is_source_of(node, value)), on_its_line[0])
        self._add_needs(module, node)
        return self._text(module, node)

    def _add_import(self, node: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in node.names:
            if name != (alias.asname or alias.name.partition(".")[0]):
                continue
            if isinstance(node, ast.Import):
                self.imports.add(ast.unparse(ast.Import([alias])))
            elif (node.module or "").partition(".")[0] == "torchconform":
                self.add(importlib.import_module(node.module or ""), alias.name)
            else:
                self.imports.add(ast.unparse(ast.ImportFrom(node.module, [alias], node.level)))

    def _add_definition(self, module: ModuleType, node: ast.FunctionDef | ast.ClassDef) -> None:
        decorators = [d for d in node.decorator_list if not self._is_ours(module, d)]
        for part in [*decorators, *getattr(node, "bases", [])]:
            self._add_needs(module, part)
        self._add_needs(module, type(node)(**{**vars(node), "decorator_list": []}))
        lines = [f"@{self._text(module, decorator)}" for decorator in decorators]
        self.definitions.append("\n".join([*lines, self._text(module, node)]))

    def _add_needs(self, module: ModuleType, node: ast.AST) -> None:
        local = set() if isinstance(node, ast.ClassDef) else _names_bound(node)
        for name in _names_used(node):
            if name not in local:
                self.add(module, name)

    @staticmethod
    def _is_ours(module: ModuleType, decorator: ast.expr) -> bool:
        called = decorator.func if isinstance(decorator, ast.Call) else decorator
        return getattr(eval(ast.unparse(called), vars(module)), "__module__", "") == "torchconform.plan.catalog"

    @staticmethod
    def _text(module: ModuleType, node: ast.AST) -> str:
        lines = (ast.get_source_segment(_parse(module)[0], node) or "").splitlines()
        return "\n".join(line.partition("  # type: ignore")[0].partition("  # noqa")[0] for line in lines)


def _is_source_of(node: ast.Lambda, function: Any) -> bool:
    """Tells apart the lambdas on one line."""
    ours, theirs = eval(ast.unparse(node), dict(function.__globals__)).__code__, function.__code__
    return (ours.co_names, ours.co_consts, ours.co_varnames) == (
        theirs.co_names,
        theirs.co_consts,
        theirs.co_varnames,
    )
