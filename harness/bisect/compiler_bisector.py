"""The one user of PyTorch's private CompilerBisector, run as a program of its own.

    python -c "from torchconform.bisect.compiler_bisector import main; main()" REQUEST.json

The answer goes into the request's folder, which also holds the bisector's state, so a second call resumes.
"""

import contextlib
import functools
import io
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchconform.engine.engine import Engine
from torchconform.plan.options import Isolation, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.format.results import CellId
from torchconform.verdict.records import TrialKey

# Inductor's decompositions and partitioner without its code generation, and then all of it.
_BACKENDS = ("aot_eager_decomp_partition", "inductor")
_STEPS = "steps.jsonl"


def locate(cell: CellId, check: str, own_cases: list[Path], timeout: float, folder: Path) -> dict[str, str]:
    selection = Selection.of(cell=[str(cell)])
    with contextlib.closing(Engine(selection, Isolation(timeout))) as engine:
        case = Plan.of(selection, engine, all_case_files(own_cases)).cells[cell]
        baseline = engine.run_trial(cell, case, TrialKey(cell.mode), alone=True).problems
        fault = next((problem for problem in baseline if problem.check == check), None)
        if fault is None:
            return {}

        def is_sound() -> bool:
            """Each trial has a fresh process, in which the bisector overrides the backend."""
            subsystem = bisector.get_subsystem()
            progress(f"Trying {bisector.get_backend()}{f', varying {subsystem}' if subsystem else ''} ... ")
            trial = engine.run_trial(
                cell, case, TrialKey(cell.mode), alone=True, before=functools.partial(_join, folder)
            )
            # Another error says nothing. It must neither blame a backend nor pass for a cure.
            hidden = not trial.finished and not all(any(map(new.is_like, baseline)) for new in trial.problems)
            shown = any(map(fault.is_like, trial.problems))
            progress("bad\n" if shown else "can't tell\n" if hidden else "good\n")
            if (
                hidden
                and not shown
                and subsystem
                and bisector.get_run_state(bisector.get_backend(), subsystem) == "bisect"
            ):
                (folder / "uncertain").touch()
            return not shown and not (hidden and subsystem)

        bisector, steps = _join(folder), folder / _STEPS
        result = _run_to_the_end(bisector, is_sound)
    if result is None:
        return {}
    lines = steps.read_text().splitlines() if steps.exists() and not (folder / "uncertain").exists() else []
    names = {(subsystem, number): name for subsystem, number, name in map(json.loads, lines)}
    step = names.get((result.subsystem, result.bisect_number), "")
    return {"backend": result.backend, "subsystem": result.subsystem or "", "step": step}


def _join(folder: Path) -> Any:
    """Make this process's bisector work on the state in the folder, and return it."""
    from torch._inductor import compiler_bisector

    bisector: Any = compiler_bisector.CompilerBisector
    for backend in set(compiler_bisector.BACKENDS) - set(_BACKENDS):
        del compiler_bisector.BACKENDS[backend]
    bisector.in_process_cache, bisector.bisection_enabled = str(folder), True
    _record_steps(bisector, folder / _STEPS)
    return bisector


def progress(text: str) -> None:
    print(text, end="", file=sys.__stdout__, flush=True)


def _run_to_the_end(bisector: Any, is_sound: Callable[[], bool]) -> Any:
    while True:
        # This is the form that keeps its state on disk. It exits after each step.
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            return bisector.do_bisect(is_sound, cli_interface=True)


def _record_steps(bisector: Any, file: Path) -> None:
    """Some versions keep the steps' names in memory, where they would end with the trial's process."""
    is_disabled = bisector.disable_subsystem

    def recording(backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        if debug_info and (backend, subsystem) == (bisector.get_backend(), bisector.get_subsystem()):
            step = [subsystem, bisector.get_system_counter(subsystem, increment=False), debug_info()]
            with file.open("a") as steps:
                print(json.dumps(step), file=steps)
        return is_disabled(backend, subsystem, debug_info)

    bisector.disable_subsystem = recording


def main() -> None:
    request = Path(sys.argv[1])
    cell, check, own_cases, timeout = json.loads(request.read_text())
    with contextlib.suppress(KeyboardInterrupt):
        answer = locate(CellId.parse(cell), check, list(map(Path, own_cases)), timeout, request.parent)
        request.with_name("answer.json").write_text(json.dumps(answer))
