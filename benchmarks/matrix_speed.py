"""The reference's whole matrix, now and at the first release, with a comparison of their outcomes."""

import subprocess
import sys
import tempfile
from pathlib import Path

from timing import seconds
from uv import find_uv_bin

from torchconform.reports.storage import load_results

RELEASE = "8285ebe"
ROOT = Path(__file__).resolve().parent.parent
RUNS = {"Its cells, from empty caches": [], "Its eager cells": ["--mode=eager"]}
COMMAND = ["-m", "torchconform", "run", "--device=cpu", "--report=report"]


def install_release(folder: Path) -> str:
    (source := folder / "source").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder / "site"]
    subprocess.run([find_uv_bin(), "pip", "install", *options, source], check=True)
    return str(folder / "site")


def outcomes(folder: str) -> dict[object, str]:
    return {cell.id: cell.outcome for cell in load_results(Path(folder, "report")).cells}


def print_row(name: str, before: float, now: float, old: str, new: str) -> None:
    theirs, ours = outcomes(old), outcomes(new)
    differing = sum(outcome != ours.get(cell) for cell, outcome in theirs.items())
    times = f"{before:.0f} s | {now:.0f} s | {before / now:.2f}x"
    print(f"| {name} | {len(ours):,} | {times} | {differing} of {len(theirs):,} |", flush=True)


def main() -> None:
    print(f"| | Cells now | {RELEASE} | Now | Ratio | Outcomes that differ |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        site, cases = install_release(Path(old)), []
        for name, options in RUNS.items():
            before = seconds([*COMMAND, *options], old, PYTHONPATH=site)
            if not cases:
                with tempfile.TemporaryDirectory() as whole:
                    print_row("Each default matrix, from empty caches", before, seconds(COMMAND, whole), old, whole)
                cases = sorted({f"--case={cell.case}" for cell in load_results(Path(old, "report")).cells})
            print_row(name, before, seconds([*COMMAND, *cases, *options], new), old, new)


if __name__ == "__main__":
    main()
