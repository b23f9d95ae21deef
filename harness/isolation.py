"""Running a function in forked processes, so that a crash, a hang or a change of global state ends with it."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

T = TypeVar("T")

# How long a hung process gets to print its stack, and a rank to finish once another has failed.
GRACE_SECONDS = 3


class Died(Exception):
    def __init__(self, outcome: Literal["crash", "timeout"], message: str, output: str) -> None:
        super().__init__(message)
        self.outcome, self.output = outcome, output


class Child:
    """A function running in a process group of its own, with its output in a file."""

    def __init__(self, function: Callable[[], Any], timeout: float, log: Path) -> None:
        self.log = log
        self.deadline = time.monotonic() + timeout
        self.timeout = timeout
        self.pipe, sender = multiprocessing.Pipe(duplex=False)
        sys.stdout.flush()
        with log.open("wb") as output:
            self.pid = os.fork()
            if self.pid == 0:
                self._main(function, sender, output.fileno())
        sender.close()
        self._status: int | None = None

    def _main(self, function: Callable[[], Any], sender: Connection, output: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.dup2(output, 1)
            os.dup2(output, 2)
            faulthandler.enable(2)
            # This needs no help from the interpreter or the parent, so even an orphan stuck in C ends.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)
            sender.send(function())
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def result(self) -> Any:
        with contextlib.suppress(EOFError):
            if self.pipe.poll(max(0, self.deadline - time.monotonic()) + GRACE_SECONDS):
                return self.pipe.recv()
        status = self.stop()
        output = self.last_words()
        if time.monotonic() >= self.deadline:
            raise Died("timeout", f"no result after {self.timeout:g} seconds", output)
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise Died("crash", f"the process {how}", output)

    def last_words(self) -> str:
        output = self.log.read_text(errors="replace")
        # Keep the top of the stack, which faulthandler prints first.
        start = max(output.rfind("Fatal Python error"), output.rfind("Timeout ("))
        return output[start:][:6000] if start >= 0 else output[-6000:]

    def stop(self) -> int:
        if self._status is None:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.pipe.close()
        return self._status


def isolated(function: Callable[[], T], timeout: float) -> T:
    """The function's result, from a process of its own. Raises `Died` if there is none."""
    return on_ranks(lambda rank, folder: function(), 1, timeout)[0]


def on_ranks(
    function: Callable[[int, Path], T], ranks: int, timeout: float, failed: Callable[[T], bool] = bool
) -> list[T]:
    """Call `function(rank, shared_folder)` in `ranks` processes. The results come in the order of finishing.

    A rank that has `failed` leaves the others waiting in a collective, so they are not waited for long.
    """
    with tempfile.TemporaryDirectory(prefix="torchconform-") as name, contextlib.ExitStack() as cleanup:
        folder, running = Path(name), {}
        for rank in range(ranks):
            child = Child(lambda: function(rank, folder), timeout, folder / f"{rank}.log")  # noqa: B023
            cleanup.callback(child.stop)
            running[child.pipe] = child
        results: list[T] = []
        while running:
            given_up = any(map(failed, results))
            patience = 0 if given_up else max(0, child.deadline - time.monotonic())
            ready: list[Any] = wait(list(running), patience + GRACE_SECONDS)
            if not ready and given_up:
                break
            try:
                results.append(running.pop((ready or list(running))[0]).result())
            except Died as died:
                # The rank that gives up first is often only waiting for the one that hangs.
                for pipe, other in running.items():
                    pipe.poll(GRACE_SECONDS if died.outcome == "timeout" else 0)
                    died.output += f"\nAnother rank:\n{other.last_words()}"
                raise
        return results
