"""The side of pytest's controller: taking the results out of pytest's reports, and setting the exit status."""

from typing import Any

import msgspec
import pytest

from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellResult
from torchconform.reports.text import one_line
from torchconform.session.collection import CELLS, CellItem
from torchconform.session.ledger import Ledger


class Recorder:
    def __init__(self, config: pytest.Config, shard: str) -> None:
        self._config, self._ledger = config, Ledger(shard)
        self._usage_error = ""
        self._unfinished: set[str] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._unfinished = {item.nodeid for item in session.items if isinstance(item, CellItem)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        # A worker that replaces a crashed one collects again, when some cells have finished.
        if not self._ledger:
            self._unfinished = {nodeid for nodeid in ids if _is_cell(nodeid)}

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._usage_error = self._usage_error or getattr(node, "workeroutput", {}).get("usage_error", "")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := getattr(report, "conformance", None):
            self._unfinished.discard(report.nodeid)
            # pytest-rerunfailures counts the attempts in `rerun`.
            self._ledger.add(msgspec.convert(record["cell"], CellResult), is_rerun=bool(getattr(report, "rerun", 0)))
            self._ledger.describe_run(record["environment"], record["problems"])
            self._ledger.results.selection = record["selection"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        options = self._config.option
        self._usage_error = self._usage_error or self._config.stash[CELLS].usage_error
        try:
            if self._ledger:
                self._ledger.planned = len(self._ledger) + len(self._unfinished)
                self._ledger.was_stopped = bool(options.maxfail and session.testsfailed >= options.maxfail)
                self._ledger.finish(options.report, options.expect if options.accept else None, options.findings)
                if session.exitstatus == pytest.ExitCode.OK and not self._ledger.results.ok:
                    session.exitstatus = pytest.ExitCode.TESTS_FAILED
        except UsageError as error:
            self._usage_error = self._usage_error or str(error)
        if self._usage_error:
            session.exitstatus = 2

    def pytest_unconfigure(self) -> None:
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._ledger.closing_words:
            terminal.write_line(f"\n{self._ledger.closing_words}")
        if terminal and self._usage_error:
            terminal.write_line(f"torchconform: {one_line(self._usage_error, 600)}", red=True)


def _is_cell(nodeid: str) -> bool:
    name = nodeid.rpartition("::")[2]
    return name.count("/") == 4 and not name.endswith("]")
