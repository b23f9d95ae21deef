"""Cutting a case down to what leads to its failure, as straight-line code."""

import ast
import inspect
import sys
from types import ModuleType
from typing import Any

from torchconform.repro.quoting import definition_of
from torchconform.repro.style import GRADIENT, INPUTS, RESULT, Style, compares_with_the_twin
from torchconform.repro.syntax import (
    arguments_of,
    called,
    expression,
    names_bound,
    names_read,
    source,
    statements,
    substituted,
    without_names,
)
from torchconform.trial.building import NOT_PLAIN
from torchconform.verdict.records import Problem

_CHECKS = "torchconform.checks"
# What stands for a helper of `checks`, in terms of its parameters. The first four are where its comparisons end.
_COMPARISONS = {
    "assert_close": ("actual", "expected"),
    "assert_equal": ("actual", "expected"),
    "assert_resembles": ("actual", "source"),
    "assert_unchanged": ("cell.read(tensor)", "before"),
}
_SHORT_STATEMENTS = {
    "assert_same_type": "assert type(result) is type(source), type(result)",
    "overwrite": "tensor.copy_(cell.build(cell.dense(*tensor.shape, std=3).to(tensor.dtype)))",
}
_INNER = "{name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}"
_SHORT_EXPRESSIONS = {
    "inner_tensors": _INNER,
    "visible_inner_tensors": _INNER,
    "flattened": "tensor.__tensor_flatten__()",
}
# The names that a script needs for itself.
RESERVED = {"make", "read", "dequantize", "converted", "run", "seen", "folder", "join", "counter"}
_METADATA = ("shape", "dtype", "device", "requires_grad")


