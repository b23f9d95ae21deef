"""Whether batches or spawned workers change a verdict."""

import sys
import tempfile
from pathlib import Path

from timing import seconds

from torchconform.cache import cache_folder
from torchconform.published import BUILT_IN
from torchconform.reports.storage import load_results

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from planted.faults import FAULTS

PUBLISHED = [f"--subject={name}" for name in BUILT_IN if name not in ("nf4", "dense")]
COMPILED = ["--case=linear.plain", "--case=linear.bias", "--case=view.op", "--case=to.copy", "--case=recompile"]
# For each comparison, the option that changes how trials run, and the cells.
COMPARISONS = {
    "`nf4`, in `float32`": ("--alone", ["--dtype=float32"]),
    "Half of those, in `eager` and `aot_eager`": (
        "--spawn",
        ["--dtype=float32", "--mode=eager", "--mode=aot_eager", "--shard=1/2"],
    ),
    # All of their cells would take hours alone.
    "A twentieth of the published subjects' eager cells": (
        "--alone",
        [*PUBLISHED, "--dtype=first", "--mode=eager", "--shard=1/20"],
    ),
    "Some of their compiled cells": (
        "--alone",
        [*PUBLISHED, *COMPILED, "--dtype=first", "--mode=aot_eager", "--shard=1/3"],
    ),
    # A fault's cell comes after others of the same subject, so that it really runs in a batch.
    "The planted faults": (
        "--alone",
        [f"--cell={cell}" for f in FAULTS for cell in (f"{f.subject}/alias.data/float32/cpu/eager", f.cell)],
    ),
}


def main() -> None:
    print("| Cells | Compared with | Verdicts that differ |\n|---|---|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for fault in FAULTS:
            fault.write(Path(folder))
        for name, (option, cells) in COMPARISONS.items():
            usual, others = verdicts(folder, cells), verdicts(folder, [*cells, option])
            differing = [str(cell) for cell in usual if usual[cell] != others[cell]]
            print(f"| {name} | `{option}` | {len(differing)} of {len(usual):,} |", *differing, flush=True)


def verdicts(folder: str, options: list[str]) -> dict[object, object]:
    command = ["-m", "torchconform", "run", "--report=report", *options]
    seconds(command, folder, may_fail=True, TORCHCONFORM_CACHE=str(cache_folder()))
    cells = load_results(Path(folder, "report")).cells
    return {cell.id: (cell.outcome, cell.check, cell.stage, cell.graphs, cell.flaky) for cell in cells}


if __name__ == "__main__":
    main()
