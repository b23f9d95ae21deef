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
RUNS = {"The whole matrix, from empty caches": [], "Its eager part": ["--mode=eager"], "The whole matrix again": []}


def install_release(folder: Path) -> str:
    (source := folder / "source").mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", folder / "site"]
    subprocess.run([find_uv_bin(), "pip", "install", *options, source], check=True)
    return str(folder / "site")


def main() -> None:
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        site = install_release(Path(old))
        # Topics that are newer than the release are left out, so that both run the same cells.
        topics = [f"--case={file.stem}" for file in Path(site, "torchconform", "cases").glob("[a-z]*.py")]
        print(f"| | {RELEASE} | Now | Ratio | Outcomes that differ |\n|---|--:|--:|--:|--:|")
        for name, options in RUNS.items():
            command = ["-m", "torchconform", "run", "--device=cpu", "--report=report", *topics, *options]
            before, now = seconds(command, old, PYTHONPATH=site), seconds(command, new)
            theirs, ours = ({c.id: c.outcome for c in load_results(Path(f, "report")).cells} for f in (old, new))
            differing = sum(theirs.get(cell) != ours.get(cell) for cell in theirs | ours)
            print(
                f"| {name} | {before:.0f} s | {now:.0f} s | {before / now:.1f}x | {differing} of {len(ours):,} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
