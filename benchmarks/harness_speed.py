"""The same cells in PyTorch's own test framework and in torchconform, and the commands of the edit loop."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import seconds

HERE = Path(__file__).resolve().parent
PYTORCH = ["-m", "pytest", "-n2", "-q", "--noconftest", "-p", "no:cacheprovider"]
OURS = ["-m", "torchconform", "run", "-n2", "--subject=torchao-nf4", "--mode=aot_eager", "--mode=inductor"]
OURS += ["--device=cpu"]
CASES = [f"--case={case}" for case in ("to.dtype", "linear.plain", "backward.input_grad", "view.flatten")]
# For each number of cells, PyTorch's file, our options, and how often to repeat.
SIZES = {
    24: ("pytorch_style.py", CASES, 3),
    240: ("pytorch_style_large.py", [f"--cases={HERE / 'speed_cases.py'}", "--case=speed_cases"], 1),
}
# A user's module, which imports its library as it is loaded.
MODULE = """
import torch
from torchconform.published import BUILT_IN

subject = BUILT_IN[{!r}]
subject.build(torch.ones(128, 128))
"""
EDIT_LOOP = {
    "one eager cell": "run --cell nf4/linear.plain/float32/cpu/eager",
    "one inductor cell": "run --cell nf4/linear.plain/float32/cpu/inductor",
    "`list`": "list",
    "`run --mode eager`": "run --mode eager",
    "`report` of that run": "report conformance-report --report again",
    "`diff` of two such runs": "diff conformance-report again",
}


def cold_and_again(arguments: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        return seconds(arguments, folder), seconds(arguments, folder)


def watched(options: list[str], subject: str) -> float:
    """From a save of the subject's module to the end of the pass that it starts."""
    command = [sys.executable, *(option for option in options if "--subject" not in option), "--subject=mine:subject"]
    with tempfile.TemporaryDirectory() as folder:
        (module := Path(folder, "mine.py")).write_text(MODULE.format(subject))
        variables = os.environ | {"TMPDIR": folder, "TORCHCONFORM_CACHE": f"{folder}/cache"}
        with subprocess.Popen([*command, "--watch"], cwd=folder, env=variables, stdout=subprocess.PIPE) as process:
            times = []
            for save in range(4):
                started = time.perf_counter()
                printed = b"".join(iter(process.stdout.readline, b"Watching for a save. Ctrl-C ends it.\n"))
                assert b"PASSED" in printed, printed
                times.append(time.perf_counter() - started)
                time.sleep(0.5)
                module.write_text(f"{MODULE.format(subject)}# {save}\n")
            process.terminate()
    return statistics.median(times[1:])


def main() -> None:
    print("| Cells, on two workers | PyTorch's way | torchconform | Ratio |\n|---|--:|--:|--:|")
    for size, (file, options, repeats) in SIZES.items():
        commands = [*PYTORCH, str(HERE / file)], [*OURS, *options]
        runs = [list(map(cold_and_again, commands)) for _ in range(repeats)]
        for index, name in enumerate(["from empty caches", "again"]):
            theirs, ours = (statistics.median(run[side][index] for run in runs) for side in (0, 1))
            print(f"| {size}, {name} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.1f}x |", flush=True)
        ours = watched(commands[1], "torchao-nf4")
        print(f"| {size}, watched | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.1f}x |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        unit = min(seconds(["-c", "import torch"], folder) for _ in range(3))
        print(f"\n| Command, with warm caches | Time | In `import torch`s, of {unit:.1f} s |\n|---|--:|--:|")
        for name, command in EDIT_LOOP.items():
            taken = min(seconds(["-m", "torchconform", *command.split()], folder) for _ in range(2))
            print(f"| {name} | {taken:.1f} s | {taken / unit:.1f} |", flush=True)
        taken = watched(["-m", "torchconform", "run", "--case=linear.plain", "--mode=eager", "--dtype=float32"], "nf4")
        print(f"| from a save to the verdict of one eager cell | {taken:.2f} s | {taken / unit:.2f} |")


if __name__ == "__main__":
    main()
