"""The sweep of the reference, beside the same samples in PyTorch's own `@ops` tests."""

import statistics
import tempfile

from harness_speed import HERE, PYTORCH
from timing import seconds

OURS = ["-m", "torchconform", "run", "-n2", "--case=opinfo", "--device=cpu"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        first = seconds(OURS, folder)
        runs = [(seconds([*PYTORCH, str(HERE / "pytorch_style_ops.py")], folder), seconds(OURS, folder)) for _ in "ab"]
    theirs, again = map(statistics.median, zip(*runs, strict=True))
    print("| The sweep, on two workers | PyTorch's way | torchconform | Ratio |\n|---|--:|--:|--:|")
    for name, ours in [("With its samples read", again), ("The first on a build of torch", first)]:
        print(f"| {name} | {theirs:.0f} s | {ours:.0f} s | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    main()
