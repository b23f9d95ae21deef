"""The pytest plugin. Load it with `-p torchconform.plugin`, or through `pytest_plugins`."""

import contextlib
import importlib.util
import inspect
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from torchconform.plan import expectations
from torchconform.plan.catalog import holds_cases, is_built_in, parameter_names
from torchconform.plan.options import add_run_options, check_run_options
from torchconform.plan.selection import FILTERS, Selection
from torchconform.reports.errors import UsageError
from torchconform.session.collection import CELLS, CaseFile, CellItem, Cells
from torchconform.session.recorder import Recorder
from torchconform.session.signals import sigterm_interrupts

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
    handlers = contextlib.ExitStack()
    handlers.enter_context(sigterm_interrupts())
    config.add_cleanup(handlers.close)
    config.stash[_KNOWN_TEXT] = text
    config.stash[CELLS] = Cells(config, selection, known)
    if not from_controller:
        config.invocation_params = replace(
            config.invocation_params, args=_values_attached(config.invocation_params.args)
        )
        config.pluginmanager.register(Recorder(config, selection.shard), "torchconform-recorder")


def _values_attached(arguments: Sequence[str]) -> tuple[str, ...]:
    """xdist takes any argument that names an existing file for one that a remote worker must be sent."""
    ours = {"--expect", "--report", *(f"--{name}" for name in FILTERS)}
    attached: list[str] = []
    for argument in arguments:
        if attached and attached[-1] in ours:
            attached[-1] += f"={argument}"
        else:
            attached.append(argument)
    return tuple(attached)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    # A remote worker has no copy of the file.
    node.workerinput["known_failures"] = node.config.stash[_KNOWN_TEXT]
    spec = node.gateway.spec
    if spec.popen and not (spec.python or spec.chdir or spec.via):
        node.workerinput["engine"] = node.config.stash[CELLS].address


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, list[Any], list[Any]]:
    others = yield
    # A file that pytest collects itself may hold ordinary tests, so the next hook looks at each function.
    is_pytests = any(type(other) is pytest.Module for other in others) and not is_built_in(file_path.resolve())
    return [CaseFile.of(file_path, parent)] if not is_pytests and holds_cases(file_path) else others


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> Generator[None, Any, Any]:
    """A function test_NAME(cell) is a case, unless a fixture or a parameter of the user's provides `cell`."""
    made = yield
    if not (isinstance(collector, pytest.Module) and isinstance(made, list) and inspect.isfunction(obj)):
        return made
    takes_cell = parameter_names(obj)[:1] == ["cell"]
    # mock.patch fills a parameter too, and pytest then asks for no fixture of that name.
    unprovided = all("cell" in item.fixturenames and "cell" not in item._fixtureinfo.name2fixturedefs for item in made)
    if takes_cell and unprovided and name.startswith("test_"):
        return collector.config.stash[CELLS].items(collector, only=name)
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.stash[CELLS].arrange(items)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    # After a signal, xdist would otherwise wait for the workers that are still waiting for a cell.
    session.config.stash[CELLS].close()
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["usage_error"] = session.config.stash[CELLS].usage_error


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
    report = yield
    if isinstance(item, CellItem) and call.when == "call":
        report.conformance = item.record
    return report
