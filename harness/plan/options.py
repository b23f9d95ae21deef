"""The options of a run, shared by `torchconform run` and the pytest plugin."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchconform.plan import expectations
from torchconform.plan.catalog import BUILT_IN_FOLDER, case_files
from torchconform.plan.selection import add_filters
from torchconform.reports.errors import UsageError
from torchconform.reports.files import PAGE_FILE, RESULTS_FILE, check_folder

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True)
class Isolation:
    """How trials are kept apart."""

    timeout: float = DEFAULT_TIMEOUT
    # Each trial gets a fresh process, and none runs in a batch.
    alone: bool = False
    # No process is forked.
    spawn: bool = False
    # The options of coverage.py, if the subject's code is to be measured.
    coverage: dict[str, Any] | None = None
    # The file that holds a subject which cannot be imported.
    sent_subject: Path | None = None

    @classmethod
    def from_options(cls, options: Any) -> Isolation:
        return cls(options.cell_timeout, getattr(options, "alone", False), getattr(options, "spawn", False))


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 86400 seconds")
    return float(text)


def findings(text: str) -> int:
    if not (text == "all" or text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or all")
    return sys.maxsize if text == "all" else int(text)


def add_timeout(add_option: Callable[..., Any], is_taken: bool = False) -> None:
    add_option(
        *([] if is_taken else ["--timeout"]),
        "--cell-timeout",
        dest="cell_timeout",
        type=seconds,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"when a cell counts as hung (default: {DEFAULT_TIMEOUT:g})",
    )


def add_report(add_option: Callable[..., Any]) -> None:
    text = "where index.html and results.json go (default: conformance-report)"
    add_option("--report", type=Path, default=Path("conformance-report"), metavar="DIR", help=text)


def add_expect(add_option: Callable[..., Any]) -> None:
    add_option("--expect", type=Path, metavar="FILE", help="a TOML file of known failures")


def add_run_options(add_option: Callable[..., Any], timeout_is_taken: bool = False) -> None:
    add_filters(add_option)
    add_timeout(add_option, timeout_is_taken)
    add_report(add_option)
    add_option(
        "--alone", action="store_true", help="run every trial in a fresh process: slower, with the same verdicts"
    )
    add_option("--spawn", action="store_true", help="start workers afresh and never fork, as on CUDA and macOS")
    add_option(
        "--findings", type=findings, default=10, metavar="N", help="how many to print: a number, or all (default: 10)"
    )
    add_expect(add_option)
    add_option("--accept", action="store_true", help="update that file to agree with this run")


def add_promise(add_option: Callable[..., Any]) -> None:
    """For the commands that take one cell, and not the filters."""
    add_option("--use", action="append", default=[], metavar="NAME", help="a promised use, as for run")


def add_own_cases(add_option: Callable[..., Any]) -> None:
    text = "a file or folder of your own cases, beside the built-in ones"
    add_option("--cases", action="append", default=[], type=Path, metavar="PATH", help=text)


def all_case_files(own: list[Path]) -> list[Path]:
    for path in own:
        if not path.exists():
            raise UsageError(f"--cases {path} does not exist")
        if not case_files([path]):
            raise UsageError(f"--cases {path} holds no case: a case is a function test_NAME(cell)")
    return list(dict.fromkeys(case_files([BUILT_IN_FOLDER, *own])))


def check_run_options(options: Any) -> str:
    """Returns the text of the known failures."""
    if options.accept and not options.expect:
        raise UsageError("--accept needs --expect FILE, the file to update")
    if options.accept and os.path.exists(options.expect) and not os.access(options.expect, os.W_OK):
        raise UsageError(f"--accept cannot update {options.expect}, which is read-only")
    check_folder(options.report, RESULTS_FILE, PAGE_FILE)
    text = expectations.read_text(options.expect, may_be_new=options.accept) if options.expect else ""
    expectations.parse(text, options.expect)
    return text
