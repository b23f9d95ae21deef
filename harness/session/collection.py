"""Cells as pytest items. Each is judged by the engine, and its result travels in pytest's own report."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pytest

from torchconform.engine.engine import Engine
from torchconform.engine.process import TIMED_OUT
from torchconform.plan import expectations
from torchconform.plan.catalog import Case
from torchconform.plan.options import Isolation
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId, CellResult
from torchconform.reports.render.terminal import describe
from torchconform.session.service import Service, connect


class Cells:
    """The state of a process that collects and runs cells: pytest itself, or one xdist worker."""

    def __init__(self, config: pytest.Config, selection: Selection, known: list[expectations.Entry]) -> None:
        self.config, self.selection, self.known = config, selection, known
        self.usage_error = ""
        # pytest captures the real stderr once collecting begins.
        self._stderr = os.dup(2)
        config.add_cleanup(lambda: os.close(self._stderr))
        self._cleanup = contextlib.ExitStack()
        config.add_cleanup(self.close)

    def close(self) -> None:
        self._cleanup.close()

    @functools.cached_property
    def address(self) -> str:
        """Where the engine is. xdist's workers on the controller's machine are given the controller's."""
        if shared := getattr(self.config, "workerinput", {}).get("engine"):
            return str(shared)
        isolation = replace(Isolation.from_options(self.config.option), coverage=_coverage_options())
        service = Service(Engine(self.selection, isolation, tell=self._tell))
        self._cleanup.callback(service.close)
        return service.address

    @functools.cached_property
    def engine(self) -> Engine:
        return connect(self.address)

    @functools.cached_property
    def plan(self) -> Plan:
        return Plan(self.selection, self.engine)

    @functools.cached_property
    def about_the_run(self) -> dict[str, Any]:
        environment, problems = self.engine.about_the_run()
        return {"environment": environment, "problems": problems, "selection": self.plan.digest}

    def items(self, parent: pytest.Collector, only: str = "") -> list[CellItem]:
        """Those of the parent's file, or of one function in it."""
        try:
            cells = {} if self.usage_error else self.plan.add(parent.path.resolve(), only)
        except UsageError as error:
            self.usage_error, cells = str(error), {}
        return [CellItem.from_parent(parent, name=str(cell), cell=cell, case=case) for cell, case in cells.items()]

    def arrange(self, items: list[pytest.Item]) -> None:
        """Put this shard's cells after the ordinary tests."""
        if "plan" not in vars(self):
            return
        # --lf skips whole files, so the filters may seem to match nothing, and the shards would be dealt anew.
        is_partial = self.config.getoption("lf", False) and self.config.cache.get("cache/lastfailed", {})
        try:
            if not (is_partial or self.usage_error):
                self.plan.check()
        except UsageError as error:
            self.usage_error = str(error)
        ours = {item.cell: item for item in items if isinstance(item, CellItem)}
        chosen = [
            ours[cell] for cell in (self.plan.in_order() if is_partial else self.plan.this_shard()) if cell in ours
        ]
        items[:] = [] if self.usage_error else [item for item in items if not isinstance(item, CellItem)] + chosen

    def _tell(self, text: str) -> None:
        os.write(self._stderr, f"\ntorchconform: {text}\n".encode(errors="replace"))


def _coverage_options() -> dict[str, Any] | None:
    """If this process is being measured, as under `pytest --cov`, how the workers must measure to add to that."""
    if not (running := "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()):
        return None
    options = {name: running.get_option(f"run:{name}") for name in ("source", "source_pkgs", "branch", "data_file")}
    # Without a source, all of PyTorch would be measured.
    options["source"] = options["source"] or (None if options["source_pkgs"] else [os.getcwd()])
    return options | {
        "data_file": os.path.abspath(options["data_file"]),
        "config_file": running.config.config_file or False,
    }


CELLS = pytest.StashKey[Cells]()


class CaseFile(pytest.Collector):
    """Not a `pytest.File`, because --lf skips a file outside the root directory even if it has a failure."""

    @classmethod
    def of(cls, path: Path, parent: pytest.Collector) -> CaseFile:
        root = parent.config.rootpath
        # The id must be the same for a worker on another machine.
        nodeid = path.relative_to(root).as_posix() if path.is_relative_to(root) else f"{path.parent.name}/{path.name}"
        return cls.from_parent(parent, name=path.name, path=path, nodeid=nodeid)

    def collect(self) -> Iterator[CellItem]:
        yield from self.config.stash[CELLS].items(self)


class CellItem(pytest.Item):
    def __init__(self, *, cell: CellId, case: Case, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.cell, self.case = cell, case
        self.record: dict[str, Any] | None = None

    def runtest(self) -> None:
        cells, self.record = self.config.stash[CELLS], None
        try:
            result = self._judge(cells.engine)
            expectations.mark(result, cells.known, cells.about_the_run["environment"]["torch"])
        except UsageError as error:
            cells.usage_error = self.session.shouldfail = str(error)
            pytest.fail(str(error), pytrace=False)
        self.record = {"cell": msgspec.to_builtins(result), **cells.about_the_run}
        excused = result.expected or self.config.option.accept
        if result.failed and excused:
            pytest.xfail(result.reason or "accepted")
        elif result.failed:
            pytest.fail(describe(result), pytrace=False)
        elif result.expected and not self.config.option.accept:
            pytest.fail(f"{self.cell} is listed as a known failure, but is now {result.outcome}", pytrace=False)
        elif result.outcome != "pass":
            pytest.skip(f"{result.outcome}: {result.message}")

    def _judge(self, engine: Engine) -> CellResult:
        try:
            return engine.judge(self.cell, self.case)
        except pytest.fail.Exception as interruption:
            # pytest-timeout raises this from a signal handler.
            return CellResult(
                *self.cell, "timeout", message=str(interruption), rule=self.case.rule, check="timeout", cause=TIMED_OUT
            )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
