import argparse
import os
import re
from typing import Any

import pytest

from torchconform.collection import WORKER
from torchconform.options import add_own_cases, add_run_options, all_case_files, check_run_options
from torchconform.reports.errors import UsageError
from torchconform.selection import FILTERS, Selection


def workers(text: str) -> str:
    if not re.fullmatch(r"auto|\d{1,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of workers, or auto")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_own_cases(parser.add_argument)
    parser.add_argument("-n", type=workers, metavar="N", help="worker processes (default: one for each core)")


class _Command:
    """Keeps pytest's own output to the progress, and hands a usage error back to the command line."""

    recorder: Any = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.recorder = session.config.pluginmanager.get_plugin("torchconform-recorder")
        self.recorder.prints_usage_error = False
        # Connecting makes the server import torch, while xdist starts its workers.
        _ = session.config.stash[WORKER].runner
        if distributor := session.config.pluginmanager.get_plugin("terminaldistreporter"):
            distributor.ensure_show_status = lambda: None


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    check_run_options(arguments)
    files = all_case_files(arguments.cases)
    count = arguments.n or ("0" if 0 < len(selection.cells) <= 2 else "auto")
    forwarded = [f"--{name}={value}" for name in FILTERS for value in getattr(arguments, name)]
    forwarded += [f"--cell-timeout={arguments.cell_timeout}", f"--report={arguments.report}"]
    forwarded += [f"--{name}={value}" for name in ("expect", "shard") if (value := getattr(arguments, name))]
    forwarded += ["--accept"] * arguments.accept
    # One worker would only stand between pytest and the runner.
    forwarded += [] if count in ("0", "1") else ["-p", "xdist.plugin", "-n", count, "--maxschedchunk=1"]
    # The user's pytest setup has no say in a verdict.
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    sealed = ["-c", os.devnull, "--noconftest", "--assert=plain", "-p", "no:cacheprovider"]
    sealed += [f"--rootdir={os.path.commonpath([file.parent for file in files])}"]
    command = _Command()
    status = pytest.main(
        ["-p", "torchconform.plugin", *sealed, "-qq", "--no-summary", *forwarded, *map(str, files)], [command]
    )
    if command.recorder and command.recorder.usage_error:
        raise UsageError(command.recorder.usage_error)
    return {pytest.ExitCode.INTERRUPTED: 130}.get(status, min(status, 2))  # type: ignore[call-overload]
