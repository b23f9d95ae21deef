"""Treating SIGTERM, which a cancelled CI job gets, like Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: FrameType | None) -> None:
        # A second signal must not cut short the report and the cleaning up.
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        raise Terminated

    # A program that embeds pytest may have a handler of its own, or run it in a thread, which can have none.
    is_free = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_free:
        signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if is_free:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
