"""The share of machine-made faults that the matrix catches: python benchmarks/mutants.py [SUBCLASS]...

cosmic-ray changes one operator, number, keyword or decorator of a sound subclass at a time. A mutant is killed
when a cell fails with it and not without it. Those in sound_mutants.toml were read, and are still sound.
"""

import argparse
import difflib
import functools
import itertools
import random
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import parso
import tomlkit
from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes
from cosmic_ray.mutating import mutate_code

from torchconform.cli.explore import EAGER_BATCH, EAGER_EXAMPLES
from torchconform.engine.engine import Engine
from torchconform.engine.pool import cores
from torchconform.explore.search import Exploration
from torchconform.plan.catalog import DTYPES, is_sweep
from torchconform.plan.options import Isolation, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.analysis.findings import mode_rank
from torchconform.reports.format.results import CellId
from torchconform.verdict.records import TrialKey

HERE = Path(__file__).resolve().parent
SUBCLASSES = {
    "rowwise": HERE.parent / "tests/planted/rowwise.py",
    "affine": HERE.parent / "tests/planted/affine.py",
    "float24": HERE.parent / "examples/float24.py",
    "nf4": HERE.parent / "nf4/ops.py",
}
# What makes a subject of that file alone: its handlers take the place of the installed ones.
NF4_OPENING = """
from torchconform.nf4 import to_nf4 as make
from torchconform.nf4.tensor import HANDLERS
for op in [op for op, handler in HANDLERS.items() if handler.__module__ == "torchconform.nf4.ops"]:
    del HANDLERS[op]
"""
SAMPLE = 80
KILLED, SURVIVED, EXPLORED = "Killed", "Survived", "Found by `explore` alone"
# These have no part in the score. A new refusal is no fault, though `diff` reports it.
UNBUILT, REFUSES, SOUND = "Cannot be built", "Refuses more", "Still sound"


def mutants(source: str) -> dict[str, str]:
    """By the line that changed. One change is drawn for each place, and then a sample of the places."""
    tree, noise, places = parso.parse(source), random.Random(0), defaultdict(list)
    for name in sorted(plugins.operator_names()):
        if not (kind := plugins.get_operator(name)).arguments():
            positions = [position for node in ast_nodes(tree) for position in kind().mutation_positions(node)]
            for occurrence, position in enumerate(positions):
                places[position].append((kind(), occurrence))
    drawn = [noise.choice(places[place]) for place in noise.sample(sorted(places), min(SAMPLE, len(places)))]
    texts = [mutate_code(source, *change) for change in drawn]
    return {_change(source, text): text for text in texts if text}


def _change(source: str, text: str) -> str:
    lines = list(difflib.unified_diff(source.splitlines(), text.splitlines(), n=0))[2:]
    return " ".join(f"{lines[0].split()[1][1:]}: {lines[-1]}".split())


class Hunt:
    def __init__(self, engine: Engine, base: str, quick: bool) -> None:
        self._engine, self._kills = engine, Counter[CellId]()
        selection = Selection.of(subject=[base], device=["cpu"])
        self._cases = Plan.of(selection, engine, all_case_files([])).cells
        # The rest of the matrix would take hours, and could only kill more.
        cells = [
            cell
            for cell, case in self._cases.items()
            if cell.mode in ("eager", *[(case.settings.modes or ["aot_eager"])[0]] * (cell.dtype == "float32"))
        ]
        self._cells = [cell for cell in cells if not (quick and any(self._cost(cell)))]
        self._sound_glance = functools.cache(lambda cell: self._glance(cell, base))

    def _glance(self, cell: CellId, subject: str) -> object:
        """One trial, unconfirmed. A cell is judged only where this differs from the sound subclass's."""
        trial = self._engine.run_trial(cell._replace(subject=subject), self._cases[cell], TrialKey(cell.mode), False)
        return [(problem.check, problem.line) for problem in trial.problems], trial.graphs

    def _cost(self, cell: CellId) -> tuple[int, ...]:
        case = self._cases[cell]
        return mode_rank(cell.mode), is_sweep(case.path), cell.dtype != "float32", case.settings.ranks > 1

    def fate(self, subject: str, explores: bool) -> str:
        if self._engine.setup.obstacle(self._cells[0]._replace(subject=subject)):
            return UNBUILT
        for cell in sorted(self._cells, key=lambda cell: (-self._kills[cell], self._cost(cell))):
            if self._glance(cell, subject) == self._sound_glance(cell):
                continue
            result = self._engine.judge(cell._replace(subject=subject), self._cases[cell])
            sound = self._engine.judge(cell, self._cases[cell])
            if (result.failed and not sound.failed) or (sound.outcome, result.outcome) == ("pass", "unsupported"):
                self._kills[cell] += 1
                return KILLED if result.failed else REFUSES
        search = Exploration(self._engine, subject, "eager", "cpu", seed=0)
        while explores and search.tried < EAGER_EXAMPLES and not search.findings:
            search.advance(EAGER_BATCH, list(DTYPES))
        return EXPLORED if search.findings else SURVIVED


def fates(name: str, quick: bool) -> Counter[str]:
    source = SUBCLASSES[name].read_text()
    sound = tomlkit.parse((HERE / "sound_mutants.toml").read_text())[name]
    drawn = mutants(source)
    subjects = {change: f"{name}_{index}:make" for index, change in enumerate(drawn) if change not in sound}
    counts = Counter({SOUND: len(drawn) - len(subjects)})
    with tempfile.TemporaryDirectory() as folder:
        sys.path.append(folder)
        for subject, text in [(f"{name}:make", source), *((subjects[change], drawn[change]) for change in subjects)]:
            Path(folder, subject.replace(":make", ".py")).write_text(NF4_OPENING * (name == "nf4") + text)
        selection = Selection.of(subject=[f"{name}:make", *subjects.values()], device=["cpu"])
        with closing(Engine(selection, Isolation(timeout=30))) as engine, ThreadPoolExecutor(cores()) as threads:
            hunt = Hunt(engine, f"{name}:make", quick)
            found = threads.map(hunt.fate, subjects.values(), itertools.repeat(not quick))
            for change, fate in zip(subjects, found, strict=True):
                counts[fate] += 1
                if fate in (SURVIVED, EXPLORED):
                    print(f"{fate}: {name} {change}", file=sys.stderr, flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subclass", nargs="*", default=list(SUBCLASSES), help=", ".join(SUBCLASSES))
    parser.add_argument("--quick", action="store_true", help="try only the cheapest cells, to find survivors to read")
    options = parser.parse_args()
    columns = [UNBUILT, REFUSES, SOUND, KILLED, EXPLORED, SURVIVED]
    print(f"| Subclass | {' | '.join(columns)} | Score |\n|---|{'--:|' * 7}")
    for name in options.subclass:
        counts = fates(name, options.quick)
        score = counts[KILLED] / (counts[KILLED] + counts[EXPLORED] + counts[SURVIVED])
        print(f"| `{name}` | {' | '.join(str(counts[column]) for column in columns)} | {score:.0%} |", flush=True)


if __name__ == "__main__":
    main()
