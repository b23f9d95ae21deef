"""`run --watch`: a pass after each save, with torch and the installed libraries kept warm."""

import contextlib
import importlib.machinery
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from torchconform.engine.engine import Engine
from torchconform.plan.options import Isolation
from torchconform.plan.selection import Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellId
from torchconform.session.ledger import Ledger
from torchconform.session.runner import Outdated, Pass

_POLL_SECONDS = 0.05
# A file's time may lag the clock by a tick of the kernel's.
_TICK_NS = 10**7
_IMPORT_LINE = re.compile(rb"(?m)^\s*(?:import|from) .*|os\.environ\[.*\] =|environ\.(?:setdefault|update)|putenv")


class Files:
    """Files that are looked at now and then. A package's folder stands for all the Python files in it."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths, self._since = set(paths), time.time_ns() - _TICK_NS
        self._stamps, self._next_look = self._look(), 0.0

    def add(self, paths: Iterable[Path]) -> None:
        """These have already been read, so one that is newer than our beginning counts as changed."""
        known = self._look()
        self._paths.update(paths)
        self._stamps |= {
            file: stamp for file, stamp in self._look().items() if file not in known and stamp[0] < self._since
        }

    def have_changed(self, at_once: bool = False) -> bool:
        if not at_once and time.monotonic() < self._next_look:
            return False
        started, changed = time.monotonic(), self._look() != self._stamps
        # In a large project, looking must not take a core from the cells.
        self._next_look = time.monotonic() + 10 * (time.monotonic() - started)
        return changed

    def import_lines(self) -> set[tuple[Path, bytes]]:
        """Those that load a library, and those that may change how it loads."""
        lines: set[tuple[Path, bytes]] = set()
        for file in self._stamps:
            with contextlib.suppress(OSError):
                lines.update((file, line) for line in _IMPORT_LINE.findall(file.read_bytes()))
        return lines

    def _look(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        for path in self._paths:
            pattern = "**/*.py" if (path / "__init__.py").exists() else "*.py"
            for file in path.glob(pattern) if path.is_dir() else [path]:
                with contextlib.suppress(OSError):
                    stamps[file] = ((status := file.stat()).st_ctime_ns, status.st_size)
        return stamps


def watch(
    selection: Selection,
    isolation: Isolation,
    new_pass: Callable[[], Pass],
    finish: Callable[[Ledger], None],
    also: list[Path],
) -> NoReturn:
    watched = {Path.cwd(), *(file.parent for file in Path.cwd().glob("*/__init__.py"))}
    watched |= {*also, *(file.parent for folder in also for file in folder.rglob("*.py"))}
    watched |= {place for name in selection.subjects for place in _homes_of(name)}
    failed: set[CellId] = set()
    engine, libraries, imports = Engine(selection, isolation), Files([]), set[tuple[Path, bytes]]()
    try:
        while True:
            own, ledger = Files(watched), Ledger(selection.shard)
            # A library that is no longer imported must not stay loaded, nor one that was installed anew.
            if libraries.have_changed(at_once=True):
                engine.close()
                engine, libraries = Engine(selection, isolation), Files([])
            elif not imports <= (now := own.import_lines()) or any(b"import" not in line for _, line in now):
                engine.forget_libraries()
            try:
                facts = list(engine.offer().subjects.values())
                watched |= {path for each in facts for path in each.own_code}
                own.add(watched)
                imports = own.import_lines()
                this_pass = new_pass()
                if not this_pass.only_those:
                    this_pass.first = failed
                this_pass.run(engine, ledger, own.have_changed)
                if own.have_changed(at_once=True):
                    raise Outdated
                finish(ledger)
            except Outdated:
                print("A file changed, so this pass starts again.", flush=True)
            except UsageError as error:
                # A file that was read in the middle of a save has no fault.
                if not own.have_changed(at_once=True):
                    print(f"torchconform: {error}", file=sys.stderr, flush=True)
            failed = {
                cell for cell in {*failed, *ledger.cells} if cell not in ledger.cells or ledger.cells[cell].unexpected
            }
            engine, library_files = engine.next_pass()
            libraries.add(library_files)
            if own.have_changed(at_once=True):
                continue
            print("Watching for a save. Ctrl-C ends it.", flush=True)
            while not (own.have_changed() or libraries.have_changed()):
                time.sleep(_POLL_SECONDS)
    finally:
        engine.close()


def _homes_of(subject: str) -> list[Path]:
    """Where its module is, found without importing it, since a subject that does not import must be watched too."""
    spec = (
        importlib.machinery.PathFinder.find_spec(re.split("[.:]", subject)[0], [os.getcwd(), *sys.path])
        if ":" in subject
        else None
    )
    return (
        [Path(place) for place in spec.submodule_search_locations or [os.path.dirname(spec.origin or "")]]
        if spec
        else []
    )
