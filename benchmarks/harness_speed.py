"""The same 24 cells in PyTorch's own test framework and in torchconform, and the commands of the edit loop."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
PYTORCH = ["-m", "pytest", "-n2", "-q", "--noconftest", "-p", "no:cacheprovider"]
PYTORCH += [str(Path(__file__).with_name("pytorch_style.py"))]
OURS = ["-m", "torchconform", "run", "-n2", "--subject=torchao-nf4", "--mode=aot_eager", "--mode=inductor"]
OURS += [f"--case={case}" for case in ("to.dtype", "linear.plain", "backward.input_grad", "view.flatten")]
OURS += ["--device=cpu"]
EDIT_LOOP = {
    "one eager cell": "run --cell nf4/linear.plain/float32/cpu/eager",
    "one inductor cell": "run --cell nf4/linear.plain/float32/cpu/inductor",
    "`list`": "list",
    "`run --mode eager`": "run --mode eager",
    "`report` of that run": "report conformance-report --report again",
    "`diff` of two such runs": "diff conformance-report again",
}


def seconds(arguments: list[str], folder: str) -> float:
    """Every cache, PyTorch's and ours, is in the folder."""
    environment = {**os.environ, "TMPDIR": folder, "TORCHCONFORM_CACHE": f"{folder}/cache"}
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - started


def cold_and_again(arguments: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(arguments, folder), seconds(arguments, folder)


def main() -> None:
    runs = [(cold_and_again(PYTORCH), cold_and_again(OURS)) for _ in range(REPEATS)]
    print("| 24 cells, two workers | PyTorch's way | torchconform | Ratio |\n|---|--:|--:|--:|")
    for index, name in enumerate(["From empty caches", "Again"]):
        theirs, ours = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
        print(f"| {name} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.1f}x |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        unit = min(seconds(["-c", "import torch"], folder) for _ in range(REPEATS))
        print(f"\n| Command, with warm caches | Time | In `import torch`s, of {unit:.1f} s |\n|---|--:|--:|")
        for name, command in EDIT_LOOP.items():
            taken = min(seconds(["-m", "torchconform", *command.split()], folder) for _ in range(2))
            print(f"| {name} | {taken:.1f} s | {taken / unit:.1f} |", flush=True)


if __name__ == "__main__":
    main()
