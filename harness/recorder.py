"""The controller's side of a run: gathering the results, writing the report, and setting the exit status."""

import importlib
import threading
import time
from datetime import datetime, timezone
from typing import Any

import msgspec
import pytest

from torchconform import expectations
from torchconform.collection import WORKER, CellItem
from torchconform.reports.errors import UsageError
from torchconform.reports.page import write_report
from torchconform.reports.results import CellResult, Results
from torchconform.reports.terminal import summary
from torchconform.reports.text import one_line


class Recorder:
    def __init__(self, config: pytest.Config, shard: str) -> None:
        self.config = config
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.results = Results({}, [], started=started, shard=shard)
        self.usage_error = ""
        self.prints_usage_error = True
        self._clock = time.monotonic()
        self._planned: set[str] = set()
        self._closing_words = ""
        # The report needs pandas, which can load while the cells run.
        self._loading_pandas = threading.Thread(target=importlib.import_module, args=["pandas"])

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._planned = {item.nodeid for item in session.items if isinstance(item, CellItem)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._planned = {nodeid for nodeid in ids if _is_cell(nodeid)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.usage_error = self.usage_error or getattr(node, "workeroutput", {}).get("usage_error", "")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not (record := getattr(report, "conformance", None)):
            return
        if not self.results.cells:
            self._loading_pandas.start()
        self._planned.discard(report.nodeid)
        self.results.cells.append(msgspec.convert(record["cell"], CellResult))
        self.results.selection = record["selection"]
        self.results.environment.update(record["environment"])
        self.results.problems += [text for text in record["problems"] if text not in self.results.problems]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.usage_error = self.usage_error or self.config.stash[WORKER].usage_error
        try:
            if self.results.cells:
                self._finish()
                if session.exitstatus == pytest.ExitCode.OK and not self.results.ok:
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
        except UsageError as error:
            self.usage_error = self.usage_error or str(error)
        if self.usage_error:
            self.usage_error, session.exitstatus = one_line(self.usage_error, 600), 2

    def _finish(self) -> None:
        self._loading_pandas.join()
        results, options = self.results, self.config.option
        results.cells.sort(key=lambda cell: cell.id)
        results.seconds = round(time.monotonic() - self._clock, 3)
        if self._planned:
            total = len(self._planned) + len(results.cells)
            results.problems.append(f"The run was interrupted: {len(results.cells)} of {total} cells finished.")
        try:
            if options.accept and not results.problems:
                entries = expectations.accept(options.expect, results.cells, results.environment["torch"])
                for cell in results.cells:
                    expectations.mark(cell, entries, results.environment["torch"])
        finally:
            # What was found is shown and kept, even if a file cannot be written.
            self._closing_words = summary(results)
            self._closing_words += f"\nReport: {write_report(results, options.report)}"

    def pytest_unconfigure(self) -> None:
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._closing_words:
            terminal.write_line(f"\n{self._closing_words}")
        if terminal and self.usage_error and self.prints_usage_error:
            terminal.write_line(f"torchconform: {self.usage_error}", red=True)


def _is_cell(nodeid: str) -> bool:
    name = nodeid.rpartition("::")[2]
    return name.count("/") == 4 and not name.endswith("]")
