"""Watching Dynamo. What is known of its log lines is known here alone, and the canary checks it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchconform.reports.format.results import CompilerEvent
from torchconform.reports.text import short_location
from torchconform.trial.modes import Compiler
from torchconform.verdict.records import Events

# TORCH_LOGS, which engine/process.py sets, turns these on.
_LOGGERS = (
    "torch._dynamo.symbolic_convert.__graph_breaks",
    "torch._dynamo.convert_frame.__graph_breaks",
    "torch._dynamo.exc.__graph_breaks",
    "torch._dynamo.guards.__recompiles",
)


def _graph_break(text: str) -> CompilerEvent:
    place = re.search(r"in user code at (.+):(\d+)", text)
    # The line above "Explanation" names the kind of break.
    kind = re.search(r"(?m)^(?:Graph Break Reason: )?(.+)\n\s+Explanation: (.*)", text)
    reason = f"{kind[1]}: {kind[2]}".rstrip(": ") if kind else " ".join(text.split())
    return CompilerEvent(reason[:500], short_location(*place.groups()) if place else "unknown")


def _recompile(text: str) -> CompilerEvent:
    place = re.search(r"Recompiling function \S+ in (.+):(\d+)", text)
    # One guard is listed for each graph that could not be used, the newest first.
    guard = re.search(r"(?m)^\s+- \S+: (.*?)(?:\s+#.*)?$", text)
    reason = re.sub(r"\b\d{12,}\b", "<id>", guard[1] if guard else " ".join(text.split()))
    reason = re.sub(r"___check_metadata_\S+", "the metadata of __tensor_flatten__ differs", reason)
    return CompilerEvent(reason[:500], short_location(*place.groups()) if place else "unknown")


class _Handler(logging.Handler):
    def __init__(self, events: Events) -> None:
        super().__init__()
        self.events = events

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith("recompiles"):
            self.events.recompiles.append(_recompile(record.getMessage()))
        # A break inside a nested call is logged once for each frame around it.
        elif (event := _graph_break(record.getMessage())) not in self.events.graph_breaks:
            self.events.graph_breaks.append(event)


@contextmanager
def watching() -> Iterator[Events]:
    events = Events()
    handler = _Handler(events)
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        # They were turned on for this handler alone, so they stay quiet afterwards too.
        logger.handlers, logger.propagate = [logging.NullHandler(), handler], False
    try:
        yield events
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


def canary() -> str:
    """Cause a known graph break and a known recompile. Returns what went unseen, or nothing."""

    def breaks(x: torch.Tensor) -> torch.Tensor:
        for _ in range(2):
            print(end="")
        return x

    compiler = Compiler("dynamo")
    with watching() as events:
        compiler(breaks)(torch.ones(2))
        recompiles = compiler(lambda x: x + 1, dynamic=False)
        recompiles(torch.ones(2))
        recompiles(torch.ones(3))
    seen = {
        "graph break": any("print" in e.reason and "observer" in e.location for e in events.graph_breaks),
        "recompile": any("mismatch" in e.reason and "observer" in e.location for e in events.recompiles),
        "graph": compiler.graphs == 2,
    }
    return " or ".join(f"a known {name}" for name, was_seen in seen.items() if not was_seen)
