import argparse
import contextlib
import os
import pdb
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchconform.engine.messages import TrialRequest
from torchconform.engine.process import REMOVED_VARIABLE, VARIABLES
from torchconform.plan.catalog import Case
from torchconform.plan.options import Isolation, add_own_cases, add_promise, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Offer, Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES
from torchconform.reports.text import plural, printable
from torchconform.verdict.records import Problem, Trial, TrialKey
from torchconform.worker.main import new_worker

if TYPE_CHECKING:
    from torchconform.worker.calls import Worker

_SECONDS_FOR_OTHERS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cell", metavar="CELL_ID")
    parser.add_argument("--pdb", action="store_true", help="start the debugger where an exception is raised")
    add_own_cases(parser.add_argument)
    add_promise(parser.add_argument)
    # This process is the first rank, and starts the others with these.
    parser.add_argument("--rank", type=int, default=0, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)


@dataclass
class _ThisProcess:
    worker: Worker
    offered: Offer

    def offer(self) -> Offer:
        return self.offered

    def cases(self, path: Path, only: str = "") -> list[Case]:
        return self.worker.cases(path, only)


def main(arguments: argparse.Namespace) -> int:
    selection, files = Selection.of(cell=[arguments.cell], use=arguments.use), all_case_files(arguments.cases)
    (cell,) = selection.cells
    os.environ.pop(REMOVED_VARIABLE, None)
    os.environ.update(VARIABLES)
    worker, offer = new_worker(cell.device), Offer([cell.device])
    worker.load_subject(cell.subject, Isolation())
    if not worker.knows_mode(cell.mode):
        raise UsageError(f"unknown mode {cell.mode!r}")
    case = Plan.of(selection, _ThisProcess(worker, offer), files).cells[cell]
    ranks = max(case.settings.ranks, worker.needs()[1])
    if cell.device == "cuda" and worker.machine().gpus < ranks:
        raise UsageError(f"{cell} cannot run here: it needs {plural(ranks, 'GPU')}")
    with _with_the_other_ranks(arguments, worker, ranks) as folder:
        offer.subjects[cell.subject] = facts = worker.try_subject()
        if misfit := facts.misfit(case, cell.mode):
            raise UsageError(f"{cell} does not apply: {misfit}")
        worker.warm_up(cell.mode) if cell.mode != "eager" else None
        request = TrialRequest(
            case,
            cell.dtype,
            TrialKey(cell.mode),
            folder / "case",
            True,
            promise=selection.promise(cell.subject, offer),
            is_layer=facts.is_layer,
        )
        attempt = worker.attempt(request)

        def classify(error: BaseException) -> Problem:
            if arguments.pdb and not arguments.rank:
                pdb.post_mortem(error.__traceback__)
            return attempt.classify(error)

        trial = attempt.run(classify)
        if ranks > 1 and (arguments.rank or not trial.problems):
            trial.problems = _problems_of_others(folder, arguments.rank, ranks, trial)
    if not arguments.rank:
        print(printable(_described(trial, case)))
    return int(any(problem.outcome in FAILURES for problem in trial.problems))


@contextlib.contextmanager
def _with_the_other_ranks(arguments: argparse.Namespace, worker: Worker, ranks: int) -> Iterator[Path]:
    """They run unseen, and stop at no breakpoint."""
    with contextlib.ExitStack() as stack:
        folder = arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = [*(f"--cases={path}" for path in arguments.cases), *(f"--use={use}" for use in arguments.use)]
        command = [sys.executable, "-m", "torchconform", "debug", arguments.cell, *options, f"--folder={folder}"]
        for rank in range(1, ranks) if not arguments.rank else ():
            variables, nothing = os.environ | {"PYTHONBREAKPOINT": "0"}, subprocess.DEVNULL
            other = subprocess.Popen(
                [*command, f"--rank={rank}"], env=variables, stdin=nothing, stdout=nothing, stderr=nothing
            )
            stack.callback(other.wait)
            stack.callback(other.kill)
        if ranks > 1:
            worker.join_ranks(arguments.rank, ranks, folder / "store")
        yield folder


def _problems_of_others(folder: Path, rank: int, ranks: int, trial: Trial) -> list[Problem]:
    """The others leave theirs in the folder, and the first rank waits for them."""
    if rank:
        (draft := folder / f"{rank}.draft").write_bytes(pickle.dumps(trial.problems))
        draft.rename(draft.with_suffix(".problems"))
        return []
    deadline = time.monotonic() + _SECONDS_FOR_OTHERS
    while len(files := sorted(folder.glob("*.problems"))) < ranks - 1:
        if time.monotonic() > deadline:
            return [Problem("error", "timeout", "the rule held on the first rank, but another did not finish")]
        time.sleep(0.05)
    return [replace(p, message=f"on rank {f.stem}, {p.message}") for f in files for p in pickle.loads(f.read_bytes())]


def _described(trial: Trial, case: Case) -> str:
    lines = [f"Rule: {case.rule}"]
    for problem in trial.problems:
        lines += [problem.traceback.rstrip(), f"{problem.outcome.upper()}: {problem.message}"]
    lines += [f"Graph break at {event.location}: {event.reason}" for event in trial.events.graph_breaks]
    lines += [f"Recompile at {event.location}: {event.reason}" for event in trial.events.recompiles]
    if trial.problems or trial.events.graph_breaks or trial.events.recompiles:
        lines.append("No control has run. `torchconform run` says whose fault this is.")
    else:
        lines.append("The rule held.")
    return "\n".join(filter(None, lines))
