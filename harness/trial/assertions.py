"""Noticing that a case has reached an assertion. Its file is given a note before each such statement."""

import ast
import inspect
import re
from typing import Any, ClassVar

import torch

# With these a case looks at a tensor in ways that no torch function mode can notice.
_INSPECTIONS = {"type", "isinstance", "hasattr", "getattr", "vars", "is_twin", "is_compiled", "subject"}


class Reached:
    """The kinds of statement that cases have reached in this process: "assertion" and "inspection"."""

    kinds: ClassVar[set[str]] = set()

    @staticmethod
    def note(kind: str, helper: Any = None) -> None:
        """With `helper`, only if that function asserts something."""
        # Dynamo would guard on the set, and compile again when it changes.
        if not torch.compiler.is_compiling() and (helper is None or _asserts(helper)):
            Reached.kinds.add(kind)


def _asserts(function: Any) -> bool:
    try:
        return bool(re.search(r"\bassert", inspect.getsource(function)))
    except OSError, TypeError:
        return False


class NoteStatements(ast.NodeTransformer):
    """Puts a call of `__reached__`, which is to be `Reached.note`, before each statement that checks or inspects."""

    def __init__(self) -> None:
        # The names that the file imports from anywhere but torch and torchconform.
        self._imported: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return self.generic_visit(node)
        notes = [ast.parse(f"__reached__({arguments})").body[0] for arguments in self._notes_for(node)]
        for part in (part for note in notes for part in ast.walk(note)):
            ast.copy_location(part, node)
        return [*notes, self.generic_visit(node)]

    def _notes_for(self, statement: ast.stmt) -> list[str]:
        match statement:
            case ast.Import(names) | ast.ImportFrom(names=names):
                for alias in names:
                    if not (getattr(statement, "module", None) or alias.name).startswith("torch"):
                        self._imported.add(alias.asname or alias.name)
            case ast.Expr(ast.Call(callee)) if not _checks_something(statement):
                name = ast.unparse(callee)
                if {name, name.rpartition(".")[0]} & self._imported:
                    return [f"'assertion', {name}"]
        expressions = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]
        names_used = {_name(part) for expression in expressions for part in ast.walk(expression)}
        return ["'assertion'"] * _checks_something(statement) + ["'inspection'"] * bool(names_used & _INSPECTIONS)


def _checks_something(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assert(test):
            return any(isinstance(part, ast.Name) for part in ast.walk(test))
        case ast.Expr(ast.Call(function)):
            name = _name(function)
            # The cell keeps its own record of what these two really compared.
            return name.startswith(("assert", "raises")) and name not in ("assert_agrees", "assert_matches_dense")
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


def _name(node: ast.AST | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
