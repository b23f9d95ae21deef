"""How the report and the history grow with their input: python benchmarks/report_scale.py

Each command runs in a process of its own, on generated results, at one size and at ten times that size.
The filter is timed in Chromium, from the input event to the next painted frame.
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from itertools import count, islice, product
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from torchconform.reports.format.results import STAGES, CellResult, CompilerEvent, Counts, Results
from torchconform.reports.storage import save_results

DTYPES = ("float32", "bfloat16", "float16")
CELLS_PER_NIGHT = 1800
FILTERS = [
    ("outcome", "wrong"),
    ("mode", "inductor"),
    ("subject", "subject-3"),
    ("q", "case_1"),
    ("q", "differ"),
]

# Runs the command, then prints the peak memory of this process alone, in KiB.
MEASURED = """
import re, sys
from torchconform.cli.main import main
if main(sys.argv[1:]) > 1:
    sys.exit(2)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""

TIME_FILTER = """async ([name, value]) => {
  const control = document.querySelector(`[name=${name}]`);
  const start = performance.now();
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
  return performance.now() - start;
}"""


def generate(size: int, subjects: int, night: int = 0) -> Results:
    """One case in ten fails in each subject. Every month, a few other cases take their turn."""
    noise = random.Random(night)
    ids = (
        (f"subject-{subject}", case, dtype, mode)
        for case in count()
        for subject, dtype, mode in product(range(subjects), DTYPES, STAGES)
    )
    cells = []
    for subject, case, dtype, mode in islice(ids, size):
        name = f"topic_{case % 17}.case_{case}"
        cell = CellResult(subject, name, dtype, "cpu", mode, "pass", seconds=noise.random(), graphs=1)
        cell.rule = f"The rule of case {case}, which is about as long as a real one is."
        if (case + int(subject[-1])) % 10 == 0 or case % 50 == night // 30:
            cell.outcome, cell.cause, cell.stage = "wrong", f"values differ in {name}", "eager"
            cell.message = f"{noise.randrange(2048)} of 2048 values differ, by up to {noise.random():.3f}."
            cell.traceback = "".join(f'  File "{subject}.py", line {case + depth}\n' for depth in range(20))
            cell.graph_breaks = [CompilerEvent(f"Unsupported call in topic_{case % 17}", f"{name}:12")]
            cell.plain = Counts(1, 0, 0)
        cells.append(cell)
    date = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night)
    return Results({"torch": f"2.14.0.dev{date:%Y%m%d}+cpu", "python": "3.11.7"}, cells, date.isoformat())


def measure(command: str, inputs: list[Path], folder: Path) -> list[float]:
    """Seconds, peak MB of memory and MB of page."""
    start = time.perf_counter()
    arguments = [sys.executable, "-c", MEASURED, command, *map(str, inputs), "--report", str(folder)]
    output = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = time.perf_counter() - start
    return [seconds, int(output.split()[-1]) * 1024 / 1e6, (folder / "index.html").stat().st_size / 1e6]


def measure_page(path: Path) -> list[float]:
    """Milliseconds to open, and for the median and the slowest change of a filter."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        opened = (time.perf_counter() - start) * 1000
        times = [page.evaluate(TIME_FILTER, [name, text]) for name, value in FILTERS for text in (value, "")]
    return [opened, median(times), max(times)]


def print_rows(names: list[str], small: list[float], large: list[float]) -> None:
    for name, before, after in zip(names, small, large, strict=True):
        digits = 2 if before < 10 else 0
        print(f"| {name} | {before:,.{digits}f} | {after:,.{digits}f} | {after / before:.1f}x |", flush=True)


def main(scratch: Path) -> None:
    costs = ["time (s)", "peak memory (MB)", "page (MB)"]
    reports = []
    for size in (5_000, 50_000):
        source, folder = scratch / f"{size}.json", scratch / f"report-{size}"
        save_results(generate(size, subjects=8), source)
        reports.append(measure("report", [source], folder) + measure_page(folder / "index.html"))
    print("| `report` | 5,000 cells | 50,000 cells | Ratio |\n|---|--:|--:|--:|")
    print_rows([*costs, "opening the page (ms)", "a filter, median (ms)", "a filter, slowest (ms)"], *reports)

    nights = [scratch / f"night-{night}.json" for night in range(365)]
    for night, path in enumerate(nights):
        save_results(generate(CELLS_PER_NIGHT, subjects=1, night=night), path)
    print(f"\n| `history`, {CELLS_PER_NIGHT:,} cells a run | 36 runs | 365 runs | Ratio |\n|---|--:|--:|--:|")
    print_rows(costs, *(measure("history", nights[:size], scratch / "history") for size in (36, 365)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
