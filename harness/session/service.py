"""One engine for all of pytest's processes on a machine, so that they share its warm parents and its GPU."""

import contextlib
import socket
import threading
import traceback
from multiprocessing.connection import Client, Connection
from typing import Any, cast

from torchconform.engine.engine import Engine
from torchconform.engine.proxy import Proxy
from torchconform.engine.team import Abandoned
from torchconform.reports.errors import UsageError


class Service:
    """Each call comes over a connection of its own, so one that is given up leaves nothing behind for the next."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.address = engine, str(engine.new_path())
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.settimeout(None)
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        # Only a connection wakes the thread that waits for one.
        with contextlib.suppress(OSError):
            Client(self.address).close()
        self._engine.close()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                connection = Connection(self._listener.accept()[0].detach())
                threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        with connection, contextlib.suppress(Abandoned, EOFError, ConnectionError):
            name, arguments = connection.recv()
            try:
                answer = getattr(self._engine, name)(*arguments, **({"asker": connection} if name == "judge" else {}))
            except Abandoned:
                raise
            except UsageError as error:
                answer = UsageError(str(error))
            except Exception:
                answer = RuntimeError(f"the engine failed:\n{traceback.format_exc()}")
            connection.send(answer)


def connect(address: str) -> Engine:
    """The engine of the `Service` at that address."""

    def call(name: str, arguments: tuple[Any, ...]) -> Any:
        try:
            with Client(address) as connection:
                connection.send((name, arguments))
                answer = connection.recv()
        except EOFError, ConnectionError, FileNotFoundError:
            raise UsageError("the run has ended") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    return cast(Engine, Proxy(call))
