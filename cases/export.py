"""`torch.export` and AOTInductor. The modes `export` and `aoti` put the other topics through them too."""

import io
from typing import Any

import torch
from torch import nn

from torchconform import Cell, each, eager_only, settings
from torchconform.cases._models import frozen_layer
from torchconform.trial.exporting import packaged

COMPILE_IN_ONE_DTYPE = True
USES = ("export",)


def _export(cell: Cell, layer: nn.Linear, **options: Any) -> torch.export.ExportedProgram:
    x = torch.zeros(8, 128, dtype=cell.dtype, device=cell.device)
    # A refusal shows as itself here, and in many forms inside export.
    layer(x)
    return torch.export.export(layer, (x,), **options)


@settings(essential=True, runs_once=True, cannot_join=True)
@each({"strict": True, "non_strict": False})
def test_program(cell: Cell, strict: bool) -> None:
    """An exported module computes the same, and can be compiled again."""
    layer = frozen_layer(cell)
    module = layer if cell.is_twin else _export(cell, layer, strict=strict).module()
    cell.assert_agrees(cell.run(module, cell.dense(8, 128)), "the exported module's output")


@settings(essential=True, runs_once=True, modes=("inductor",), cannot_join=True)
def test_aoti(cell: Cell) -> None:
    """A module that AOTInductor has compiled computes what it does under torch.compile."""
    layer, x = frozen_layer(cell), cell.dense(8, 128)
    runner = packaged(_export(cell, layer)) if cell.mode == "inductor" else layer
    cell.assert_agrees([runner(x), cell.run(layer, x)], "the output")


@eager_only
@each({"strict": True, "non_strict": False})
@settings(cannot_join=True)
def test_dynamic_batch(cell: Cell, strict: bool) -> None:
    """A module that was exported with a dynamic batch size computes at any other, also once it is unrolled.

    Calling int() on a size, or branching on it, fixes it to one value.
    """
    layer = frozen_layer(cell)
    modules: list[nn.Module] = [layer, layer]
    if not cell.is_twin:
        program = _export(cell, layer, strict=strict, dynamic_shapes=[{0: torch.export.Dim("batch")}])
        modules = [program.module(), program.run_decompositions().module()]
    for module in modules:
        cell.assert_agrees([module(cell.dense(batch, 128)) for batch in (3, 37)], "the exported module's output")


@eager_only
@settings(cannot_join=True)
def test_saved(cell: Cell) -> None:
    """An exported program that was saved and loaded computes the same."""
    module: Any = frozen_layer(cell)
    if not cell.is_twin:
        torch.export.save(_export(cell, module), file := io.BytesIO())
        module = torch.export.load(io.BytesIO(file.getvalue())).module()
    cell.assert_agrees(module(cell.dense(8, 128)), "the loaded program's output")
