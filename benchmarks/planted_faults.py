"""The share of planted faults that the matrix catches, and that `explore` catches alone."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

from torchconform.cli.explore import EAGER_BATCH, EAGER_EXAMPLES
from torchconform.engine.engine import Engine
from torchconform.explore.search import Exploration
from torchconform.plan.catalog import DTYPES
from torchconform.plan.options import Isolation, all_case_files
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection

TESTS = Path(__file__).parent.parent / "tests"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sys.path += [folder, str(TESTS), str(TESTS / "planted"), str(TESTS.parent / "examples")]
        from planted.faults import FAULTS

        for fault in FAULTS:
            fault.write(Path(folder))
        sound = sorted({f"{fault.base}:make" for fault in FAULTS})
        selection = Selection.of(subject=[*sound, *(fault.subject for fault in FAULTS)], device=["cpu"])
        with closing(Engine(selection, Isolation())) as engine:
            plan = Plan.of(selection, engine, all_case_files([])).cells.items()

            def by_matrix(subject: str, base: str, first: str) -> bool:
                """Some cell of the default matrix fails, and does not without the fault."""
                cells = sorted((pair for pair in plan if pair[0].subject == subject), key=lambda p: str(p[0]) != first)
                return any(
                    engine.judge(cell, case).failed and not engine.judge(cell._replace(subject=base), case).failed
                    for cell, case in cells
                )

            def by_explore(subject: str) -> bool:
                search = Exploration(engine, subject, "eager", "cpu", seed=0)
                # Shrinking takes most of the time, and has no say in whether a fault is found.
                search._shrink = lambda program, signature: program
                while search.tried < EAGER_EXAMPLES and not search.findings:
                    search.advance(EAGER_BATCH, list(DTYPES))
                return bool(search.findings)

            alarms = [subject for subject in sound if by_explore(subject)]
            missed = {
                "The matrix": [f.name for f in FAULTS if not by_matrix(f.subject, f"{f.base}:make", f.cell)],
                "`explore` alone, by default": [f.name for f in FAULTS if not by_explore(f.subject)],
            }
    print("| | Caught | Share |\n|---|--:|--:|")
    for name, names in missed.items():
        caught = len(FAULTS) - len(names)
        print(f"| {name} | {caught} of {len(FAULTS)} | {caught / len(FAULTS):.0%} |")
    for name, names in missed.items():
        print(f"\n{name} misses: {', '.join(names) or 'nothing'}.")
    print(f"\n`explore` blames a sound subclass: {', '.join(alarms) or 'never'}.")


if __name__ == "__main__":
    main()
