"""Putting a failure into words: its cause, which the other cells of the same defect share, a title, and its harm."""

import re
from typing import NamedTuple

from torchconform.plan.catalog import Case
from torchconform.reports.format.results import BREAKS_ITS_RULE, STAGES, Harm
from torchconform.reports.text import mask_numbers
from torchconform.verdict.records import Culprit, Fault, Problem, Trial, without_details

# A later op often raises for a result with one of these.
_RAISE_LATER = (Fault.SHAPE, Fault.VIEW, Fault.DTYPE, Fault.DEVICE, Fault.NO_GRADIENT)


class Wording(NamedTuple):
    cause: str
    harm: Harm
    # The cause with this cell's own call or message in it.
    title: str = ""
    # A line for the end of the message.
    remark: str = ""
    culprit: Culprit | None = None


def wording(problem: Problem, stage: str, case: Case, search: Trial | None = None) -> Wording:
    """`search` is the trial that looked for the first wrong call."""
    culprit = search.culprit if search else None
    if culprit and (problem.outcome == "wrong" or culprit.fault in _RAISE_LATER):
        return _of_a_call(culprit)
    if problem.outcome in ("crash", "timeout"):
        return Wording(problem.cause, "crash")
    if problem.check in ("graph break", "recompile"):
        return Wording(problem.cause, "cost", problem.title)
    if problem.check.startswith("raised"):
        return _of_an_exception(problem)
    if problem.cause or problem.outcome != "wrong":
        harm: Harm = "values" if problem.outcome == "wrong" else "other"
        title = "" if problem.cause else _sentence(problem.message.partition("\n")[0])
        return Wording(_sentence(problem.cause or without_details(problem.message)), harm, title)
    return _of_a_broken_rule(problem, stage, case, search.entries if search else {})


def _of_a_call(culprit: Culprit) -> Wording:
    fault = f"ignores its argument {culprit.argument}" if culprit.argument else culprit.fault.value
    place = f", at {culprit.place}" if culprit.place else ""
    title = f"{culprit.call} {fault}{place}"
    # Many ops may go through one line. Without that line, only the call can tell two defects apart.
    cause = f"A call {culprit.fault.value}{place}" if place else title
    harm: Harm = "other" if culprit.fault in (Fault.DTYPE, Fault.DEVICE) else "values"
    return Wording(cause, harm, title, f"The first wrong call: {title}.", culprit)


def _of_an_exception(problem: Problem) -> Wording:
    remark = f"It was raised at {problem.place}." if problem.place else ""
    harm: Harm = "lenient" if problem.is_deliberate else "other"
    return Wording(problem.cause, harm, problem.title, remark)


def _of_a_broken_rule(problem: Problem, stage: str, case: Case, entries: dict[str, str]) -> Wording:
    """No single call was wrong, so all that can be said is when the fault shows."""
    first_line = problem.message.partition("\n")[0]
    if problem.sample:
        call, when = problem.sample.call.partition(", with ")[0], STAGES.get(stage, stage)
        under = "" if stage == "eager" else f" under {when}"
        # With no line to blame, two ops cannot be told to share a defect.
        cause = f"An op goes wrong in {', '.join(entries)}" if entries else f"The op {case.variant} goes wrong{under}"
        return Wording(cause, "values", f"{call} differs from the dense call{under}")
    is_about_values = problem.sketch is not None or problem.check != "assertion"
    if case.shared_cause and (is_about_values or case.settings.harm == "values"):
        return Wording(case.shared_cause, "values")
    if not is_about_values:
        # Words alone name one defect wherever it shows. With numbers, only the rule can.
        is_general = mask_numbers(first_line) == first_line
        cause = (
            _sentence(re.sub(r"\b(meta|cpu|cuda)\b", "a device", without_details(first_line)))
            if is_general
            else _breaks(case)
        )
        return Wording(cause, case.settings.harm or "other", _sentence(first_line) if is_general else "")
    is_gradient = "gradient" in first_line.partition(":")[0]
    what = "a gradient" if is_gradient else "a result"
    if stage != "eager":
        return Wording(
            f"{_sentence(what)} is right in eager mode, and wrong under {STAGES.get(stage, stage)}", "values"
        )
    if suspects := [(name, place) for name, place in entries.items() if (name == "backward") == is_gradient]:
        name, place = suspects[-1]
        return Wording(f"{_sentence(what)} is wrong after a call of {name}, at {place}", "values")
    return Wording("A gradient that passes through the subclass is wrong" if is_gradient else _breaks(case), "values")


def _breaks(case: Case) -> str:
    rule = re.sub(r" \([\w/-]+#\d+\)", "", case.rule).rstrip(".")
    return BREAKS_ITS_RULE + rule if rule else case.name


def _sentence(text: str) -> str:
    """A name, such as record_stream, keeps its small letter."""
    return text[:1].upper() + text[1:] if re.match(r"[a-z']+ ", text) else text
