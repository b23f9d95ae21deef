"""Running a case once, in this process, with one subject in one mode, and noting what went wrong."""

import inspect
import re
import textwrap
import traceback
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchconform import checks, pinning
from torchconform.catalog import Case, built_in_folder
from torchconform.cell import Cell
from torchconform.modes import compiler_for
from torchconform.observer import Events, short_location, watching
from torchconform.reports.results import Outcome
from torchconform.subjects import Subject

# Each round has new values, so the second shows recompiles, and values that the first left in a graph.
ROUNDS = 2
_TORCH, _HARNESS = Path(torch.__file__).parent, Path(__file__).parent
_UNANSWERED = re.compile("Multiple dispatch failed|no implementation found for|unsupported operand type")


@dataclass
class Problem:
    outcome: Outcome
    check: str
    message: str
    # Where in the case it was found. Problems with the same check and place are the same problem.
    place: Any = None
    # For an exception, the function that raised it.
    origin: str = ""
    cause: str = ""
    traceback: str = ""
    round: int = 0

    def is_like(self, other: "Problem") -> bool:
        return (self.check, self.place, self.origin) == (other.check, other.place, other.origin)


@dataclass
class Trial:
    problems: list[Problem] = field(default_factory=list)
    events: Events = field(default_factory=Events)
    # The functions given to the compiler in the first round, and the graphs that it made of them.
    regions: int = 0
    first_graphs: int = 0
    graphs: int = 0
    finished: bool = False
    used_subject: bool = True
    note: str = ""


def seed_for(case: Case, dtype: str, round: int) -> int:
    """The same for every subject and mode, so that controls and stages see the same numbers."""
    return zlib.crc32(f"{case.name}/{dtype}/{round}".encode())


def run_trial(case: Case, subject: Subject, dtype: str, device: str, mode: str, rounds: int = ROUNDS) -> Trial:
    compiler = compiler_for(mode)
    with watching() as events:
        trial = Trial(events=events)
        for round in range(rounds):
            setup = (subject, getattr(torch, dtype), device, seed_for(case, dtype, round))
            cell = Cell(*setup)
            raised = []
            try:
                case.run(cell)
                cell = Cell(*setup, twin=cell, compiler=compiler)
                case.run(cell)
            except (Exception, SystemExit) as error:
                raised.append(problem_from(error, case.path))
            found = [Problem("wrong", check, message, step) for step, check, message in cell.mismatches]
            for problem in found + raised:
                problem.round = round
                if not any(problem.is_like(known) for known in trial.problems):
                    trial.problems.append(problem)
            if compiler:
                trial.graphs = compiler.graphs
                if round == 0:
                    trial.regions, trial.first_graphs = compiler.regions, compiler.graphs
            if raised:
                break
        else:
            trial.finished, trial.used_subject = True, cell.used_subject
    trial.note = "pinning was emulated" if pinning.EMULATIONS else ""
    return trial


def problem_from(error: BaseException, case_file: Path) -> Problem:
    """Tell a broken rule, a clean refusal and any other exception apart."""
    frames = traceback.extract_tb(error.__traceback__)
    place = next((frame.lineno for frame in frames if Path(frame.filename) == case_file), None)
    text = "".join(traceback.format_exception(error))[-6000:]
    root = error
    # The compiler wraps what a backend or a fake tensor raises.
    while type(root).__module__.startswith(("torch._dynamo", "torch._inductor")) and (
        inner := getattr(root, "inner_exception", None) or root.__cause__ or root.__context__
    ):
        root = inner
    frames = traceback.extract_tb(root.__traceback__) or frames
    raiser = Path(frames[-1].filename)
    said = re.sub(r"\x1b\[\d+m", "", str(root).strip().partition("\n")[0])[:500]
    rules = (
        case_file,
        built_in_folder(),
        _TORCH / "testing" / "_comparison.py",
        _HARNESS / "explore",
        Path(checks.__file__),
        Path(inspect.getfile(Cell)),
    )
    if isinstance(root, AssertionError) and (any(map(raiser.is_relative_to, rules))):
        return Problem("wrong", "assertion", said or f"{frames[-1].line} failed", place, frames[-1].name)
    name = type(root).__name__
    if isinstance(root, NotImplementedError) or (isinstance(root, TypeError) and _UNANSWERED.search(said)):
        return Problem("unsupported", "refusal", f"{name}: {said}", place, frames[-1].name, traceback=text)
    outside = (_TORCH, _HARNESS, built_in_folder(), case_file)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, outside))]
    if own and Path(own[-1].filename).is_file() and own[-1].name not in ("__torch_function__", "__torch_dispatch__"):
        cause = f"{name} at {short_location(own[-1].filename, own[-1].lineno)}"
    else:
        cause = f"{name}: {without_figures(said)}"
    # Where the stack runs out is chance.
    origin = "" if isinstance(root, RecursionError) else frames[-1].name
    return Problem("error", f"raised {name}", f"{name}: {said}", place, origin, cause, text)


def without_figures(text: str) -> str:
    """The text without what differs between the cells that one defect fails."""
    text = re.sub(r"\b(?:torch\.|c10::)?(?:b?float\d*|half|double)\b", "DTYPE", text, flags=re.IGNORECASE)
    text = re.sub(r"\b0x[0-9a-f]+|(?<![A-Za-z\d])\d(?:[\d.,]|e[+-])*(?<![.,])", "N", text)
    return textwrap.shorten(text, 160, placeholder=" ...")
