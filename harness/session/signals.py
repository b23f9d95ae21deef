"""Treating SIGTERM, which a cancelled CI job gets, and the SIGHUP of a closed terminal like Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    # A program that embeds pytest may have handlers of its own, or run it in a thread, which can have none.
    candidates = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    ours = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]

    def handle_with(handler: Any) -> None:
        for number in ours:
            signal.signal(number, handler)

    def interrupt(number: int, frame: FrameType | None) -> None:
        # A second signal must not cut short the report and the cleaning up.
        handle_with(lambda number, frame: None)
        raise Terminated

    handle_with(interrupt)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)
