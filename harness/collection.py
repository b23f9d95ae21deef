"""Cells as pytest items. Each is judged by the runner, and its result travels in pytest's own report."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pytest

from torchconform import expectations
from torchconform.catalog import Case
from torchconform.reports.errors import UsageError
from torchconform.reports.results import CellId
from torchconform.reports.terminal import describe
from torchconform.selection import Selection
from torchconform.server import RemoteRunner, Server


class Worker:
    """The state of a process that collects and runs cells: pytest itself, or one xdist worker."""

    def __init__(self, config: pytest.Config, selection: Selection, known: list[expectations.Entry]) -> None:
        self.config, self.selection, self.known = config, selection, known
        self.files: list[Path] = []
        self.cases: list[Case] = []
        self.usage_error = ""
        # Shards with the same digest are parts of one run.
        self.digest = ""

    @functools.cached_property
    def address(self) -> str:
        """Where the server is. xdist's workers on the controller's machine are given the controller's."""
        if shared := getattr(self.config, "workerinput", {}).get("server"):
            return shared
        server = Server(self.selection, self.config.option.cell_timeout)
        self.config.add_cleanup(server.close)
        return server.address

    @functools.cached_property
    def runner(self) -> RemoteRunner:
        runner = RemoteRunner(self.address)
        self.config.add_cleanup(runner.close)
        return runner

    def cells_in(self, file: Path) -> list[tuple[CellId, Case]]:
        self.files.append(file)
        if self.usage_error or not self.selection.may_want(file):
            return []
        try:
            cases, offer = self.runner.ask("cases", file), self.runner.ask("offer")
        except UsageError as error:
            self.usage_error = str(error)
            return []
        self.cases += cases
        return [(cell, case) for case in cases for cell in self.selection.cells_of(case, offer)]

    def arrange(self, items: list[pytest.Item]) -> None:
        ours = {item.cell: item for item in items if isinstance(item, CellItem)}
        if self.files and not self.usage_error:
            try:
                chosen = self.selection.arrange(list(ours), self.cases, self.files)
                self.digest = hashlib.sha256(repr(sorted(map(str, ours))).encode()).hexdigest()[:16]
                items[:] = [item for item in items if not isinstance(item, CellItem)] + [ours[c] for c in chosen]
            except UsageError as error:
                self.usage_error = str(error)
        if self.usage_error:
            items.clear()


WORKER = pytest.StashKey[Worker]()


class CaseFile(pytest.File):
    def collect(self) -> Iterator["CellItem"]:
        for cell, case in self.config.stash[WORKER].cells_in(self.path):
            yield CellItem.from_parent(self, name=str(cell), cell=cell, case=case)


class CellItem(pytest.Item):
    def __init__(self, *, cell: CellId, case: Case, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell, self.case = cell, case
        self.record: dict[str, Any] | None = None

    def runtest(self) -> None:
        worker = self.config.stash[WORKER]
        try:
            result = worker.runner.ask("judge", self.cell, self.case)
        except UsageError as error:
            worker.usage_error = self.session.shouldfail = str(error)
            pytest.fail(str(error), pytrace=False)
        environment = worker.runner.ask("environment")
        expectations.mark(result, worker.known, environment["torch"])
        self.record = {
            "cell": msgspec.to_builtins(result),
            "environment": environment,
            "selection": worker.digest,
            "problems": worker.runner.ask("problems"),
        }
        excused = result.expected or self.config.option.accept
        if result.failed and excused:
            pytest.xfail(result.reason or "accepted")
        elif result.failed:
            pytest.fail(describe(result), pytrace=False)
        elif result.expected and not self.config.option.accept:
            pytest.fail(f"{self.cell} is listed as a known failure, but is now {result.outcome}", pytrace=False)
        elif result.outcome != "pass":
            pytest.skip(f"{result.outcome}: {result.message}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
