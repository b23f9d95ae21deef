"""What an exception means. That depends on whose code raised it and how, and hardly on its text."""

import dis
import inspect
import re
import traceback
from bdb import BdbQuit
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from subprocess import CalledProcessError
from types import FrameType, TracebackType
from typing import Any
from unittest import SkipTest

import torch
from torch.utils._pytree import tree_leaves

from torchconform.checks import WrongValues, is_plain
from torchconform.reports.format.results import DOES_NOT_APPLY, NEEDS_A_WEIGHT
from torchconform.reports.text import short_location
from torchconform.trial.case_files import MODULE_PREFIX
from torchconform.trial.compare import sketch
from torchconform.trial.owners import Owner, Owners, tensor_subclasses
from torchconform.verdict.records import BREAKPOINT, COMPILER_SAYS, Problem, without_details

# What PyTorch raises once every handler has returned NotImplemented.
UNANSWERED = re.compile("Multiple dispatch failed|no implementation found for")
# An operator such as + turns any TypeError into this one, so it may hide a refusal or a crash.
_FROM_AN_OPERATOR = re.compile("unsupported operand type|not supported between instances")
_COMPILER = ("torch._dynamo", "torch._inductor")
HOOKS = ("__torch_function__", "__torch_dispatch__")


class Declined(NotImplementedError):
    """The subject does not take this input: its builder says so."""

    check = "declined"


class RuledOut(Declined):
    """The fields of its `Subject` say so."""

    check = "ruled out"


class NeedsAWeight(SkipTest):
    def __init__(self) -> None:
        super().__init__("it is about a weight of the dense shape, and the subject is a whole layer")


def is_deliberate(error: BaseException, owners: Owners) -> bool:
    """Whether a `raise` or an `assert` in the subject's own code made it, rather than a call that failed there."""
    entries = _entries(error)
    # torch._check and torch._assert are how traceable code asserts.
    while (
        entries
        and entries[-1].tb_frame.f_globals is vars(torch)
        and _name(entries[-1]).startswith(("_check", "_assert"))
    ):
        entries.pop()
    if not entries or _ran_out_of_memory(error) or _hides_a_crash(error):
        return False
    owners.find_subclasses()
    return owners(entries[-1].tb_frame) is Owner.SUBJECT and _is_raise(_entries(error)[-1])


def problem_from(error: BaseException, case_file: Path, owners: Owners, may_be_refusal: bool = True) -> Problem:
    """Tell a broken rule, a refusal, a rule that does not apply and any other exception apart."""
    path = path_through_cases(traceback.walk_tb(error.__traceback__))
    return replace(_problem_from(error, case_file, owners, may_be_refusal), path=path)


def path_through_cases(stack: Iterable[tuple[FrameType, int]]) -> tuple[tuple[str, int], ...]:
    """The lines that are in files of cases, or in the helpers that those use."""
    homes = (MODULE_PREFIX, "torchconform.cases.", "torchconform.checks", "torchconform.explore.pool")
    return tuple(
        (frame.f_code.co_filename, line)
        for frame, line in stack
        if str(frame.f_globals.get("__name__")).startswith(homes)
    )


