"""Spelling `read(t)` in place, so that a script need not define it."""

import ast
from typing import Any

from torchconform.repro.syntax import as_text, expression, names_read, source


def with_reads_in_place(body: list[ast.stmt], writes: bool) -> list[ast.stmt]:
    """For a subject in float32 that has `dequantize()`. A plain tensor has that too, and gives its own values."""
    plain, has_backward = _plain_names(body), "backward(" in as_text(body)

    class InPlace(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            match self.generic_visit(node):
                case ast.Call(ast.Name("read"), [ast.Name(name)]) if name in plain:
                    return expression(f"{name}.clone()" if writes else name)
                # On a plain leaf that requires grad, dequantize() would stop it from being a leaf.
                case ast.Call(ast.Name("read"), [tensor]) if not (has_backward and isinstance(tensor, ast.Name)):
                    return expression(f"{source(tensor)}.dequantize()")
            return node

    return [InPlace().visit(statement) for statement in body]


def _plain_names(body: list[ast.stmt]) -> set[str]:
    """Those that are only ever given what torch alone makes."""
    plain, others = set[str](), set[str]()
    for node in (part for statement in body for part in ast.walk(statement)):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                pairs = list(zip(targets, values, strict=True))
            case ast.Assign([target], value):
                pairs = [(target, value)]
            case _:
                continue
        for target, value in pairs:
            (plain if set(names_read(value)) == {"torch"} else others).add(ast.unparse(target))
    return plain - others
