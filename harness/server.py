"""A `Runner` in a process of its own.

Forking is safe only from a process that has started no threads and no CUDA, which a user's pytest process
cannot promise. It also leaves pytest and its workers free of torch.
"""

import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from torchconform.process import prepare_process
from torchconform.reports.errors import UsageError
from torchconform.selection import Selection


class RemoteRunner:
    def __init__(self, selection: Selection, timeout: float) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # The current directory joins the path later, so that a file there cannot shadow torch's imports.
        program = "import sys; sys.path[:] = sys.argv[2:]; from torchconform.server import serve; serve()"
        path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), *path],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            # Ctrl-C goes to pytest alone, which then closes this.
            start_new_session=True,
        )
        theirs.close()
        self._connection.send((selection, timeout))

    def ask(self, name: str, *arguments: Any) -> Any:
        """Call a method of the runner, or read an attribute."""
        try:
            self._connection.send((name, arguments))
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(
                f"the process that imports torch and the subject ended with status {status}: {last}"
            ) from None
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
        self._connection.close()
        self._log.close()


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    # Only this process may hold the connection open, or its death would go unnoticed.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    runner = None
    try:
        setup = connection.recv()
        while True:
            name, arguments = connection.recv()
            try:
                if runner is None:
                    prepare_process()
                    from torchconform.runner import Runner

                    runner = Runner(*setup)
                found = getattr(runner, name)
                connection.send(found(*arguments) if callable(found) else found)
            except UsageError as error:
                connection.send(UsageError(str(error)))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    finally:
        if runner:
            runner.close()
    # Unloading torch takes longer than many cells.
    os._exit(0)
