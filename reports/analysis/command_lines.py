"""The commands that a report offers for copying, quoted for a POSIX shell."""

import shlex

from torchconform.reports.format.environment import Versions, packages, version
from torchconform.reports.format.results import CellResult
from torchconform.reports.format.uses import BROKEN_PROMISE


def repro_command(cell: CellResult) -> str:
    """Nothing for a cell that carries its own script, since its id cannot rebuild it."""
    return "" if cell.script else shlex.join(["torchconform", "repro", str(cell.id), *_promise(cell)])


def bisect_command(cell: CellResult, good: Versions, bad: Versions) -> str:
    """The search for whatever differs between the two runs."""
    if cell.script:
        return ""
    return shlex.join(["torchconform", "bisect", str(cell.id), *_bisect_options(cell, good, bad), *_promise(cell)])


def version_range(good: str, bad: str) -> list[str]:
    nightly = ["--nightly"] if ".dev" in good or ".dev" in bad else []
    return ["--good", good, "--bad", bad, *nightly]


def _promise(cell: CellResult) -> list[str]:
    return ["--use", cell.essential_to] if cell.check == BROKEN_PROMISE else []


def _bisect_options(cell: CellResult, good: Versions, bad: Versions) -> list[str]:
    def changed(name: str) -> bool:
        before, after = version(good, name), version(bad, name)
        return bool(before and after) and before != after

    if changed("torch"):
        return version_range(version(good), version(bad))
    if changed("torch_git"):
        commits = version_range(version(good, "torch_git"), version(bad, "torch_git"))
        return [*commits, "--git", "PYTORCH_CHECKOUT"]
    if candidates := [name for name in packages(bad) if changed(name)]:
        # A subject is usually named after its package: torchao-nf4, quanto-int8, mylib.quant:make.
        name = max(candidates, key=lambda name: any(word in cell.subject for word in name.split("-")))
        return [*version_range(version(good, name), version(bad, name)), "--package", name]
    if cell.mode != "eager" and cell.stage != "eager":
        return ["--stages"]
    # No version changed and the compiler has no part in it, which leaves the subject's own code.
    return [*version_range("GOOD_COMMIT", "HEAD"), "--git", "."]
