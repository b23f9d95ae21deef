"""Calling git."""

import os
import subprocess
from pathlib import Path

from torchconform.builds.environment import capture, last_line
from torchconform.reports.errors import UsageError

# Set when the command is started from a hook or an alias. They would aim every call at the user's checkout.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}


def try_git(folder: Path, *arguments: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *arguments]
    return capture(command, {**variables(), "GIT_TERMINAL_PROMPT": "0"}, timeout)


def git(folder: Path, *arguments: str, timeout: float | None = None) -> str:
    process = try_git(folder, *arguments, timeout=timeout)
    if process.returncode:
        raise UsageError(f"git {arguments[0]} failed in {folder}: {last_line(process)}")
    return process.stdout.rstrip("\n")
