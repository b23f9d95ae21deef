"""Reading and writing results.json. docs/results-format.md describes the format."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from torchconform.reports.errors import UsageError
from torchconform.reports.files import RESULTS_FILE, write_atomically
from torchconform.reports.format.results import Results
from torchconform.reports.text import one_line

FORMAT = 1
MAX_BYTES = 2**30


def results_file(path: Path) -> Path:
    return path / RESULTS_FILE if os.path.isdir(path) else path


def run_name(path: Path) -> str:
    """What the user calls a run: its folder or its file. A night of the history is known by its date."""
    name = (path.parent if path.name == RESULTS_FILE else path).as_posix()
    return "" if re.fullmatch(r"\d{8}T[\d.]+Z\.json", path.name) else name.removeprefix(f"{Path.cwd().as_posix()}/")


def distinct_files(paths: Iterable[Path]) -> list[Path]:
    """The results files, without those that a glob reached twice, as through a link named `latest`."""
    return list({os.path.realpath(file): file for file in map(results_file, paths)}.values())


def load_results(path: Path) -> Results:
    """Read a results.json, or the one in a folder."""
    path = results_file(path)
    document = _read_json(path)
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is not a torchconform results file: it has no integer `format`")
    if version > FORMAT:
        raise UsageError(f"{path} is in format {version}, and this version reads format {FORMAT}: upgrade torchconform")
    try:
        results = msgspec.convert(document, Results)
        _check(results)
    except (msgspec.ValidationError, ValueError) as error:
        raise UsageError(f"{path} is not a valid results file: {one_line(str(error))}") from error
    return results


def save_results(results: Results, path: Path) -> None:
    """Write a results.json in one step: a write that fails leaves the earlier file as it was."""
    write_atomically(results_file(path), _lines(results))


def _lines(results: Results) -> Iterator[str]:
    """One cell or use to a line, so that grep and a text diff work on the file."""
    yield f'{{\n  "format": {FORMAT},\n'
    for name, value in vars(results).items():
        if name not in ("uses", "cells"):
            yield f'  "{name}": {json.dumps(value)},\n'
    yield '  "uses": [' + ",".join(f"\n    {json.dumps(vars(use))}" for use in results.uses) + "\n  ],\n"
    yield '  "cells": ['
    for index, cell in enumerate(results.cells):
        yield ("," if index else "") + "\n    " + json.dumps({"id": str(cell.id), **vars(cell)}, default=vars)
    yield "\n  ]\n}\n"


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a results file")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is truncated, or is not JSON: {error}") from error


def _check(results: Results) -> None:
    """What the types alone cannot say."""
    for cell_id, count in Counter(cell.id for cell in results.cells).items():
        if count > 1:
            raise ValueError(f"the cell {cell_id} appears {count} times")
    for seconds in [results.seconds, *(cell.seconds for cell in results.cells)]:
        if not math.isfinite(seconds):
            raise ValueError(f"{seconds} is not a number of seconds")
    # Each raises ValueError when its text is malformed.
    _ = results.start_time, results.shard_numbers
