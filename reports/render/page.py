"""The report of one run."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torchconform.reports.analysis import findings
from torchconform.reports.analysis.ops import missing_handlers, op_of
from torchconform.reports.analysis.uses import tables
from torchconform.reports.files import PAGE_FILE, RESULTS_FILE, writing_report
from torchconform.reports.format.environment import packages, version
from torchconform.reports.format.results import FAILURES, OUTCOMES, CellResult, Results
from torchconform.reports.format.uses import BROKEN_PROMISE
from torchconform.reports.render.rendering import write_page
from torchconform.reports.storage import save_results

_FILTERS = ("subject", "mode", "dtype", "device")


def write_report(results: Results, folder: Path) -> Path:
    """Write results.json and then index.html, and return the page's path."""
    with writing_report(folder, RESULTS_FILE, PAGE_FILE):
        save_results(results, folder / RESULTS_FILE)
        return write_page(folder, "report.html", **_context(results))


def _context(results: Results) -> dict[str, Any]:
    # Imported this late so that the results are on disk before anything slow begins.
    from torchconform.reports.analysis.tables import causes, totals

    cells = results.cells
    choices = {name: list(dict.fromkeys(getattr(cell, name) for cell in cells)) for name in _FILTERS}
    choices["mode"].sort(key=findings.mode_rank)
    present = {cell.outcome for cell in cells}
    return {
        "results": results,
        "verdict": findings.verdict(results),
        "packages": packages(results.environment),
        "use_tables": tables(results.uses),
        "findings": findings.find(cells),
        "stale": findings.stale(cells),
        "flakes": [cell for cell in cells if cell.flaky],
        "notes": findings.notes(cells),
        "ops": [(op_of(cell), cell) for cell in cells if op_of(cell)],
        "missing_handlers": missing_handlers(cells),
        "totals": totals(cells),
        "causes": {kind: causes(cells, kind) for kind in ("recompiles", "graph_breaks")},
        "positions": {cell.id: position for position, cell in enumerate(cells)},
        "outcomes": [outcome for outcome in OUTCOMES if outcome in present],
        "choices": choices,
        "data": {
            "count": len(cells),
            "columns": _columns(cells),
            "choices": choices,
            "failures": FAILURES,
            "brokenPromise": BROKEN_PROMISE,
            "torch": version(results.environment),
        },
    }


def _columns(cells: Sequence[CellResult]) -> dict[str, dict[str, list[Any]]]:
    """Each field as its distinct values and a code per cell, since rules and tracebacks repeat a lot."""
    columns = {field.name: [getattr(cell, field.name) for cell in cells] for field in fields(CellResult)}
    columns["stage"] = [findings.first_stage(cell) for cell in cells]
    columns["seconds"] = [round(cell.seconds, 3) for cell in cells]
    for name in ("graph_breaks", "recompiles", "plain"):
        columns[name] = [json.dumps(value, default=vars) if value else "" for value in columns[name]]
    encoded = {}
    for name, column in columns.items():
        codes = {value: code for code, value in enumerate(dict.fromkeys(column))}
        encoded[name] = {"values": list(codes), "codes": [codes[value] for value in column]}
    return encoded
