"""The user's file of known failures. docs/known-failures.md describes it."""

import difflib
import fnmatch
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES, CellResult

FORMAT = 1
MAX_BYTES = 10 * 2**20
_KEYS = ("cells", "except", "outcome", "message", "reason", "torch")
ENTRY_HEADER = re.compile(r"(?m)^(?=[ \t]*\[\[[ \t]*known[ \t]*\]\])")


@dataclass(frozen=True)
class Entry:
    cells: list[str]
    exceptions: list[str]
    outcome: str
    message: str
    reason: str
    torch: SpecifierSet

    def lists(self, cell: CellResult, torch_version: str) -> bool:
        def among(patterns: list[str]) -> bool:
            return any(name == p or ("*" in p and matches(name, p)) for p in patterns)

        name = str(cell.id)
        release = release_of(torch_version)
        return cell.outcome != "not_run" and among(self.cells) and not among(self.exceptions) and release in self.torch

    def describes(self, cell: CellResult) -> bool:
        # Text that was copied from a page may have other spaces and line breaks.
        message, words = (" ".join(text.split()) for text in (cell.message, self.message))
        return cell.outcome == self.outcome and matches(message, f"*{words}*")


def release_of(torch_version: str) -> str:
    """A nightly counts as the release that it leads to."""
    return Version(torch_version).base_version


def matches(text: str, pattern: str) -> bool:
    """Only * is special, since messages are full of brackets."""
    return fnmatch.fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def mark(cell: CellResult, entries: list[Entry], torch_version: str) -> None:
    """Set `expected` on a failure that an entry describes, and on a listed cell that no longer fails."""
    listing = [entry for entry in entries if entry.lists(cell, torch_version)]
    entry = next((entry for entry in listing if not cell.failed or entry.describes(cell)), None)
    cell.expected, cell.reason = entry is not None, entry.reason if entry else ""


def read_text(path: Path, may_be_new: bool = False) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for known failures")
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except OSError as error:
        if may_be_new and isinstance(error, FileNotFoundError) and path.parent.is_dir():
            return f"format = {FORMAT}\n"
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def parse(text: str, path: Path) -> list[Entry]:
    try:
        document = tomlkit.parse(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    if (version := document.pop("format", FORMAT)) != FORMAT:
        raise UsageError(f"{path} is in format {version!r}, and this torchconform reads format {FORMAT}")
    tables = document.pop("known", [])
    if document:
        raise UsageError(f"{path}: unknown key {next(iter(document))!r}; each entry begins with [[known]]")
    chunks = ENTRY_HEADER.split(text)
    if not isinstance(tables, list) or len(tables) != len(chunks) - 1:
        raise UsageError(f"{path}: each entry must begin with a line [[known]], with two brackets on each side")
    lines = itertools.accumulate(chunk.count("\n") for chunk in chunks)
    return [_entry(table, f"{path}, entry at line {line + 1}") for table, line in zip(tables, lines, strict=False)]


def _entry(table: dict[str, Any], where: str) -> Entry:
    for key, value in table.items():
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, n=1)
            raise UsageError(f"{where}: unknown key {key!r}; use {near[0] if near else ', '.join(_KEYS)}")
        items = value if key in ("cells", "except") and isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{where}: {key} must be text in quotes")
    for key in ("cells", "outcome", "reason"):
        if not table.get(key):
            raise UsageError(f"{where}: {key} is missing")
    if table["outcome"] not in FAILURES:
        raise UsageError(f"{where}: outcome {table['outcome']!r} is not one of {', '.join(FAILURES)}")
    cells, exceptions = (_as_list(table.get(key, [])) for key in ("cells", "except"))
    for pattern in cells + exceptions:
        if re.search(r"(^|[/*,])\s|\s($|[/*])", pattern) or not (pattern.count("/") == 4 or "*" in pattern):
            raise UsageError(f"{where}: {pattern!r} matches no subject/case/dtype/device/mode; * matches any text")
    try:
        versions = SpecifierSet(table.get("torch", ""))
    except InvalidSpecifier as error:
        raise UsageError(f"{where}: torch {table['torch']!r} is not a range such as '>=2.12,<2.14'") from error
    return Entry(cells, exceptions, table["outcome"], table.get("message", ""), table["reason"], versions)


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