class Cutter(ast.NodeTransformer):
    """Keeps the check that failed, and drops the others. The result still uses `cell`."""

    def __init__(
        self, problem: Problem | None, style: Style, tolerance: float, module: ModuleType, modules: list[ModuleType]
    ) -> None:
        """Without a problem it keeps every check. Each module whose code is taken in is added to `modules`."""
        self._problem, self._style, self._tolerance = problem, style, tolerance
        self._module, self._modules = module, modules
        path = problem.path if problem else ()
        self._lines = [line for file, line in path if file == module.__file__]

    def straighten(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The statements up to the one that failed. If that calls a helper, the helper's take its place."""
        kept: list[ast.stmt] = []
        # An earlier statement that holds a failed line only defines a function, which the last one calls.
        failed = list(filter(self._has_failed, body))[-1:]
        for statement in body:
            if statement not in failed:
                kept += _as_list(self.visit(statement))
            elif isinstance(statement, ast.With):
                statement.body = self.straighten(statement.body)
                return [*kept, statement]
            else:
                return kept + (self._inlined(statement) or _as_list(self.visit(statement)))
        return kept

    def _inlined(self, statement: ast.stmt) -> list[ast.stmt]:
        helper = self._helper(statement)
        if not self._fails_inside(helper) or helper.__name__ in _COMPARISONS or self._short_statement(statement):
            return []
        definition, home = without_names(definition_of(helper), RESERVED), sys.modules[helper.__module__]
        bound = arguments_of(definition, statement.value)  # type: ignore[attr-defined]
        if bound is None or any(isinstance(part, ast.Return) for part in ast.walk(definition)):
            return []
        self._modules.append(home)
        body = Cutter(self._problem, self._style, self._tolerance, home, self._modules).straighten(definition.body)
        bound = {name: self.visit(value) for name, value in bound.items()}
        local, used = names_bound(*body), names_read(*body)
        direct = {
            name: value
            for name, value in bound.items()
            if isinstance(value, ast.Name | ast.Constant | ast.Lambda)
            and not local & {name, *names_read(value)} - names_bound(value)
        }
        assigned = {name: _plain(name, value) for name, value in bound.items() if name not in direct and name in used}
        opening = f"{', '.join(assigned)} = {', '.join(map(source, assigned.values()))}" if assigned else ""
        return statements(opening) + [substituted(each, direct) for each in body]

    def generic_visit(self, node: Any) -> Any:
        is_simple = isinstance(node, ast.Expr) or (self._problem and isinstance(node, ast.Assign | ast.Return))
        if is_simple and self._is_checked(node) and (compared := self._compared_call(node)):
            return self._matches_dense(compared)
        return super().generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> Any:
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        return super().generic_visit(node) if self._is_checked(node) or binds else None

    def visit_Expr(self, node: ast.Expr) -> Any:
        call: Any = node.value
        helper = self._helper(node)
        is_check = helper and helper.__module__ == _CHECKS and helper.__name__.startswith("assert")
        if _method_of_cell(call) == "assert_agrees":
            value = self.visit(call.args[0])
            return self._agrees(source(value)) if self._is_checked(node) else ast.Expr(value)
        if is_check and self._problem and not (self._is_checked(node) and self._fails_inside(helper)):
            if self._is_checked(node) and (compared := self._compared_call(node)):
                return self._matches_dense(compared)
            # What its arguments do may matter later.
            return [
                ast.Expr(self.visit(given)) for given in call.args if self._is_checked(node) or _has_an_effect(given)
            ]  # type: ignore[attr-defined]
        if is_check and helper.__name__ in _COMPARISONS and self._problem:
            bound = arguments_of(definition_of(helper), self.visit(call)) or {}
            actual, expected = (source(substituted(expression(side), bound)) for side in _COMPARISONS[helper.__name__])
            return self._compare(actual, expected, by_norm=helper.__name__ == "assert_resembles", any_dtype=True)
        return self._short_statement(node) or self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        super().generic_visit(node)
        helper = self._helper(ast.Expr(node))
        if _method_of_cell(node) == "assert_matches_dense":
            return expression(f"cell.run({', '.join(map(source, node.args))})")
        if helper and helper.__module__ == _CHECKS and (bound := arguments_of(definition_of(helper), node)):
            if helper.__name__ == "other_dtype":
                return definition_of(helper).body[-1].value
            if self._style.short and helper.__name__ in _SHORT_EXPRESSIONS:
                return substituted(expression(_SHORT_EXPRESSIONS[helper.__name__]), bound)
        return node

    def _short_statement(self, statement: Any) -> Any:
        helper = self._helper(statement)
        if not (self._style.short and helper and helper.__module__ == _CHECKS and helper.__name__ in _SHORT_STATEMENTS):
            return None
        bound = arguments_of(definition_of(helper), statement.value) or {}
        if not all(isinstance(value, ast.Name | ast.Attribute | ast.Constant) for value in bound.values()):
            return None
        return substituted(statements(_SHORT_STATEMENTS[helper.__name__])[0], bound)

    def _matches_dense(self, call: ast.Call) -> list[ast.stmt]:
        function, *given = map(self.visit, call.args)
        wanted = [parameter.arg for parameter in function.args.args] if isinstance(function, ast.Lambda) else []
        taken = set(names_read(call)) - set(wanted) | {each.id for each in given if isinstance(each, ast.Name)}
        names = [
            each.id
            if isinstance(each, ast.Name)
            else next(n for n in [*wanted[index:][:1], f"t{index}"] if n not in taken)
            for index, each in enumerate(given)
        ]
        lines = [
            f"{name} = {ast.unparse(each)}"
            for name, each in zip(names, given, strict=True)
            if name != ast.unparse(each)
        ]
        run, listed = f"cell.run({', '.join([source(function), *names])})", f"[{', '.join(names)}]"
        weighted = "(out * cell.dense(*out.shape, dtype=out.dtype)).sum()"
        if self._style.aspect == GRADIENT and self._style.bare and (self._differs_in == "values" or not self._compares):
            seen = [f"seen.append([cell.read(t.grad) for t in {listed} if t.requires_grad])"] * self._style.twice
            return statements("\n".join([*lines, f"out = {run}", f"{weighted}.backward()", *seen]))
        if self._style.aspect == GRADIENT:
            lines.append(f"sum({weighted} for out in tree_leaves({run}) if out.requires_grad).backward()")
            value = f"[t.grad for t in {listed} if getattr(t, 'requires_grad', False)]"
        elif self._style.aspect == INPUTS:
            lines, value = [*lines, run], listed
        elif self._compares and not self._style.twice:
            expected = called(function, [expression(f"cell.read({name})") for name in names])
            lines += [f"expected = {ast.unparse(expected)}", f"actual = {run}"]
            return statements("\n".join(lines)) + self.compare_with_twin(
                self._projected("actual"), self._projected("expected", is_dense=True)
            )
        else:
            value = run
        return statements("\n".join(lines)) + self._agrees(value)

    def _agrees(self, value: str) -> list[ast.stmt]:
        if self._style.twice:
            return statements(f"seen.append({self._projected(value)})")
        if self._problem and self._problem.message.startswith(NOT_PLAIN):
            read_back = f"tree_leaves(tree_map_only(torch.Tensor, cell.read, {value}))"
            return statements(f"assert all(type(t) is torch.Tensor for t in {read_back} if torch.is_tensor(t))")
        if self._reads_back_in_another_shape:
            tensors = f"tree_leaves({value}) if torch.is_tensor(t)"
            return statements(f"assert all(cell.read(t).shape == t.shape for t in {tensors})")
        # It may be reading the value back that raises.
        return statements(value if self._style.short else f"tree_map_only(torch.Tensor, cell.read, {value})")

    def _projected(self, value: str, is_dense: bool = False) -> str:
        """The part of the value that was found to differ."""
        if self._differs_in == "values":
            if is_dense or (self._style.bare and self._problem and self._problem.form == "plain"):
                return value
            return f"cell.read({value})" if self._is_one_tensor else f"tree_map_only(torch.Tensor, cell.read, {value})"
        if self._reads_back_in_another_shape:
            return f"tree_map_only(torch.Tensor, lambda t: cell.read(t).shape, {value})"
        attribute = self._differs_in if self._differs_in in _METADATA else "shape"
        return (
            f"{value}.{attribute}"
            if self._is_one_tensor
            else f"tree_map_only(torch.Tensor, lambda t: t.{attribute}, {value})"
        )

    def compare_with_twin(self, actual: str, expected: str) -> list[ast.stmt]:
        if self._differs_in == "values":
            return self._compare(actual, expected, self._style.by_norm)
        return statements(f"assert {actual} == {expected}, ({actual}, {expected})")

    def _compare(self, actual: str, expected: str, by_norm: bool, any_dtype: bool = False) -> list[ast.stmt]:
        sketch = self._problem and self._problem.sketch
        tolerance, size = (sketch.allowed, sketch.size) if sketch else (0.0 if self._problem else self._tolerance, 1.0)
        if by_norm or self._style.by_norm:
            error = f"(error := ({actual} - {expected}).norm() / {expected}.norm())"
            return statements(f"assert {error} <= {tolerance:.2g}, f'the relative error is {{error:.2g}}'")
        # As checks.assert_close bounds each element.
        bounds = f"rtol={4 * tolerance:.2g}, atol={4 * tolerance * size:.2g}{', check_dtype=False' * any_dtype}"
        may_have_nan = not self._style.short or (self._problem and self._problem.sample)
        bounds += ", equal_nan=True" * bool(may_have_nan)
        return statements(f"torch.testing.assert_close({actual}, {expected}, {bounds})")

    @property
    def _compares(self) -> bool:
        return self._problem is None or compares_with_the_twin(self._problem)

    @property
    def _differs_in(self) -> str:
        if self._problem is None or self._problem.sketch:
            return "values"
        return next((name for name in _METADATA if f" has {name} " in self._problem.message), "other")

    @property
    def _reads_back_in_another_shape(self) -> bool:
        """Than its wrapper's, which is right."""
        return self._differs_in == "other" and self._problem is not None and ": shape " in self._problem.message

    @property
    def _is_one_tensor(self) -> bool:
        return (
            self._style.short
            and self._style.aspect == RESULT
            and self._differs_in != "other"
            and self._problem is not None
            and self._problem.form not in (("nest",) if self._style.bare else ("nest", "unknown"))
        )

    def _has_failed(self, node: ast.stmt) -> bool:
        return any(node.lineno <= line <= (node.end_lineno or 0) for line in self._lines)

    def _is_checked(self, node: ast.stmt) -> bool:
        return self._problem is None or (hasattr(node, "lineno") and self._has_failed(node))

    def _fails_inside(self, helper: Any) -> bool:
        if not (helper and self._problem):
            return False
        definition, home = definition_of(helper), helper.__code__.co_filename
        return any(
            file == home and definition.lineno <= line <= definition.end_lineno for file, line in self._problem.path
        )

    def _compared_call(self, statement: ast.stmt) -> Any:
        """Its call of `assert_matches_dense`, unless it is a helper round that call which failed."""
        calls = (part for part in ast.walk(statement) if _method_of_cell(part) == "assert_matches_dense")
        return None if self._fails_inside(self._helper(statement)) else next(calls, None)

    def _helper(self, statement: ast.stmt) -> Any:
        """The function of a case's file, or of ours, that the statement does nothing but call."""
        match statement:
            case ast.Expr(ast.Call(ast.Name(name))) if inspect.isfunction(
                function := getattr(self._module, name, None)
            ):
                return function if function.__module__.startswith("torchconform") else None
        return None


def _method_of_cell(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Attribute(ast.Name("cell") | ast.Attribute(attr="cell"), name)):
            return name
    return ""


def _plain(name: str, value: ast.expr) -> ast.expr:
    """Without a `name :=` of its own, since it is about to be assigned to that name."""
    return value.value if isinstance(value, ast.NamedExpr) and value.target.id == name else value


def _has_an_effect(argument: ast.expr) -> bool:
    calls = [part for part in ast.walk(argument) if isinstance(part, ast.Call | ast.NamedExpr)]
    return any(_method_of_cell(call) != "read" for call in calls)


def _as_list(visited: Any) -> list[ast.stmt]:
    return visited if isinstance(visited, list) else [visited] if visited else []
