"""Spelling each use of `cell` in plain torch, for one subject, dtype, device and mode."""

import ast
from typing import Any

from torchconform.plan.modes import abilities
from torchconform.reports.format.results import CellId
from torchconform.repro.syntax import called, expression, source
from torchconform.subjects import Subject


class PlainTorch(ast.NodeTransformer):
    """The names that it leaves, such as `make` and `read`, are those of `repro.vocabulary`."""

    def __init__(self, cell: CellId, subject: Subject, backend: str, twice: bool) -> None:
        """With `twice`, the code also runs as the dense twin, and a variable `is_twin` says when."""
        self._cell, self._backend, self._twice = cell, backend, twice
        is_compiled = cell.mode != "eager"
        self._attributes = {
            "dtype": f"torch.{cell.dtype}",
            "device": repr(cell.device),
            "is_twin": "is_twin" if twice else "False",
            "is_compiled": "not is_twin" if twice and is_compiled else repr(is_compiled),
            "mode": f"'eager' if is_twin else {cell.mode!r}" if twice and is_compiled else repr(cell.mode),
            "convert": "(dense_model if is_twin else converted)" if twice else "converted",
            "build": "make",
            **{name: name for name in ("read", "read_layer", "folder")},
            "subject.build": "make",
            "subject.read": "dequantize",
            "subject.convert": repr(subject.convert is not None),
            **{
                f"subject.{name}": repr(getattr(subject, name))
                for name in ("tolerance", "max_error", "is_layer", "ranks")
            },
        }

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        text = ast.unparse(node).removeprefix("self.")
        is_ours = text.startswith("cell.") and text.removeprefix("cell.") in self._attributes
        return expression(self._attributes[text.removeprefix("cell.")]) if is_ours else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        method = node.func.attr if isinstance(node.func, ast.Attribute) and _is_cell(node.func.value) else ""
        node.args = [given for given in node.args if not _is_cell(given)]
        self.generic_visit(node)
        options = {str(given.arg): given.value for given in node.keywords}
        match method:
            case "dense" | "subclass":
                return self._random(node.args, options, is_subject=method == "subclass")
            case "compile":
                return self._compiled(node.args[0], node.keywords)
            case "run":
                return called(self._compiled(node.args[0], []), node.args[1:])
        return called(node.func, node.args) if isinstance(node.func, ast.Lambda) and not options else node

    def visit_arguments(self, node: ast.arguments) -> Any:
        node.args = [parameter for parameter in node.args if parameter.arg != "cell"]
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        """A class may keep the cell, as in `self.cell, self.layer = cell, layer`."""
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if any(map(_is_cell, values)):
                pairs = [pair for pair in zip(targets, values, strict=True) if not _is_cell(pair[1])]
                sides = (", ".join(map(source, side)) for side in zip(*pairs, strict=True))
                node = ast.parse(" = ".join(sides)).body[0]  # type: ignore[assignment]
        return None if _is_cell(node.value) else self.generic_visit(node)

    def _random(self, shape: list[ast.expr], options: dict[str, ast.expr], is_subject: bool) -> ast.expr:
        given = {"dtype": f"torch.{self._cell.dtype}", "std": "1"} | {
            key: source(value) for key, value in options.items()
        }
        is_starred = len(shape) == 1 and isinstance(shape[0], ast.Starred)
        arguments = [ast.unparse(shape[0].value)] if is_starred else list(map(source, shape))  # type: ignore[attr-defined]
        arguments += [f"dtype={given['dtype']}"] * (given["dtype"] != "torch.float32")
        arguments += [f"device={self._cell.device!r}"] * (self._cell.device != "cpu")
        text = f"torch.randn({', '.join(arguments)})" + f" * {given['std']}" * (given["std"] != "1")
        text = f"make({text})" if is_subject else f"({text})"
        flag = given.get("requires_grad")
        return expression(f"{text}.requires_grad_({'' if flag == 'True' else flag})" if flag else text)

    def _compiled(self, function: ast.expr, options: list[ast.keyword]) -> ast.expr:
        mode, text = self._cell.mode, source(function)
        if mode == "eager":
            return function
        if mode == "thunder" or not abilities(mode).just_in_time:
            compiled = f"thunder.jit({text})" if mode == "thunder" else f"exported({text}, {mode == 'aoti'})"
            return expression(f"{text} if is_twin else {compiled}" if self._twice else compiled)
        arguments = [text, f"backend={self._backend}", *map(ast.unparse, options), *["disable=is_twin"] * self._twice]
        return expression(f"torch.compile({', '.join(arguments)})")


def _is_cell(node: ast.AST) -> bool:
    return ast.unparse(node) in ("cell", "self.cell")
