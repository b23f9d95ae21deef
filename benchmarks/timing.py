"""Timing a Python command whose caches, PyTorch's and ours, are all in one folder."""

import os
import subprocess
import sys
import time


def seconds(arguments: list[str], folder: str, may_fail: bool = False, **variables: str) -> float:
    environment = {**os.environ, "TMPDIR": folder, "TORCHCONFORM_CACHE": f"{folder}/cache", **variables}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode not in (0, int(may_fail)):
        sys.exit(f"{' '.join(arguments)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.perf_counter() - started
