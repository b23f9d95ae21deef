"""The pytest plugin. Load it with `-p torchconform.plugin`, or through `pytest_plugins`."""

import importlib.util
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from torchconform import expectations
from torchconform.catalog import holds_cases
from torchconform.collection import WORKER, CaseFile, CellItem, Worker
from torchconform.options import add_run_options, check_run_options
from torchconform.recorder import Recorder
from torchconform.reports.errors import UsageError
from torchconform.selection import Selection

_KNOWN_TEXT = pytest.StashKey[str]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("torchconform").addoption
    add_run_options(add_option, timeout_is_taken=importlib.util.find_spec("pytest_timeout") is not None)


def pytest_configure(config: pytest.Config) -> None:
    from_controller = getattr(config, "workerinput", None)
    try:
        selection = Selection.from_options(config.option)
        text = from_controller["known_failures"] if from_controller else check_run_options(config.option)
        known = expectations.parse(text, config.option.expect)
    except UsageError as error:
        pytest.exit(f"torchconform: {error}", returncode=2)
    config.stash[_KNOWN_TEXT] = text
    config.stash[WORKER] = Worker(config, selection, known)
    if not from_controller:
        config.pluginmanager.register(Recorder(config, selection.shard), "torchconform-recorder")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    # A remote worker has no copy of the file.
    node.workerinput["known_failures"] = node.config.stash[_KNOWN_TEXT]
    spec = node.gateway.spec
    if spec.popen and not (spec.python or spec.chdir or spec.via):
        node.workerinput["server"] = node.config.stash[WORKER].address


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, list[Any], list[Any]]:
    others = yield
    return [CaseFile.from_parent(parent, path=file_path)] if holds_cases(file_path) else others


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.stash[WORKER].arrange(items)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["usage_error"] = session.config.stash[WORKER].usage_error


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(item, CellItem) and call.when == "call":
        report.conformance = item.record
    return report
