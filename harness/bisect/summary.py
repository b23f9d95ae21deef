"""The Markdown that ends a search, written to be pasted into a bug report."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from torchconform.bisect.git import git
from torchconform.bisect.search import Answer, Search
from torchconform.builds.index import without_password
from torchconform.reports.errors import UsageError
from torchconform.reports.format.environment import changed_packages
from torchconform.reports.format.results import CellId, CellResult
from torchconform.reports.render.terminal import excerpt
from torchconform.reports.text import listing, markdown_block, markdown_code, plural

PYTORCH_REPOSITORY = "https://github.com/pytorch/pytorch"


def summarize(search: Search, answer: Answer, notes: Sequence[str]) -> list[str]:
    """What changed, and what was tried. `conclusion` is the line that follows it."""
    describe, symptom = search.candidates.describe, search.symptom
    before, after = answer.before, answer.suspects[-1]
    bad = search.seen[before if answer.is_fix else after]
    assert bad.cell is not None
    verb = "was fixed" if answer.is_fix else "regressed"
    tried = [
        f"- {symptom.judge(seen.cell)}: {markdown_code(describe(name))}, {markdown_code(str(seen))}"
        for name, seen in search.seen.items()
    ]
    return [
        f"## {markdown_code(str(bad.cell.id))} {verb}",
        f"- Before: {markdown_code(describe(before))} gives {markdown_code(str(search.seen[before]))}\n"
        f"- After: {markdown_code(describe(after))} gives {markdown_code(str(search.seen[after]))}",
        *notes,
        *failure(bad.cell, bad.environment),
        _folded(f"{plural(len(tried), 'candidate')} tried", "\n".join(tried)),
    ]


def moved_too(search: Search, answer: Answer, package: str) -> list[str]:
    """The other packages that differ on the two sides of the change, because a build requires that."""
    before, after = (search.seen[name] for name in (answer.before, answer.suspects[-1]))
    installed = [
        name for name in {**before.beside, **after.beside} if before.beside.get(name) != after.beside.get(name)
    ]
    imported = map(canonicalize_name, changed_packages(before.environment, after.environment))
    return sorted({*installed, *imported} - {package})


def conclusion(search: Search, answer: Answer, others: Sequence[str] = ()) -> str:
    names = [markdown_code(search.candidates.describe(name)) for name in answer.suspects]
    first = "First good" if answer.is_fix else "First bad"
    also = f", with which {markdown_code(listing(others))} changed too, and may be the cause" if others else ""
    if len(names) == 1:
        return f"{first}: {names[0]}{also}"
    return f"{first} is one of these {len(names)}, of which only the last could be judged: {', '.join(names)}{also}"


def failure(cell: CellResult, environment: Mapping[str, object]) -> list[str]:
    lines = [f"Rule: {cell.rule}" if cell.rule else "", excerpt(cell.message)]
    for label, events in (("Graph break", cell.graph_breaks), ("Recompile", cell.recompiles)):
        lines += [f"{label} at {event.location}: {excerpt(event.reason)}" for event in events]
    versions = "\n".join(f"{name}: {value}" for name, value in environment.items())
    return [
        "The failure:",
        markdown_block("\n".join(filter(None, lines))),
        "Seen with:",
        markdown_block(versions),
    ]


def repro(cell_id: CellId, script: str, options: Sequence[str], command: Sequence[str]) -> list[str]:
    commands = [shlex.join(["torchconform", *words]) for words in (["repro", str(cell_id), *options], command)]
    return [
        "To print the repro, and to repeat the search:",
        markdown_block(without_password("\n".join(commands))),
        *([_folded("Repro", markdown_block(script.rstrip()))] if script else []),
    ]


def pytorch_commits(before: str, after: str, repository: str | None) -> str:
    """The commits on main between two nightlies, given the revisions that the two builds report."""
    if not all(re.fullmatch("[0-9a-f]{40}", revision) for revision in (before, after)):
        return "The two builds do not say which PyTorch commits they were made from."
    if repository and (main := _commits_on_main(repository, before, after)):
        return (
            f"PyTorch commits between them: {PYTORCH_REPOSITORY}/compare/{main[0]}...{main[1]}\n\n"
            f"To search those, use `--git` and `--build` with the ends `{main[0]}` and `{main[1]}`."
        )
    return (
        f"PyTorch changes between them: {PYTORCH_REPOSITORY}/compare/{before}...{after}\n\n"
        "A nightly is built from a commit on the nightly branch, whose subject names the commit on main."
    )


def _commits_on_main(repository: str, *revisions: str) -> list[str]:
    """A nightly's commit is titled `2026-01-31 nightly release (COMMIT ON MAIN)`."""
    source = str(Path(repository).resolve()) if Path(repository).exists() else repository
    with tempfile.TemporaryDirectory() as name:
        try:
            git(Path(name), "init", "--bare")
            git(Path(name), "fetch", "--depth=1", "--filter=tree:0", "--", source, *revisions, timeout=120)
            subjects = [git(Path(name), "log", "-1", "--format=%s", revision) for revision in revisions]
        except UsageError, OSError, subprocess.TimeoutExpired:
            return []
    found = [re.search(r"nightly release \(([0-9a-f]{40})\)", subject) for subject in subjects]
    return [match[1] for match in found if match] if all(found) else []


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
