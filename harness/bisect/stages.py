"""StageReport the stage of the compiler at which a cell first fails, and then the step within it."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchconform.bisect import summary
from torchconform.bisect.observation import Observation, broken_check, observe, run_cells
from torchconform.bisect.search import progress
from torchconform.builds.environment import Environment, Unusable, last_line
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import STAGES, CellId, CellResult, Results
from torchconform.reports.storage import load_results, save_results
from torchconform.reports.text import markdown_code

_KINDS_OF_STEP = {
    "decomposition": "the decomposition of",
    "lowerings": "the lowering of",
    "pre_grad_passes": "the pre-grad pass",
    "joint_graph_passes": "the joint-graph pass",
    "post_grad_passes": "the post-grad pass",
}


@dataclass
class StageReport:
    blocks: list[str]
    conclusion: str


def find_stage(
    cell_id: CellId, options: Sequence[str], own_cases: Sequence[Path], timeout: float, folder: Path
) -> StageReport:
    results = _run_each_stage(cell_id, options, folder / "stages.json")
    cells = {cell.mode: cell for cell in results.cells}
    cell = cells[cell_id.mode]
    ladder = [cells[mode] for mode in _modes_up_to(cell.mode)]
    if not _symptom(cell):
        raise UsageError(f"there is nothing to search for: the cell gives {Observation(cell)}")
    progress("Confirming ... ")
    again = observe(Environment(), cell_id, options)
    progress(f"{again}\n")
    if cell.flaky or again.behaviour != Observation(cell).behaviour:
        raise UsageError(f"the cell is flaky: it gave {Observation(cell)}, and then {again}")
    first = next(earlier for earlier in ladder if _symptom(earlier) == _symptom(cell))
    where = markdown_code(STAGES.get(first.mode, first.mode))
    if first.mode == "eager":
        where += ", so the compiler is not the cause"
    elif first.mode == "inductor" and broken_check(cell):
        where += _step_within_inductor(cell, own_cases, timeout, folder)
    blocks = [
        f"## {markdown_code(str(cell_id))} by stage",
        "\n".join(f"- {markdown_code(rung.mode)} gives {markdown_code(str(Observation(rung)))}" for rung in ladder),
        *summary.failure(cell, results.environment),
    ]
    return StageReport(blocks, f"First bad stage: {where}")


def _modes_up_to(mode: str) -> list[str]:
    modes = list(STAGES)
    return modes[: modes.index(mode) + 1] if mode in modes else ["eager", mode]


def _symptom(cell: CellResult) -> str:
    return broken_check(cell) or ("graph break" if cell.graph_breaks else "recompile" if cell.recompiles else "")


def _run_each_stage(cell_id: CellId, options: Sequence[str], saved: Path) -> Results:
    if saved.exists():
        progress("Resuming.\n")
        return load_results(saved)
    modes = _modes_up_to(cell_id.mode)
    progress(f"Running the cell in {', '.join(modes)}.\n")
    try:
        results = run_cells(Environment(), [*(f"--cell={cell_id._replace(mode=mode)}" for mode in modes), *options])
    except Unusable as error:
        raise UsageError(f"the cell {error}") from error
    if results.problems:
        raise UsageError(results.problems[0])
    save_results(results, saved)
    return results


def _step_within_inductor(cell: CellResult, own_cases: Sequence[Path], timeout: float, folder: Path) -> str:
    request, reply = folder / "request.json", folder / "answer.json"
    request.write_text(json.dumps([str(cell.id), cell.check, list(map(str, own_cases)), timeout]))
    # Not with -m: a worker could not unpickle a function of __main__.
    program = [sys.executable, "-c", "from torchconform.bisect.compiler_bisector import main; main()", str(request)]
    # Its stdout is progress. Its stderr is PyTorch's logs, which matter only if it fails.
    process = subprocess.run(
        program, stdin=subprocess.DEVNULL, stdout=2, stderr=subprocess.PIPE, text=True, errors="replace"
    )
    if not reply.exists():
        return f"; CompilerBisector failed with {markdown_code(last_line(process))}"
    answer = json.loads(reply.read_text())
    if not answer:
        return "; the failure does not show under CompilerBisector"
    subsystem, step = answer["subsystem"], answer["step"]
    if step and subsystem in _KINDS_OF_STEP:
        return f", in {_KINDS_OF_STEP[subsystem]} {markdown_code(step)}"
    if subsystem:
        return f"; changing {markdown_code(subsystem)} cures it"
    if answer["backend"] == "inductor":
        return "; no single pass or lowering is the cause"
    return ", before code generation and with decompositions off, which points to its partitioner"
