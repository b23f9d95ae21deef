"""Quoting the definitions that some code needs, so that it runs without torchconform."""

import ast
import copy
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable
from types import CodeType, ModuleType
from typing import Any

from torchconform.repro.syntax import Tidy, expression, names_bound, names_read

# What turns a definition that uses `cell` into one that does not.
Rewrite = Callable[[ast.stmt, ModuleType], list[ast.stmt]]


@functools.cache
def parse(module: ModuleType) -> ast.Module:
    return ast.parse(inspect.getsource(module))


def definition_of(function: Any) -> Any:
    """The source of a function or a lambda, to change freely."""
    code, nodes = function.__code__, list(ast.walk(parse(sys.modules[function.__module__])))
    if function.__name__ != "<lambda>":
        named = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == function.__name__]
        return copy.deepcopy(next(node for node in named if node.lineno >= code.co_firstlineno))
    on_its_line = [node for node in nodes if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno]
    return copy.deepcopy(max(on_its_line, key=lambda node: (_holds(node.body, code), node.col_offset)))


def _holds(body: Any, code: CodeType) -> bool:
    """Whether one of the code's instructions comes from this part of the source."""
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return any(start <= (line, column) < end for line, _, column, _ in code.co_positions() if line and column)


class Quotes:
    def __init__(self, rewrite: Rewrite, own: dict[str, str]) -> None:
        """`own` has the source of what no module defines, by name."""
        self.imports: set[str] = set()
        # Each comes after those that it needs.
        self.definitions: list[ast.stmt] = []
        # Where a name is looked up, besides the module of the definition that uses it.
        self.modules: list[ModuleType] = []
        self._rewrite, self._own = rewrite, own
        self._seen: set[str] = set()

    def value(self, value: Any) -> ast.expr:
        """An expression for a function or for plain data."""
        if type(value) is tuple and any(map(inspect.isfunction, value)):
            return ast.Tuple(list(map(self.value, value)), ast.Load())
        if not inspect.isfunction(value):
            return expression(repr(value))
        self.modules.append(sys.modules[value.__module__])
        return definition_of(value) if value.__name__ == "<lambda>" else expression(value.__name__)

    def add_needs(self, nodes: Iterable[ast.stmt], home: ModuleType | None = None) -> None:
        nodes = list(nodes)
        local = set() if isinstance(nodes[0], ast.ClassDef | ast.Assign) and len(nodes) == 1 else names_bound(*nodes)
        for name in names_read(*nodes):
            if name in self._own and name not in self._seen and name not in local:
                self._seen.add(name)
                self._add_definitions(ast.parse(self._own[name]).body, None)
            elif name not in local:
                for module in filter(None, [home, *self.modules]):
                    self._add(module, name)

    def _add(self, module: ModuleType, name: str) -> None:
        """Quote whatever gives `name` its meaning in the module."""
        for node in parse(module).body if name not in self._seen else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, name)
            elif name in _names_defined(node):
                self._seen.add(name)
                node = copy.deepcopy(node)
                if isinstance(node, ast.FunctionDef):
                    node.decorator_list = [each for each in node.decorator_list if not _is_ours(module, each)]
                self._add_definitions(self._rewrite(node, module), module)

    def _add_definitions(self, nodes: list[ast.stmt], home: ModuleType | None) -> None:
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports.add(ast.unparse(node))
            elif node := Tidy().visit(node):
                self._hoist_imports(node)
                self.add_needs([node], home)
                self.definitions.append(node)

    def _hoist_imports(self, node: ast.stmt) -> None:
        """The built-in subjects import their packages inside their builders."""
        if isinstance(node, ast.FunctionDef):
            imports = [part for part in node.body if isinstance(part, ast.Import | ast.ImportFrom)]
            self.imports.update(map(ast.unparse, imports))
            node.body = [part for part in node.body if part not in imports]

    def _add_import(self, node: ast.Import | ast.ImportFrom, name: str) -> None:
        for alias in node.names:
            if name != (alias.asname or alias.name.partition(".")[0]):
                continue
            if isinstance(node, ast.Import):
                self.imports.add(ast.unparse(ast.Import([alias])))
            elif (node.module or "").partition(".")[0] == "torchconform":
                self._add(importlib.import_module(node.module or ""), alias.name)
            else:
                self.imports.add(ast.unparse(ast.ImportFrom(node.module, [alias], node.level)))


def _names_defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return (
        names_bound(*node.targets)
        if isinstance(node, ast.Assign)
        else names_bound(node.target)
        if isinstance(node, ast.AnnAssign)
        else set()
    )


def _is_ours(module: ModuleType, decorator: ast.expr) -> bool:
    """Whether only the harness reads it."""
    called = decorator.func if isinstance(decorator, ast.Call) else decorator
    return getattr(eval(ast.unparse(called), vars(module)), "__module__", "") == "torchconform.plan.catalog"
