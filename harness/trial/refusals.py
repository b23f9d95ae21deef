"""Running a case again with the subject's own code traced, to see whether its refusal is a clean one."""

import contextlib
import dis
import sys
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torchconform.checks import inner_tensors, is_plain
from torchconform.trial import building
from torchconform.trial.exceptions import UNANSWERED
from torchconform.trial.owners import Owner
from torchconform.trial.run import Attempt
from torchconform.verdict.records import Problem, Trial


def watch_refusal(attempt: Attempt) -> Trial:
    watch = _Watch(attempt)
    # Autograd's own threads would not be traced.
    with torch.autograd.set_multithreading_enabled(False):
        earlier = sys.gettrace()
        sys.settrace(watch.on_call)
        try:
            trial = attempt.run(watch.classify)
        finally:
            sys.settrace(earlier)
    # Only the exception that ended it is in question.
    return replace(trial, problems=[] if trial.finished else trial.problems[-1:])


class _Watch:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        # The frame through which the subject's code was entered, while that runs.
        self._entry: FrameType | None = None
        # The tensors of the last such call, each with the values that it had before.
        self._inputs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._returned_not_implemented = self._damaged = False
        # Looked up here, since `_read` would hide the error if a later PyTorch had no such op.
        on_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._wait = torch.ops._c10d_functional.wait_tensor if on_ranks else lambda tensor: tensor

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._attempt.owners(frame) is not Owner.SUBJECT:
            return None
        if self._entry is None:
            self._entry = frame
            tensors = [part for part in tree_leaves(list(frame.f_locals.values())) if isinstance(part, torch.Tensor)]
            self._inputs = [
                (tensor, values) for tensor in _with_bases(tensors) if (values := self._read(tensor)) is not None
            ]
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._returned_not_implemented &= bool(UNANSWERED.search(str(argument[1])))
        elif event == "return":
            self._returned_not_implemented |= argument is NotImplemented
            if frame is self._entry:
                self._leave(gave_up=argument is NotImplemented or _is_unwinding(frame))
        return self._on_event

    def _leave(self, gave_up: bool) -> None:
        if gave_up:
            now = [(self._read(tensor), before) for tensor, before in self._inputs]
            self._damaged |= any(values is None or not building.is_same(values, before) for values, before in now)
        else:
            self._returned_not_implemented = False
        self._entry, self._inputs = None, []

    def _read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """None for a tensor that has no values yet, or no longer: half built, fake, or freed by FSDP."""
        with contextlib.suppress(Exception):
            parts = inner_tensors(tensor).values()
            if all(part.untyped_storage().nbytes() and not part.is_meta for part in parts):
                # A collective's result that is still arriving would change through no fault of the subject's.
                for part in filter(is_plain, parts):
                    self._wait(part)
                return building.read(self._attempt.subject, tensor)
        return None

    def classify(self, error: BaseException) -> Problem:
        believable = not isinstance(error, TypeError) or self._returned_not_implemented
        problem = self._attempt.classify(error, may_be_refusal=believable)
        if problem.check == "refusal" and self._damaged:
            message = f"it refused the call, but changed its inputs first: {problem.message}"
            cause = "A call that is refused changes its inputs first"
            return replace(problem, outcome="wrong", check="damaged inputs", message=message, cause=cause)
        return problem


def _is_unwinding(frame: FrameType) -> bool:
    """To a tracer, an exception that leaves a frame looks like a return of None."""
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("RETURN", "YIELD", "RESUME"))


def _with_bases(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """A write through a view can also damage the rest of its base."""
    with torch._C.DisableTorchFunction():
        return [*tensors, *(tensor._base for tensor in tensors if tensor._base is not None)]
