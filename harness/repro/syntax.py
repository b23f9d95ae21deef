"""Small helpers for rewriting Python source."""

import ast
import contextlib
import copy
from collections.abc import Mapping
from typing import Any


def expression(text: str) -> Any:
    return ast.parse(text, mode="eval").body


def statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def source(node: ast.AST) -> str:
    """In brackets where it could otherwise bind to what follows."""
    is_atom = isinstance(
        node, ast.Name | ast.Attribute | ast.Call | ast.Constant | ast.Subscript | ast.List | ast.Tuple
    )
    return ast.unparse(node) if is_atom or isinstance(node, ast.Starred) else f"({ast.unparse(node)})"


def names_read(*nodes: ast.AST) -> list[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)]


def names_bound(*nodes: ast.AST) -> set[str]:
    names = set()
    for part in (part for node in nodes for part in ast.walk(node)):
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            names.add(part.id)
        elif isinstance(part, ast.arg):
            names.add(part.arg)
    return names


def substituted(node: Any, values: Mapping[str, ast.expr]) -> Any:
    """A copy with these expressions in the place of the names. None of them may be bound inside it."""

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            return ast.copy_location(copy.deepcopy(values[name.id]), name) if name.id in values else name

    return Substitute().visit(copy.deepcopy(node))


def without_names(node: Any, reserved: set[str]) -> Any:
    """Its own variables get other names, where those are taken."""
    clashes = names_bound(node) & reserved
    for part in ast.walk(node):
        for field in ("id", "arg") if isinstance(part, ast.Name | ast.arg) else ():
            if getattr(part, field, None) in clashes:
                setattr(part, field, f"own_{getattr(part, field)}")
    return node


def as_text(nodes: list[ast.stmt]) -> str:
    """Without empty lines, and without the brackets that `ast.unparse` puts round each tuple."""
    lines = filter(str.strip, ast.unparse(ast.fix_missing_locations(ast.Module(nodes, []))).splitlines())
    return "\n".join(map(_without_brackets, lines))


def _without_brackets(line: str) -> str:
    opening, _, value = line.partition(" = (")
    with contextlib.suppress(SyntaxError):
        if "," in opening and ast.dump(expression(value[:-1])) == ast.dump(expression(f"({value}")):
            return f"{opening} = {value[:-1]}"
    return line


def arguments_of(function: ast.FunctionDef | ast.Lambda, call: ast.Call) -> dict[str, ast.expr] | None:
    """By parameter. None unless that can be told without running the call."""
    spec = function.args
    if spec.vararg or spec.kwarg or spec.kwonlyargs or len(call.args) > len(spec.args):
        return None
    if any(isinstance(given, ast.Starred) for given in call.args) or any(not given.arg for given in call.keywords):
        return None
    names = [parameter.arg for parameter in spec.args]
    bound = dict(zip(reversed(names), reversed(spec.defaults), strict=False))
    bound |= dict(zip(names, call.args, strict=False)) | {str(given.arg): given.value for given in call.keywords}
    return {name: bound[name] for name in names} if set(bound) == set(names) else None


def called(function: ast.expr, arguments: list[ast.expr]) -> ast.expr:
    """The call, or a lambda's body where that reads the same."""
    call = ast.Call(function, arguments, [])
    if not isinstance(function, ast.Lambda) or (bound := arguments_of(function, call)) is None:
        return call
    used = names_read(function.body)
    is_safe = all(isinstance(value, ast.Name) or used.count(name) == 1 for name, value in bound.items())
    return substituted(function.body, bound) if is_safe and not names_bound(function.body) else call


def _reachable(body: list[ast.stmt]) -> list[ast.stmt]:
    end = next((index for index, each in enumerate(body) if isinstance(each, ast.Return)), len(body))
    return body[: end + 1]


class Tidy(ast.NodeTransformer):
    """Removes annotations and docstrings, and the code that constants rule out."""

    def generic_visit(self, node: Any) -> Any:
        super().generic_visit(node)
        if isinstance(getattr(node, "body", None), list):
            node.body = _reachable(node.body) or [ast.Pass()]
        for field in ("annotation", "returns"):
            if hasattr(node, field):
                setattr(node, field, None)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.copy_location(ast.Assign([node.target], self.visit(node.value)), node)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        """The annotations in its body may be the fields of a NamedTuple or a dataclass."""
        fields = [part for part in node.body if isinstance(part, ast.AnnAssign)]
        for field in fields:
            field.annotation = ast.Name("object", ast.Load())
        node.body = [part for part in node.body if part not in fields]
        rest = self.generic_visit(node).body
        node.body = fields + [part for part in rest if not (fields and isinstance(part, ast.Pass))]
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        effects = ast.Call | ast.NamedExpr | ast.BinOp | ast.Subscript | ast.Yield | ast.YieldFrom
        return node if any(isinstance(part, effects) for part in ast.walk(self.generic_visit(node))) else None

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        self.generic_visit(node)
        if isinstance(node.test, ast.Constant):
            return node.body if node.test.value else node.orelse
        return node

    visit_IfExp = visit_If

    def visit_For(self, node: ast.For) -> Any:
        return None if isinstance(self.generic_visit(node).body[0], ast.Pass) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        first, *rest = self.generic_visit(node).values
        if not isinstance(first, ast.Constant):
            return node
        if bool(first.value) == isinstance(node.op, ast.Or):
            return first
        return rest[0] if len(rest) == 1 else self.visit(ast.BoolOp(node.op, rest))

    def visit_UnaryOp(self, node: Any) -> Any:
        self.generic_visit(node)
        # Comparing two dtypes is a constant too.
        if set(names_read(node)) <= {"torch"} and not any(isinstance(part, ast.Call) for part in ast.walk(node)):
            texts = [ast.unparse(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
                return ast.Constant(texts[0] == texts[1])
            if isinstance(getattr(node, "op", None), ast.Not) and isinstance(node.operand, ast.Constant):
                return ast.Constant(not node.operand.value)
        return node

    visit_Compare = visit_UnaryOp
