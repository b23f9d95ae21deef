"""`--accept`: editing the file of known failures to agree with a run, and keeping all that the user wrote."""

import codecs
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import Specifier

from torchconform.plan.expectations import ENTRY_HEADER, Entry, mark, matches, parse, read_text, release_of
from torchconform.reports.files import locked, write_atomically
from torchconform.reports.format.results import CellResult
from torchconform.reports.text import mask_numbers

_MESSAGE_LENGTH = 100


def accept(path: Path, cells: list[CellResult], torch_version: str) -> list[Entry]:
    """Make the file agree with these cells, and return its entries."""
    with locked(path.resolve().parent):
        original = read_text(path, may_be_new=True)
        text = original.replace("\r\n", "\n")
        entries = parse(text, path)
        for cell in cells:
            mark(cell, entries, torch_version)
        if not (outdated := [cell for cell in cells if cell.unexpected]):
            return entries
        preamble, *chunks = ENTRY_HEADER.split(text)
        reasons: dict[str, str] = {}
        for index, entry in enumerate(entries):
            if gone := [str(cell.id) for cell in outdated if entry.lists(cell, torch_version)]:
                chunks[index] = _edited(chunks[index], entry, gone, release_of(torch_version))
                reasons = dict.fromkeys(gone, entry.reason) | reasons
        text = "".join([preamble, *chunks])
        for addition in _new_entries([cell for cell in outdated if cell.failed], reasons):
            text = f"{text.rstrip()}\n\n{_as_text(addition)}"
        entries = parse(text, path)
        has_bom = path.exists() and path.read_bytes().startswith(codecs.BOM_UTF8)
        write_atomically(path, ["\ufeff" * has_bom, text.replace("\n", "\r\n") if "\r\n" in original else text])
        return entries


def _edited(chunk: str, entry: Entry, gone: list[str], release: str) -> str:
    """The text of one entry, changed so that it no longer lists these cells on this release of torch."""
    # The comments that end the chunk introduce the next entry, so new keys must go above them.
    end = re.search(r"(?m)(^[ \t]*(#.*)?(\n|\Z))*\Z", chunk)
    body, closing = (chunk[: end.start()].rstrip("\n") + "\n", end[0]) if end else (chunk, "")
    document: Any = tomlkit.parse(body)
    table = document["known"][0]
    remaining = [pattern for pattern in entry.cells if pattern not in gone]
    # A run on one release says nothing about the others that the entry names.
    names_others = bool(entry.torch) and Specifier(f"=={release}") not in list(entry.torch)
    other_releases = f"{table.get('torch')},!={release}"
    if remaining:
        kept = {**table.unwrap(), "cells": _array(gone), "torch": other_releases}
        kept.pop("except", None)
        _leave_out(table, gone, remaining)
        edited = tomlkit.dumps(document) + (f"\n{_as_text(kept)}" if names_others else "")
    elif names_others:
        table["torch"] = other_releases
        edited = tomlkit.dumps(document)
    else:
        edited = ""
    lost = _comments(body) - _comments(edited)
    return "".join(f"{comment}\n" for comment in lost.elements()) + edited + closing


def _leave_out(table: Any, gone: list[str], remaining: list[str]) -> None:
    if not isinstance(table["cells"], str):
        for name in [name for name in table["cells"] if name in gone]:
            table["cells"].remove(name)
    # A pattern may cover cells that this run left out, so it stays, with exceptions.
    if covered := [name for name in gone if any(matches(name, pattern) for pattern in remaining)]:
        exceptions = table.get("except", [])
        if exceptions and not isinstance(exceptions, str):
            exceptions.extend(covered)
        else:
            table["except"] = _array([exceptions, *covered] if exceptions else covered)


def _comments(text: str) -> Counter[str]:
    # tomlkit has no public way to the comments inside an array.
    strings = r'"""(?s:.*?)"""' r"|'''(?s:.*?)'''" r'|"(?:\\.|[^"\\])*"' r"|'[^']*'"
    return Counter(match[1] for match in re.finditer(rf"{strings}|(#.*)", text) if match[1])


def _array(items: list[str]) -> Any:
    array = tomlkit.array()
    array.extend(items)
    return array.multiline(True)


def _as_text(entry: dict[str, Any]) -> str:
    return f"[[known]]\n{tomlkit.dumps(entry)}"


def _new_entries(failures: list[CellResult], reasons: dict[str, str]) -> list[dict[str, Any]]:
    """`reasons` holds what the file said of the cells that were listed with another failure."""
    groups = defaultdict(list)
    for cell in failures:
        # Numbers change with the machine. The words say what kind of failure it is.
        masked = mask_numbers(" ".join(cell.message.partition("\n")[0].split()), "*")
        lines = textwrap.wrap(masked, _MESSAGE_LENGTH, break_long_words=False, break_on_hyphens=False)
        reason = reasons.get(str(cell.id)) or cell.cause or cell.rule or "accepted"
        groups[cell.subject, reason, cell.outcome, "".join(lines[:1])].append(str(cell.id))
    return [
        {"cells": _array(sorted(names)), "outcome": outcome, "message": message, "reason": reason}
        for (_, reason, outcome, message), names in sorted(groups.items())
    ]
