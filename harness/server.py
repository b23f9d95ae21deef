"""A process that imports torch once, and forks a `Runner` for each client.

Forking is safe only from a process that has started no threads and no CUDA, which a user's pytest process
cannot promise. This also leaves pytest and its workers free of torch.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any

from torchconform.process import prepare_process
from torchconform.reports.errors import UsageError
from torchconform.selection import Selection


class Server:
    """It does nothing until the first client connects. With `will_judge` off, it prepares no compiler."""

    def __init__(self, selection: Selection, timeout: float, will_judge: bool = True) -> None:
        # A socket's path may be about 100 bytes long.
        parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 70 else "/tmp"
        self._folder = tempfile.TemporaryDirectory(prefix="torchconform-", dir=parent)
        self.address = self._folder.name
        Path(self.address, "setup").write_bytes(pickle.dumps((selection, timeout, will_judge)))
        # The current directory joins the path later, so that a file there cannot shadow torch's imports.
        program = "import sys; sys.path[:] = sys.argv[3:]; from torchconform.server import serve; serve()"
        path = [entry for entry in sys.path if entry not in ("", os.getcwd())]
        with socket.socket(socket.AF_UNIX) as listener, Path(self.address, "log").open("wb") as log:
            listener.bind(f"{self.address}/socket")
            listener.listen(socket.SOMAXCONN)
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, self.address, str(listener.fileno()), *path],
                # It ends when this pipe closes, even if its owner was killed.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                # Ctrl-C goes to pytest alone, which then closes this.
                start_new_session=True,
            )

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
        self._folder.cleanup()


class RemoteRunner:
    def __init__(self, address: str) -> None:
        self._address = address
        with self._reporting_death():
            self._connection = Client(f"{address}/socket")

    def ask(self, name: str, *arguments: Any) -> Any:
        """Call a method of the runner, or read an attribute."""
        with self._reporting_death():
            self._connection.send((name, arguments))
            answer = self._connection.recv()
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()

    @contextlib.contextmanager
    def _reporting_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            last = Path(self._address, "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise UsageError(f"the process that imports torch and the subject died: {last or 'no message'}") from None


@contextlib.contextmanager
def private_runner(selection: Selection, timeout: float, will_judge: bool = True) -> Iterator[RemoteRunner]:
    with (
        contextlib.closing(Server(selection, timeout, will_judge)) as server,
        contextlib.closing(RemoteRunner(server.address)) as runner,
    ):
        yield runner


def serve() -> None:
    selection, timeout, will_judge = pickle.loads(Path(sys.argv[1], "setup").read_bytes())
    listener = socket.socket(fileno=int(sys.argv[2]))
    # Only this process may hold the socket open, or its death would go unnoticed.
    listener.set_inheritable(False)
    os.register_at_fork(after_in_child=listener.close)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    runner: Any = None
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as cleanup:
        while sys.stdin not in wait([listener, sys.stdin]):  # type: ignore[list-item]
            if runner is None:
                runner = _make_runner(selection, timeout, will_judge, cleanup)
            with Connection(listener.accept()[0].detach()) as connection:
                if (pid := os.fork()) == 0:
                    _answer(connection, runner)
            cleanup.callback(os.waitpid, pid, 0)
            cleanup.callback(os.kill, pid, signal.SIGTERM)
    # Unloading torch takes longer than many cells.
    os._exit(0)


def _make_runner(selection: Selection, timeout: float, will_judge: bool, cleanup: contextlib.ExitStack) -> Any:
    """The runner, or the error that every client is to get."""
    try:
        prepare_process()
        from torchconform.runner import Runner

        runner = cleanup.enter_context(contextlib.closing(Runner(selection, timeout)))
        runner.prepare() if will_judge else runner.check_selection()
    except UsageError as error:
        return UsageError(str(error))
    return runner


def _answer(connection: Connection, runner: Any) -> None:
    os.register_at_fork(after_in_child=connection.close)
    try:
        while True:
            name, arguments = connection.recv()
            try:
                found = runner if isinstance(runner, UsageError) else getattr(runner, name)
                connection.send(found(*arguments) if callable(found) else found)
            except UsageError as error:
                connection.send(UsageError(str(error)))
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
