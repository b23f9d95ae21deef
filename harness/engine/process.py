"""One worker process, as the engine sees it."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from torchconform.engine.proxy import Proxy
from torchconform.reports.errors import UsageError
from torchconform.reports.text import mask_numbers, one_line, short_location

if TYPE_CHECKING:
    from torchconform.worker.calls import Worker

# How long a hung process gets to print its stack, and a rank to finish once another has failed.
GRACE_SECONDS = 3
# After this long, a step of setting up says what it is waiting for.
_PATIENCE_SECONDS = 15
_FORK_SECONDS = 60
TIMED_OUT = "It hangs, or is too slow for the time limit"
# In a dead process's output, what comes before each of its peers' stacks.
ANOTHER_RANK = "\nAnother rank:\n"

# Whatever its value, even an empty one, this would overrule worker/shortcuts.py.
REMOVED_VARIABLE = "TORCHINDUCTOR_FX_GRAPH_CACHE"
VARIABLES = {
    # These caches are not keyed by a subclass's source, and would go on running its old code. The first is not
    # forced off, so that worker/shortcuts.py can use it within one run.
    "TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCH_DYNAMO_AUTOMATIC_DYNAMIC_LOCAL_PGO": "0",
    "TORCH_CACHING_PRECOMPILE": "0",
    # A worker collects its garbage after each trial.
    "TORCH_DYNAMO_RUN_GC_AFTER_COMPILE": "0",
    # Thread pools do not survive a fork, and one thread gives the same numbers on any number of workers.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Where a case asks for two, a waiting thread would spin on a core that another worker needs.
    "OMP_WAIT_POLICY": "PASSIVE",
    # The default check for a GPU starts CUDA, which does not survive a fork either.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_LOGS": "graph_breaks,recompiles",
    # New memory is filled with a byte that makes huge floats. So a result that was never computed is wrong in a
    # fresh process and in a used one alike. The thresholds let a process keep the memory that it frees.
    "MALLOC_PERTURB_": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    # The first would remove the cases' assertions, and the second turn PyTorch's own warnings into failures.
    "PYTHONOPTIMIZE": "",
    "PYTHONWARNINGS": "",
}


class Died(Exception):
    def __init__(self, outcome: Literal["crash", "timeout"], message: str, output: str) -> None:
        super().__init__(message)
        self.outcome, self.output = outcome, output


class Process:
    """It leads a process group of its own, so that what it starts ends with it. Its output goes to `log`."""

    def __init__(self, pid: int, connection: Connection, log: Path, reap: Callable[[], int]) -> None:
        self.pid, self.connection = pid, connection
        # The modes that it has warmed up in, and the files of cases that it has imported.
        self.prepared: set[str | Path] = set()
        # Held from sending a call to reading its answer.
        self.lock = threading.RLock()
        self._log, self._reap = log, reap
        self._stopping = threading.Lock()
        self.status: int | None = None

    @classmethod
    def spawn(cls, device: str, log: Path, variables: dict[str, str], path: list[str], cwd: str) -> Process:
        program = (
            "import sys; sys.path[:] = sys.argv[3:]; from torchconform.worker.main import main; main(*sys.argv[1:3])"
        )
        ours, theirs = Pipe()
        with theirs, log.open("ab") as output:
            child = subprocess.Popen(
                [sys.executable, "-c", program, str(theirs.fileno()), device, *path],
                cwd=cwd,
                env={name: value for name, value in variables.items() if name != REMOVED_VARIABLE} | VARIABLES,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                # Ctrl-C goes to the engine's process alone, which then ends this one.
                start_new_session=True,
            )
        return cls(child.pid, ours, log, child.wait)

    def fork(self, log: Path) -> Process:
        ours, theirs = Pipe()
        log.touch()
        with theirs, self.lock:
            self.send("fork", (str(log),), _FORK_SECONDS)
            with contextlib.suppress(OSError):  # Its death shows when the answer is read.
                send_handle(self.connection, theirs.fileno(), self.pid)
            pid = self.receive(_FORK_SECONDS)
            child = Process(pid, ours, log, functools.partial(self._reap_child, pid))
            child.prepared = set(self.prepared)
        return child

    def _reap_child(self, pid: int) -> int:
        with self.lock, contextlib.suppress(Died):
            self.send("reap", (pid,), _FORK_SECONDS)
            return int(self.receive(_FORK_SECONDS))
        return -signal.SIGKILL

    def setting_up(self, doing: str, seconds: float, tell: Callable[[str], None]) -> Worker:
        """The worker, for a call that raises `UsageError` if the process dies or hangs. `doing` names the call."""

        def call(name: str, arguments: tuple[Any, ...]) -> Any:
            with self.lock:
                self.send(name, arguments, seconds)
                if seconds > _PATIENCE_SECONDS and not self._has_answer(_PATIENCE_SECONDS):
                    tell(f"still {doing}; the limit is {seconds:g} seconds")
                try:
                    return self.receive(seconds, already_waited=min(_PATIENCE_SECONDS, seconds - 1))
                except Died as died:
                    raise UsageError(
                        f"{doing} failed: {died}{whereabouts(died.output) or _last_line(died.output)}"
                    ) from died

        return cast("Worker", Proxy(call))

    def send(self, name: str, arguments: tuple[Any, ...], seconds: float) -> None:
        with contextlib.suppress(OSError):  # Its death shows when the answer is read.
            os.truncate(self._log, 0)
            self.connection.send((name, arguments, seconds))

    def receive(self, seconds: float, already_waited: float = 0) -> Any:
        if not self._has_answer(seconds - already_waited):
            raise Died("timeout", f"no result after {seconds:g} seconds", self.stack())
        try:
            answer = self.connection.recv()
        except EOFError, OSError:
            output, status = self.last_words(), self.stop()
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            how = f"was killed by {name}" if status < 0 else f"exited with status {status}"
            raise Died("crash", f"the process {how}", output) from None
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def _has_answer(self, seconds: float) -> bool:
        """Also true once the process has ended."""
        return self.status is not None or self.connection.poll(seconds)

    def stack(self) -> str:
        """End a process that hangs, and return where it was."""
        with contextlib.suppress(ProcessLookupError):
            if self.status is None:
                os.kill(self.pid, signal.SIGUSR1)
        self._has_answer(GRACE_SECONDS)
        output = self.last_words()
        self.stop()
        return output

    def last_words(self) -> str:
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - 2**17))
                output = log.read().decode(errors="replace")
        except FileNotFoundError:
            return ""
        # Keep the top of the stack, which faulthandler prints first.
        start = re.search(r"terminate called|Fatal Python error|(Current t|T)hread 0x", output)
        return output[start.start() :][:6000] if start else output[-6000:]

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self.status is None:
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> int:
        """End the process, and return its exit status."""
        with self._stopping:
            if self.status is None:
                self.kill()
                self.status = self._reap()
                self._log.unlink(missing_ok=True)
        return self.status


def circumstances(output: str) -> str:
    """What to add to "it was killed": the C++ exception that nothing caught, or else the place."""
    own = output.partition(ANOTHER_RANK)[0]
    if uncaught := re.search(r"what\(\): +(?:\[.*?\] )?(.+)", own):
        return f": {mask_numbers(one_line(uncaught[1]))}"
    # When a thread of C++ dies, as gloo's do, it is chance where Python's are.
    return whereabouts(own) if "Current thread" in own else ""


def whereabouts(output: str) -> str:
    """The innermost line of a dead process's stack that is neither Python's nor PyTorch's, as ", at FILE:LINE"."""
    stack = output.rpartition("Current thread")[2] if "most recent call first" in output else ""
    places = re.findall(r'File "([^<].*)", line (\d+)', stack)
    library = os.path.dirname(os.__file__)
    outside_python = [(file, line) for file, line in places if "site-packages" in file or not file.startswith(library)]
    passing_on = (f"{os.sep}torch{os.sep}", os.fspath(Path(__file__).parent.with_name("trial")))
    ordered = sorted(outside_python, key=lambda place: any(folder in place[0] for folder in passing_on))
    return f", at {short_location(*ordered[0])}" if ordered else ""


def _last_line(output: str) -> str:
    return f": {one_line(output.strip().splitlines()[-1])}" if output.strip() else ""
