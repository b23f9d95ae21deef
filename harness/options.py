"""The options of a run, shared by `torchconform run` and the pytest plugin."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchconform import expectations
from torchconform.catalog import built_in_folder, case_files
from torchconform.reports.errors import UsageError
from torchconform.selection import add_filters

DEFAULT_TIMEOUT = 300.0


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 86400 seconds")
    return float(text)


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


def add_run_options(add_option: Callable[..., Any], timeout_is_taken: bool = False) -> None:
    add_filters(add_option)
    add_timeout(add_option, timeout_is_taken)
    add_report(add_option)
    add_option("--expect", type=Path, metavar="FILE", help="a TOML file of known failures")
    add_option("--accept", action="store_true", help="update that file to agree with this run")


def add_own_cases(add_option: Callable[..., Any]) -> None:
    text = "a file or folder of your own cases, beside the built-in ones"
    add_option("--cases", action="append", default=[], type=Path, metavar="PATH", help=text)


def all_case_files(own: list[Path]) -> list[Path]:
    for path in own:
        if not path.exists():
            raise UsageError(f"--cases {path} does not exist")
        if not case_files([path]):
            raise UsageError(f"--cases {path} holds no case: a case is a function test_NAME(cell)")
    return list(dict.fromkeys(file.resolve() for file in case_files([built_in_folder(), *own])))


def check_report_folder(folder: Path) -> None:
    """Find out now, and not after the run."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write the report to {folder}: {nearest} is not a writable folder")


def check_run_options(options: Any) -> str:
    """Returns the text of the known failures."""
    if options.accept and not options.expect:
        raise UsageError("--accept needs --expect FILE, the file to update")
    check_report_folder(options.report)
    text = expectations.read_text(options.expect, may_be_new=options.accept) if options.expect else ""
    expectations.parse(text, options.expect)
    return text