def _problem_from(error: BaseException, case_file: Path, owners: Owners, may_be_refusal: bool) -> Problem:
    line = next((e.tb_lineno for e in _entries(error) if e.tb_frame.f_code.co_filename == str(case_file)), 0)
    root = _unwrapped(error)
    entries = _entries(root) or _entries(error)
    last, name = entries[-1], type(root).__name__
    owner, origin = owners(last.tb_frame), _name(last)
    said = _first_sentence(root)[:500]
    message, text = f"{name}: {said}", "".join(traceback.format_exception(error))[-6000:]
    gist = _gist(said, owners)

    if isinstance(root, Declined):
        return Problem("unsupported", root.check, said, line=line, cause=without_details(said))
    if isinstance(root, BdbQuit):
        return Problem(
            "error", BREAKPOINT, said or "a debugger was started", line=line, cause="It stops at a breakpoint"
        )
    if isinstance(root, NeedsAWeight):
        return Problem("not_run", NEEDS_A_WEIGHT, f"the rule does not apply: {said}", line=line)
    if _ran_out_of_memory(error):
        return Problem("error", "out of memory", message, line=line, cause="It runs out of memory", traceback=text)
    if _is_beyond_gloo(root, last):
        return Problem("not_run", "gloo", "gloo cannot send float8, which NCCL can", line=line)
    if _is_the_cases_own(entries, owners):
        if isinstance(root, SkipTest) or _is_pytests(root, "Skipped"):
            return Problem("not_run", DOES_NOT_APPLY, f"the rule does not apply: {said}", line=line)
        if isinstance(root, AssertionError) or _is_pytests(root, "Failed"):
            said = said or f"{_source_line(last)} failed"
            broken = Problem("wrong", "assertion", said, line=line, origin=origin, gist=gist)
            if isinstance(root, WrongValues):
                return replace(
                    broken, sketch=sketch(root), explained_by=root.explained_by, depth=root.depth, cause=root.cause
                )
            return broken
    if may_be_refusal and looks_like_refusal(root, owners):
        refusal = Problem("unsupported", "refusal", message, line=line, origin=origin, traceback=text)
        return replace(refusal, cause=without_details(message), refused_op=refused_op(root, owners))

    own = [
        entry for entry in entries + _entries(root.__cause__ or Exception()) if owners(entry.tb_frame) is Owner.SUBJECT
    ]
    places = [short_location(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in own]
    place = places[-1] if places else ""
    if isinstance(root, RecursionError):
        # Where in the cycle the stack overflows is chance.
        origin = gist = ""
        place = min((each for each, count in Counter(places).items() if count > 5), default=place)
    # A line that passes on whichever op it is given can fail in many ways.
    passes_ops_on = own and op_given_to(own[-1].tb_frame) and not _is_raise(own[-1]) and isinstance(root, RuntimeError)
    words = f": {without_details(said)}" if gist and (passes_ops_on or not place) else ""
    # So can a line whose exceptions are all raised again as one type.
    words += f", from {type(root.__cause__).__name__}" if root.__cause__ and place else ""
    cause = f"The subclass raises {name} at {place}{words}" if place else f"A call raises {name}{words}"
    opening = f"The subclass raises {name} at {place}" if place else f"{_call_that_raised(error, owners)} raises {name}"
    # An assert with no message is its own explanation.
    detail = said or (_source_line(last) if isinstance(root, AssertionError) else "")
    # PyTorch's C++ leaves no frame, so its errors seem to come from the line that called it.
    by_torch = owner is Owner.TORCH or (isinstance(root, RuntimeError) and not _is_raise(last))
    return Problem(
        "error",
        f"raised {name}",
        message,
        line=line,
        origin=origin,
        gist=gist,
        cause=cause,
        title=f"{opening}: {detail}" if detail else opening,
        traceback=text,
        raised_by_torch=by_torch,
        place=place,
        is_deliberate=is_deliberate(root, owners),
    )


def _first_sentence(error: BaseException) -> str:
    # A failed build's own text is its command, which is long and says nothing of the cause.
    output = error.output if isinstance(error, CalledProcessError) and isinstance(error.output, bytes) else b""
    if found := re.search(rb":\d+: (?:fatal )?error: (.+)", output):
        return f"{COMPILER_SAYS}: {found[1].decode(errors='replace')}"
    # The first line, with those that only go on with its sentence.
    first_line = re.split(r"(?<!:)\n(?![a-z]+ [a-z])|(?<![a-z,:])\n", str(error).strip())[0]
    return re.sub(r"\x1b\[\d+m", "", " ".join(first_line.split()))


def looks_like_refusal(error: BaseException, owners: Owners) -> bool:
    """For a TypeError this is only a suspicion, which `refusals.py` then checks."""
    if isinstance(error, NotImplementedError):
        return is_deliberate(error, owners)
    return isinstance(error, TypeError) and bool(UNANSWERED.search(str(error)) or _FROM_AN_OPERATOR.search(str(error)))


def refused_op(refusal: BaseException, owners: Owners) -> str:
    """The innermost call that one of the subject's hooks was given, or the one that none of them answered."""
    for entry in reversed(_entries(refusal)):
        if owners(entry.tb_frame) is Owner.SUBJECT and (op := op_given_to(entry.tb_frame)):
            return op
    unanswered = re.search(r"for '(?:torch\.ops\.)?([\w.]+?)(?:\.default)?'", str(refusal))
    return unanswered[1] if unanswered else ""


def op_given_to(frame: FrameType) -> str:
    """The name of the op among a function's arguments, if there is one."""
    given = inspect.getargvalues(frame)
    for value in (given.locals.get(name) for name in given.args):
        if issubclass(type(value), torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return name_of_op(value)
        if frame.f_code.co_name in HOOKS and inspect.isroutine(value):
            return name_of_function(value)
    return ""


def name_of_function(function: Any) -> str:
    home, _, name = (torch.overrides.resolve_name(function) or function.__name__).rpartition(".")
    # Aliases compare equal, so torch.mm is resolved as torch.spmm.
    return f"torch.{function.__name__}" if home == "torch" else f"{home}.{name}".lstrip(".")


def name_of_op(op: object) -> str:
    """The overload is left out, unless it is the one for out=, which needs a handler of its own."""
    return str(op) if str(op).endswith("out") else ".".join(str(op).split(".")[:2])


def _is_the_cases_own(entries: list[TracebackType], owners: Owners) -> bool:
    """Whether the case raised it, itself or through a helper such as `assert_close` or `pytest.raises`."""
    match _from_the_case_on(entries, owners):
        case [_, called, *_]:
            module = str(called.tb_frame.f_globals.get("__name__"))
            return _name(called).startswith("assert") or module.startswith(("_pytest.", "unittest."))
        case rest:
            return bool(rest)


def _call_that_raised(error: BaseException, owners: Owners) -> str:
    """The function as the case spells it. One that is written in C++, or wrapped, has no frame of that name."""
    match _from_the_case_on(_entries(error), owners):
        case [caller, called, *_] if spelt := re.search(
            rf"[\w.]*\b{re.escape(_name(called))}(?=\()", _source_line(caller)
        ):
            return spelt[0].lstrip(".") + "()"
    return "A call"


def _from_the_case_on(entries: list[TracebackType], owners: Owners) -> list[TracebackType]:
    """The case's innermost entry, and those that it called."""
    starts = [i for i, entry in enumerate(entries) if owners(entry.tb_frame) is Owner.CASE]
    return entries[starts[-1] :] if starts else []


def _unwrapped(error: BaseException) -> BaseException:
    """The compiler wraps what a backend or a fake tensor raises, in a class of its own or in a RuntimeError."""
    while True:
        if type(error).__module__.startswith(_COMPILER):
            inner = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
        else:
            inner = error.__cause__ if type(error) is RuntimeError and _passed_through_compiler(error) else None
        if inner is None:
            return error
        error = inner


def _passed_through_compiler(error: BaseException) -> bool:
    # Dynamo gives its RuntimeError the traceback of the original, so the `raise` is not the last entry.
    modules = [str(entry.tb_frame.f_globals.get("__name__")) for entry in _entries(error) if _is_raise(entry)]
    return any(module.startswith(_COMPILER) for module in modules)


def _gist(text: str, owners: Owners) -> str:
    """A message may name the subject's type or an inner tensor's, or print the arguments of the call in brackets."""
    for cls in owners.types | {cls for cls in tensor_subclasses() if not cls.__module__.startswith("torch.")}:
        text = re.sub(rf"[\w.]*\b{re.escape(cls.__name__)}\b", "it", text)
    while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:
        text = shorter
    return without_details(text)


def _hides_a_crash(error: BaseException) -> bool:
    """Whether it only passes on a mistake in the code, as after `except Exception as error`."""
    cause = error.__cause__
    if isinstance(cause, AttributeError | TypeError) and (entries := _entries(cause)) and not _is_raise(entries[-1]):
        return not UNANSWERED.search(str(cause))
    return any(isinstance(link, NameError | RecursionError) for link in _chain(cause or error.__context__))


def _is_beyond_gloo(error: BaseException, last: TracebackType) -> bool:
    """Whether a collective failed only because the ranks are on the CPU."""
    frame = last.tb_frame
    if str(error) != "Invalid scalar type" or not str(frame.f_globals.get("__name__")).startswith("torch.distributed"):
        return False
    sent = filter(is_plain, tree_leaves(list(frame.f_locals.values())))
    return any(tensor.is_cpu and tensor.is_floating_point() and tensor.itemsize == 1 for tensor in sent)


def _ran_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return any(
        isinstance(link, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(link)
        for link in _chain(error)
    )


def _chain(error: BaseException | None) -> Iterable[BaseException]:
    seen: dict[int, BaseException] = {}
    while error is not None and id(error) not in seen:
        seen[id(error)], error = error, error.__cause__ or error.__context__
    return seen.values()


def _is_pytests(error: BaseException, name: str) -> bool:
    # By name, so that a worker need not import pytest.
    return type(error).__name__ == name and any(cls.__name__ == "OutcomeException" for cls in type(error).__mro__)


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_raise(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def _source_line(entry: TracebackType) -> str:
    return traceback.extract_tb(entry, 1)[0].line or ""


def _name(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_name
