"""The report of one run."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torchconform.reports.analysis import findings
from torchconform.reports.analysis.ops import missing_handlers, op_of
from torchconform.reports.analysis.scoreboard import scoreboard
from torchconform.reports.analysis.uses import tables
from torchconform.reports.files import PAGE_FILE, RESULTS_FILE, writing_report
from torchconform.reports.format.environment import packages, version
from torchconform.reports.format.results import FAILURES, OUTCOMES, UNIMPORTABLE, CellResult, Results
from torchconform.reports.render.rendering import render, write_page
from torchconform.reports.storage import save_results

_FILTERS = ("subject", "mode", "dtype", "device")


def write_report(results: Results, folder: Path) -> Path:
    """Write results.json and then index.html, and return the page's path."""
    with writing_report(folder, RESULTS_FILE, PAGE_FILE):
        save_results(results, folder / RESULTS_FILE)
        return write_page(folder, "report.html", **_context(results))


def as_html(results: Results) -> str:
    return "".join(render("report.html", **_context(results)))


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
        "board": scoreboard(results),
        "use_tables": tables(results.uses),
        "flakes": any(cell.flaky for cell in cells),
        "notes": findings.notes(cells),
        "totals": totals(cells),
        "groups": _groups(cells) | {kind: causes(cells, kind) for kind in ("recompiles", "graph_breaks")},
        "outcomes": [outcome for outcome in OUTCOMES if outcome in present],
        "choices": choices,
        "data": {
            "count": len(cells),
            "columns": _columns(cells),
            "choices": choices,
            "failures": FAILURES,
            "unimportable": UNIMPORTABLE,
            "torch": version(results.environment),
        },
    }


def _groups(cells: Sequence[CellResult]) -> dict[str, Any]:
    """The entries of each list, as the positions of their cells."""
    found, positions = findings.find(cells), {cell.id: position for position, cell in enumerate(cells)}
    singles = [[cell] for cell in cells if not cell.failed and (cell.expected or cell.flaky)]
    unexpected, known = ([each.cells for each in found if each.example.expected == wanted] for wanted in (False, True))
    lists = {
        "findings": unexpected + singles + known,
        "ops": [[cell] for cell in sorted(filter(op_of, cells), key=lambda cell: not cell.failed)],
        "handlers": [handler.cells for handler in missing_handlers(cells)],
        "refusals": [refusal.cells for refusal in findings.refusals(cells)],
        "limits": [limit.cells for limit in findings.limits(cells)],
    }
    return {kind: [[positions[cell.id] for cell in group] for group in groups] for kind, groups in lists.items()}


def _columns(cells: Sequence[CellResult]) -> dict[str, dict[str, list[Any]]]:
    """Each field as its distinct values and a code per cell, since rules and tracebacks repeat a lot."""
    columns = {field.name: [getattr(cell, field.name) for cell in cells] for field in fields(CellResult)}
    columns["first_stage"] = list(map(findings.first_stage, cells))
    columns["title"] = list(map(findings.title, cells))
    columns["seconds"] = [round(cell.seconds, 3) for cell in cells]
    for name in ("graph_breaks", "recompiles", "plain", "options"):
        columns[name] = [json.dumps(value, default=vars) if value else "" for value in columns[name]]
    encoded = {}
    for name, column in columns.items():
        codes = {value: code for code, value in enumerate(dict.fromkeys(column))}
        encoded[name] = {"values": list(codes), "codes": [codes[value] for value in column]}
    return encoded
