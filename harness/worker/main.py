"""The loop of a worker process: receive a call, make it, and send back its result."""

import contextlib
import faulthandler
import gc
import math
import os
import signal
import sys
import traceback
from bdb import BdbQuit
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from torchconform.reports.errors import UsageError
from torchconform.reports.text import short_location

# The engine ends a call that takes too long. This is for when the engine itself has been killed.
_ORPHAN_SECONDS = 30


class Loop:
    def __init__(self, connection: Connection, device: str) -> None:
        self._connection, self._device = connection, device
        self._worker: Any = None
        self._children: set[int] = set()
        # A child that kept the connection open, a subject's process pool for one, would hide this process's death.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=lambda: self._connection.close())

    def serve(self) -> NoReturn:
        faulthandler.enable(2)
        # This prints the stack even when the interpreter is stuck in C, and then ends the process.
        faulthandler.register(signal.SIGUSR1, 2, chain=True)
        try:
            while True:
                name, arguments, seconds = self._connection.recv()
                signal.alarm(math.ceil(seconds) + _ORPHAN_SECONDS)
                answer = self._answer(name, arguments)
                signal.alarm(0)
                sys.stdout.flush()
                self._connection.send(answer)
        except EOFError, ConnectionError:
            # The engine has gone without ending us.
            for group in [*self._children, 0]:
                with contextlib.suppress(OSError):
                    os.killpg(group, signal.SIGKILL)
        except BaseException:
            traceback.print_exc()
        # Unloading torch takes longer than many trials.
        os._exit(1)

    def _answer(self, name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            if name in ("fork", "reap"):
                return getattr(self, name)(*arguments)
            self._worker = self._worker or new_worker(self._device)
            return getattr(self._worker, name)(*arguments)
        except UsageError as error:
            return UsageError(str(error))

    def fork(self, log: str) -> int:
        """Start a copy of this process. Its connection follows the call."""
        connection = Connection(recv_handle(self._connection))
        # Collecting garbage in the child would otherwise touch, and so copy, every page of its parent.
        gc.freeze()
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            self._connection, self._children = connection, set()
            os.set_inheritable(connection.fileno(), False)
            with open(log, "ab") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
            self.serve()
        os.setpgid(pid, pid)
        connection.close()
        self._children.add(pid)
        return pid

    def reap(self, pid: int) -> int:
        """The exit status of a child that has been ended."""
        self._children.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def new_worker(device: str) -> Any:
    # Importing makes many objects and frees few, so collecting often only costs time.
    gc.set_threshold(200_000, 10, 10)
    try:
        import torch  # noqa: F401
    except Exception as error:
        raise UsageError(f"torch does not import: {type(error).__name__}: {error}") from error
    from torchconform.worker.calls import Worker

    # Only now, so that a file in the current folder cannot shadow what torch imports.
    _add_current_folder()
    return Worker(device)


def _add_current_folder() -> None:
    """Before the installed packages, and after Python's own modules, which torch goes on importing for a long time."""
    library = os.path.dirname(os.__file__)
    own = [place for place, folder in enumerate(sys.path) if folder.startswith(library) and "-packages" not in folder]
    sys.path.insert(max(own, default=-1) + 1, os.getcwd())


def _refuse_breakpoint(*arguments: Any, **options: Any) -> NoReturn:
    caller = sys._getframe(1)
    place = short_location(caller.f_code.co_filename, caller.f_lineno)
    raise BdbQuit(f"it reached a breakpoint at {place}, and a run has no terminal: use `torchconform debug CELL_ID`")


def main(descriptor: str, device: str) -> NoReturn:
    # The C library has read it by now, and it would only slow the C++ compiler down.
    os.environ.pop("MALLOC_PERTURB_", None)
    sys.breakpointhook = _refuse_breakpoint
    Loop(Connection(int(descriptor)), device).serve()
