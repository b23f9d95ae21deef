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
# A string, a comment or any other character. tomlkit has no public way to the comments inside an array.
_TOKEN = re.compile(r'"{3}(?s:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"' r"|'{3}(?s:.*?)'{3,5}|'[^']*'|(?P<comment>#.*)|\S")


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
        replaced: dict[str, list[Entry]] = defaultdict(list)
        for index, entry in enumerate(entries):
            if gone := [str(cell.id) for cell in outdated if entry.lists(cell, torch_version)]:
                chunks[index] = _edited(chunks[index], entry, gone, release_of(torch_version))
                for name in gone:
                    replaced[name].append(entry)
        text = "".join([preamble, *chunks])
        for addition in _new_entries([cell for cell in outdated if cell.failed], replaced):
            text = f"{text.rstrip()}\n\n{_as_text(addition)}"
        entries = parse(text, path)
        has_bom = path.exists() and path.read_bytes().startswith(codecs.BOM_UTF8)
        write_atomically(path, ["\ufeff" * has_bom, text.replace("\n", "\r\n") if "\r\n" in original else text])
        return entries


def _edited(chunk: str, entry: Entry, gone: list[str], release: str) -> str:
    """The text of one entry, changed so that it no longer lists these cells on this release of torch."""
    # The comments that end the chunk introduce the next entry, so new keys must go above them.
    last = max(token.end() for token in _TOKEN.finditer(chunk) if not token["comment"])
    rest_of_line, _, closing = chunk[last:].partition("\n")
    body = f"{chunk[:last]}{rest_of_line}\n"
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
    return Counter(token["comment"] for token in _TOKEN.finditer(text) if token["comment"])


def _array(items: list[str]) -> Any:
    array = tomlkit.array()
    array.extend(items)
    return array.multiline(True)


def _as_text(entry: dict[str, Any]) -> str:
    return f"[[known]]\n{tomlkit.dumps(entry)}"


def _new_entries(failures: list[CellResult], replaced: dict[str, list[Entry]]) -> list[dict[str, Any]]:
    """A cell that was listed with another failure keeps the reason and the releases of the entries in `replaced`."""
    groups = defaultdict(list)
    for cell in failures:
        # Numbers change with the machine. The words say what kind of failure it is.
        masked = mask_numbers(" ".join(cell.message.partition("\n")[0].split()), "*")
        lines = textwrap.wrap(masked, _MESSAGE_LENGTH, break_long_words=False, break_on_hyphens=False)
        earlier = replaced.get(str(cell.id), [])
        reason = "; ".join(dict.fromkeys(entry.reason for entry in earlier)) or cell.cause or cell.rule or "accepted"
        releases = str(earlier[0].torch) if earlier else ""
        groups[cell.subject, reason, cell.outcome, "".join(lines[:1]), releases].append(str(cell.id))
    return [
        {"cells": _array(sorted(names)), "outcome": outcome, "message": message, "reason": reason}
        | ({"torch": releases} if releases else {})
        for (_, reason, outcome, message, releases), names in sorted(groups.items())
    ]
