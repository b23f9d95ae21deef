"""The few names that a script defines for itself, for one subject: `make`, `read` and their kind."""

import ast
import inspect
import sys
import textwrap
from typing import Any

from torchconform.published import BUILT_IN
from torchconform.reports.format.results import CellId
from torchconform.repro.quoting import definition_of
from torchconform.repro.syntax import Tidy, expression, substituted
from torchconform.subjects import Subject, dequantize
from torchconform.trial.loading import subject_attribute

_IMPORTS = {
    "torch": "import torch",
    "contextlib": "import contextlib",
    "copy": "import copy",
    "faulthandler": "import faulthandler",
    "tempfile": "import tempfile",
    "thunder": "import thunder",
    "Path": "from pathlib import Path",
    "tree_leaves": "from torch.utils._pytree import tree_leaves",
    "tree_map_only": "from torch.utils._pytree import tree_map_only",
    "CompileCounterWithBackend": "from torch._dynamo.testing import CompileCounterWithBackend",
}


def vocabulary(cell: CellId, subject: Subject, original: Subject, ranks: int, holds_its_values: bool) -> dict[str, str]:
    """The source of each, by name. `original` is the subject as its module has it."""
    imports, reading = _call(cell.subject, original, "read", "t")
    if original.read is dequantize and holds_its_values:
        reading = "t.as_subclass(torch.Tensor)"
    to_cell = f".to({cell.device!r}, torch.{cell.dtype})" * ((cell.device, cell.dtype) != ("cpu", "float32"))
    by_outputs = f"weight_from_outputs(layer, features, torch.{cell.dtype}, {cell.device!r})"
    weight = by_outputs if subject.is_layer else "read(layer.weight)"
    values = f"(t if type(t) in (torch.Tensor, torch.nn.Parameter) else {reading})"
    join_imports, joining = _call(cell.subject, original, "join", "operand", "other") if original.join else ("", "None")
    return (
        _IMPORTS
        | {
            "make": _make(cell.subject, original),
            "dequantize": f"{imports}\ndef dequantize(t): return {reading}",
            "read": f"{imports}\ndef read(t): return {values}.detach().to(t.dtype, copy=True).contiguous()",
            "read_layer": f"def read_layer(layer, features): return {weight}",
            "converted": _function(
                "converted(model)",
                f"model = model{to_cell}" * bool(to_cell),
                _converting(cell.subject, subject, original),
                "return model.requires_grad_(False)",
            ),
            "dense_model": _function(
                "dense_model(model)",
                "other = converted(copy.deepcopy(model))",
                "for name, layer in model.named_modules():",
                "    if isinstance(layer, torch.nn.Linear):",
                "        layer.weight = torch.nn.Parameter(read_layer(other.get_submodule(name), layer.in_features))",
                f"return model{to_cell}.requires_grad_(False)",
            ),
            "join": f"{join_imports}\ndef join(operand, other): return {joining}",
        }
        | ({} if ranks > 1 else {"folder": "folder = Path(tempfile.mkdtemp())"})
    )


def _make(name: str, subject: Subject) -> str:
    if not subject.convert:
        imports, building = _call(name, subject, "build", "dense")
        direct = building.removesuffix("(dense)")
        is_imported = direct.isidentifier() and imports.endswith(f"import {direct}")
        return (
            imports + " as make" * (direct != "make")
            if is_imported
            else f"{imports}\ndef make(dense): return {building}"
        )
    return _function(
        "make(dense)",
        "model = torch.nn.Sequential(torch.nn.Linear(dense.shape[-1], len(dense), bias=False))",
        "model[0].weight = torch.nn.Parameter(dense.detach().clone())",
        _converting(name, subject, subject),
        "return model[0].weight.detach()",
    )


def _converting(name: str, subject: Subject, original: Subject) -> str:
    """Statements that convert `model`."""
    if not subject.convert:
        return (
            "for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):\n"
            "    layer.weight = torch.nn.Parameter(make(layer.weight.detach()), requires_grad=False)"
        )
    if not original.convert:
        return "pack_layers(make, dequantize, model)"
    if name in BUILT_IN:
        return ast.unparse(ast.Module(Tidy().visit(definition_of(original.convert)).body, []))
    imports, converting = _call(name, original, "convert", "model")
    return f"{imports}\nmodel = result if isinstance(result := {converting}, torch.nn.Module) else model"


def _call(name: str, subject: Subject, field: str, *arguments: str) -> tuple[str, str]:
    """The imports, and the expression, that call one of the subject's functions."""
    function: Any = getattr(subject, field)
    if name in BUILT_IN or function is dequantize:
        definition = Tidy().visit(definition_of(function))
        *imports, last = definition.body
        given = {
            parameter.arg: expression(text) for parameter, text in zip(definition.args.args, arguments, strict=True)
        }
        return "\n".join(map(ast.unparse, imports)), ast.unparse(substituted(last.value, given))
    module, _, attribute = name.partition(":")
    home = getattr(function, "__module__", None) or ""
    is_importable = inspect.isfunction(function) and getattr(sys.modules.get(home), function.__name__, None) is function
    # The script has functions of its own by some names.
    if is_importable and (
        field == "build" or function.__name__ not in ("make", "read", "dequantize", "join", "converted", "run")
    ):
        return f"from {home} import {function.__name__}", f"{function.__name__}({', '.join(arguments)})"
    suffix = f".{field}" if isinstance(subject_attribute(name), Subject) else ""
    return f"import {module}", f"{module}.{attribute}{suffix}({', '.join(arguments)})"


def _function(signature: str, *parts: str) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(filter(None, parts)), "    ")
