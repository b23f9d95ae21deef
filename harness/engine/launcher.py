"""Starting worker processes: forked from a warm parent where that is safe, and spawned where it is not.

The root imports torch and warms up, and never sees a subject. Each subject has a parent of its own, forked from
the root. The controls' workers are forked from the root itself.
"""

import contextlib
import copy
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torchconform.engine.once import Once
from torchconform.engine.process import Died, Process
from torchconform.plan.catalog import is_built_in
from torchconform.plan.options import Isolation
from torchconform.reports.errors import UsageError

if TYPE_CHECKING:
    from torchconform.worker.calls import Worker

# The least time that importing a user's module, and a step of PyTorch's own, may take. --timeout can raise both.
IMPORT_SECONDS, TORCH_SECONDS = 30, 600


class Launcher:
    def __init__(self, isolation: Isolation, tell: Callable[[str], None]) -> None:
        self._isolation, self._tell = isolation, tell
        # A socket's path may be about 100 bytes long.
        parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 50 else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="torchconform-", dir=parent))
        self._names = itertools.count()
        # Taken now, since a user's other tests may change them. With TMPDIR, all temporary files go with the run.
        path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
        self._surroundings = ({**os.environ, "TMPDIR": str(self._folder)}, path, os.getcwd())
        # What outlasts a pass of --watch: the root, and for each subject a process that has imported its libraries.
        self._warm: dict[str | None, Process] = {}
        self.library_files: list[Path] = []
        # What the canary failed to see, once it has run.
        self.unseen: str | None = None
        self._begin()

    def _begin(self) -> None:
        self._once, self._lock, self.closed = Once(), threading.Lock(), False
        self._processes: list[Process] = []

    def new_path(self) -> Path:
        """A name for a file or a folder that goes with the run."""
        return self._folder / str(next(self._names))

    def as_typed(self, path: Path) -> Path:
        """As a user would give it, in the folder in which the run began."""
        folder = Path(self._surroundings[2])
        return path.relative_to(folder) if path.is_relative_to(folder) else path

    @property
    def root(self) -> Process:
        def start() -> Process:
            if None not in self._warm or self._warm[None].status is not None:
                self._warm[None] = self._spawn("cpu")
                self.library_files.append(self.ask_torch(self._warm[None], "importing torch").machine().version_file)
            return self._warm[None]

        return self._once("root", start)

    def new_process(self, subject: str | None, device: str, mode: str = "eager") -> Process:
        """A process that has imported the subject, or that is for the controls."""
        if self.closed:
            raise UsageError("the run has ended")
        parent = self._parent(subject) if device == "cpu" else None
        if parent and self.can_fork(parent):
            # Warming up may start threads, so `_fork` asks again.
            self.warm_up(parent, mode)
            if process := self._fork(parent):
                return process
        return self._with_subject(self._spawn(device), subject)

    @contextlib.contextmanager
    def throwaway(self, subject: str | None, device: str = "cpu", mode: str = "eager") -> Iterator[Process]:
        process = self.new_process(subject, device, mode)
        try:
            self.warm_up(process, mode)
            yield process
        finally:
            process.stop()

    def can_fork(self, process: Process) -> bool:
        return not self._isolation.spawn and self.ask_torch(process, "starting a worker").can_fork()

    def warm_up(self, process: Process, mode: str) -> None:
        with process.lock:
            if mode != "eager" and mode not in process.prepared:
                self.ask_torch(process, f"compiling for the first time in the mode {mode}").warm_up(mode)
                process.prepared.add(mode)

    def expect_many_forks(self, subject: str | None) -> None:
        """Have their parent import Dynamo, which some eager ops would import in each of them."""

        def prepare() -> None:
            if (parent := self._parent(subject)) and self.can_fork(parent):
                self.ask_torch(parent, "importing Dynamo").import_dynamo()

        self._once(("many forks", subject), prepare)

    def load_cases(self, process: Process, path: Path) -> None:
        if path not in process.prepared:
            ask = self.ask_torch if is_built_in(path) else self.ask_user_code
            ask(process, f"importing the cases in {path}").load_cases(path)
            process.prepared.add(path)

    def ask_torch(self, process: Process, doing: str) -> Worker:
        return process.setting_up(doing, max(self._isolation.timeout, TORCH_SECONDS), self._tell)

    def ask_user_code(self, process: Process, doing: str) -> Worker:
        return process.setting_up(doing, max(self._isolation.timeout, IMPORT_SECONDS), self._tell)

    def keep_libraries(self, subject: str, modules: dict[str, Path]) -> None:
        """Have later passes fork the subject's parent from a process that has imported these."""
        process = self._fork(self.root) if modules and subject not in self._warm else None
        if process and self.ask_user_code(process, "importing the subject's libraries").load_libraries(list(modules)):
            self._warm[subject] = process
            self.library_files += modules.values()

    def forget_libraries(self) -> None:
        for subject in list(filter(None, self._warm)):
            self._warm.pop(subject).stop()

    def successor(self) -> Launcher:
        """End every process that may have run the user's code, and hand the others on."""
        self._stop(sparing=list(self._warm.values()))
        successor = copy.copy(self)
        successor._begin()
        return successor

    def close(self) -> None:
        self._stop(sparing=[])
        shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self, sparing: list[Process]) -> None:
        with self._lock:
            self.closed = True
        processes = [each for each in dict.fromkeys([*self._warm.values(), *self._processes]) if each not in sparing]
        # Killing the busy ones wakes the threads that wait for them. Then each child is reaped by its parent.
        for process in processes:
            if process.lock.acquire(blocking=False):
                process.lock.release()
            else:
                process.kill()
        for process in reversed(processes):
            process.stop()

    def _parent(self, subject: str | None) -> Process | None:
        def make() -> Process | None:
            process = self._fork(self._warm.get(subject) or self.root)
            return process and self._with_subject(process, subject)

        return self.root if subject is None else self._once(("parent", subject), make)

    def _fork(self, parent: Process) -> Process | None:
        """None where that is not safe."""
        with parent.lock:
            if not self.can_fork(parent):
                return None
            try:
                return self._register(parent.fork(self.new_path()))
            except Died as died:
                raise UsageError(f"starting a worker failed: {died}") from died

    def _spawn(self, device: str) -> Process:
        process = self._register(Process.spawn(device, self.new_path(), *self._surroundings))
        self.ask_torch(process, "importing torch").machine()
        return process

    def _with_subject(self, process: Process, subject: str | None) -> Process:
        try:
            if subject:
                self.ask_user_code(process, f"importing the subject {subject}").load_subject(subject, self._isolation)
        except UsageError:
            process.stop()
            raise
        return process

    def _register(self, process: Process) -> Process:
        with self._lock:
            if not self.closed:
                self._processes = [*(other for other in self._processes if other.status is None), process]
                return process
        process.stop()
        raise UsageError("the run has ended")
