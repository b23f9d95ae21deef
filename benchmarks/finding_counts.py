"""How many findings a planted fault gives, alone and beside another, and whether their repros are short and right.

python benchmarks/finding_counts.py            # the planted faults
python benchmarks/finding_counts.py REPORT...  # only the repros, of these runs' findings
"""

import functools
import io
import multiprocessing
import random
import runpy
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchconform.engine.pool import cores
from torchconform.engine.repros import Repro
from torchconform.plan.catalog import Case, is_sweep
from torchconform.reports.analysis.findings import find, title
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId, CellResult
from torchconform.reports.storage import load_results
from torchconform.verdict.records import TrialKey

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from driving import Judged, judging, python
from planted.faults import DECLARES_A_TOLERANCE, FAULTS, Fault

PAIRS = 12
EAGER = ("float32", "cpu", "eager")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def repro_of(judged: Judged, case: Case, cell: CellId) -> Repro:
    try:
        repro = judged.engine.repro(case, judged.engine.judge(cell, case))
    except UsageError as error:
        repro = Repro(str(error), fails=False)
    if not repro.fails:
        note(f"The repro of {cell} does not fail.")
    return repro


def exit_status(script: Path) -> int | None:
    if "multiprocessing.spawn" in script.read_text():
        return python(script, cwd=script.parent).returncode
    # A fork spares it the import of torch.
    (forks := multiprocessing.get_context("forkserver")).set_forkserver_preload(["torch._dynamo", "__main__"])
    (process := forks.Process(target=run_quietly, args=[script])).start()
    process.join()
    return process.exitcode


def run_quietly(script: Path) -> None:
    sys.path.append(str(script.parent))
    sys.stderr = io.StringIO()
    runpy.run_path(str(script), run_name="__main__")


def print_repros(repros: list[Repro]) -> None:
    lines = [repro.script.splitlines() for repro in repros]
    whole = statistics.median(map(len, lines))
    code = statistics.median(sum(line[:1] not in ("", "#") for line in each) for each in lines)
    print(f"{sum(repro.fails for repro in repros)} of {len(repros)} repros fail.")
    print(f"The median has {whole:g} lines, or {code:g} without empty ones and comments.")


def of_reports(folders: list[str]) -> None:
    cells = [str(finding.example.id) for folder in folders for finding in find(load_results(Path(folder)).cells)]
    with judging(Path.cwd(), cell=cells) as judged, ThreadPoolExecutor(cores()) as threads:
        print_repros(list(threads.map(lambda name: repro_of(judged, *judged.cases[name][::-1]), cells)))


class Planted:
    """Each fault is tried on its own cell, and on the eager float32 cells of one rank, apart from the sweep."""

    def __init__(self, judged: Judged, folder: Path) -> None:
        self._judged, self._folder = judged, folder
        self._cases = {case.name: case for _, case in judged.cases.values()}

    def _glance(self, subject: str, case: Case) -> list[str]:
        cell = CellId(subject, case.name, *EAGER)
        trial = self._judged.engine.run_trial(cell, case, TrialKey("eager"), False, rounds=1)
        return [problem.check for problem in trial.problems]

    @functools.cache  # noqa: B019
    def _sound(self, base: str) -> dict[Case, list[str]]:
        subject = f"{base}:make"
        cases = [case for cell, case in self._judged.cases.values() if cell == (subject, case.name, *EAGER)]
        return {
            case: self._glance(subject, case) for case in cases if case.settings.ranks == 1 and not is_sweep(case.path)
        }

    def examples(self, subject: str, *faults: Fault) -> list[CellResult]:
        """One for each finding."""
        cells = {CellId.parse(fault.cell)._replace(subject=subject) for fault in faults}
        for case, usual in self._sound(faults[0].base).items():
            if self._glance(subject, case) != usual:
                cells.add(CellId(subject, case.name, *EAGER))
        results = [self._judged.engine.judge(cell, self._cases[cell.case]) for cell in sorted(cells)]
        return [finding.example for finding in find(results)]

    def alone(self, fault: Fault) -> tuple[list[CellResult], list[Repro], int]:
        """Also returns how many of the repros pass without the fault."""
        examples = self.examples(fault.subject, fault)
        if len(examples) > 2:
            note("\n    ".join([f"{fault.name} gives {len(examples)}:", *(f"{c.case}: {title(c)}" for c in examples)]))
        repros, passing = [repro_of(self._judged, self._cases[cell.case], cell.id) for cell in examples], 0
        declares = fault.also if fault.also == DECLARES_A_TOLERANCE else ("", "")
        (mended := fault._replace(name=f"{fault.name}_mended", new=fault.old, also=declares)).write(self._folder)
        for cell, repro in zip(examples, repros, strict=True):
            script = self._folder / f"repro_{fault.name}.py"
            script.write_text(repro.script.replace(f"planted_{fault.name}", f"planted_{mended.name}"))
            passes = exit_status(script) == 0
            passing += passes
            if not passes:
                note(f"The repro of {cell.id} fails without the fault too.")
        return examples, repros, passing


def unrelated_pairs() -> list[tuple[Fault, Fault]]:
    """Faults of one subclass that different topics catch, in places that do not overlap."""
    noise, pairs = random.Random(0), []
    while len(pairs) < PAIRS:
        first, second = noise.sample(FAULTS, 2)
        topics = {fault.caught_by.partition(".")[0] for fault in (first, second)}
        is_apart = first.old not in second.old and first.sound_source.replace(first.old, "").count(second.old) == 1
        if first.base == second.base and len(topics) == 2 and is_apart and not (first.also[0] or second.also[0]):
            pairs.append((first, second))
    return pairs


def of_planted_faults(folder: Path) -> None:
    pairs = {f"planted_pair{index}:make": pair for index, pair in enumerate(unrelated_pairs())}
    for fault in FAULTS:
        fault.write(folder)
        (folder / f"{fault.base}.py").write_text(fault.sound_source)
    for index, (first, second) in enumerate(pairs.values()):
        first._replace(name=f"pair{index}", also=(second.old, second.new)).write(folder)
    sound = sorted({f"{fault.base}:make" for fault in FAULTS})
    subjects = [*sound, *(fault.subject for fault in FAULTS), *pairs]
    with (
        judging(folder, subject=subjects, dtype=["float32", "float16"], device=["cpu"]) as judged,
        ThreadPoolExecutor(cores()) as threads,
    ):
        planted = Planted(judged, folder)
        found, repros, passing = zip(*threads.map(planted.alone, FAULTS), strict=True)
        together = list(threads.map(lambda name: planted.examples(name, *pairs[name]), pairs))
    counts = Counter(min(len(examples), 4) for examples in found)
    print(
        f"Of {len(FAULTS)} faults, {counts[1]} give one finding, {counts[2]} two, {counts[3]} three, {counts[4]} more."
    )
    print(f"{sum(len(examples) >= 2 for examples in together)} of {PAIRS} pairs of faults give separate findings.")
    print_repros([repro for each in repros for repro in each])
    print(f"{sum(passing)} pass without their fault.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        of_reports(sys.argv[1:]) if sys.argv[1:] else of_planted_faults(Path(scratch))
