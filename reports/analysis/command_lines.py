"""The commands that a report offers for copying, quoted for a POSIX shell."""

import shlex

from torchconform.reports.format.environment import Versions, changed_packages, version
from torchconform.reports.format.results import UNIMPORTABLE, CellResult


def command_line(name: str, cell: CellResult, *options: str) -> str:
    """Nothing for a cell that its id cannot rebuild: one that `explore` made, or one of a notebook's subjects."""
    if cell.script or cell.subject.startswith(UNIMPORTABLE):
        return ""
    return shlex.join(["torchconform", name, str(cell.id), *options, *cell.options])


def repro_command(cell: CellResult) -> str:
    return command_line("repro", cell)


def bisect_commands(cell: CellResult, good: Versions, bad: Versions) -> list[str]:
    """A search for each thing that differs between the two runs."""
    return list(filter(None, (command_line("bisect", cell, *options) for options in _searches(cell, good, bad))))


def version_range(good: str, bad: str) -> list[str]:
    nightly = ["--nightly"] if ".dev" in good or ".dev" in bad else []
    return ["--good", good, "--bad", bad, *nightly]


def _searches(cell: CellResult, good: Versions, bad: Versions) -> list[list[str]]:
    searches = []
    # A subject is usually named after its package: torchao-nf4, quanto-int8, mylib.quant:make.
    for name in sorted(
        changed_packages(good, bad),
        key=lambda name: name != "torch" and not any(word in cell.subject for word in name.split("-")),
    ):
        if version(good, name) != version(bad, name):
            searches.append(
                [*version_range(version(good, name), version(bad, name)), *["--package", name] * (name != "torch")]
            )
        else:
            commits = version_range(version(good, "torch_git"), version(bad, "torch_git"))
            searches.append([*commits, "--git", "PYTORCH_CHECKOUT"])
    if searches:
        return searches
    if cell.mode != "eager" and cell.stage != "eager":
        return [["--stages"]]
    # No version changed and the compiler has no part in it, which leaves the subject's own code.
    return [[*version_range("GOOD_COMMIT", "HEAD"), "--git", "."]]
