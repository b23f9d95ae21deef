"""The choices that make one of a cell's scripts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchconform.verdict.records import Problem

# What `assert_matches_dense` compares, by the words of its messages.
RESULT, GRADIENT, INPUTS = "the result", "the gradient", "an input after the call"


@dataclass(frozen=True)
class Style:
    # Which of its comparisons `assert_matches_dense` is reduced to.
    aspect: str = RESULT
    # The case runs twice, once on dense values. Otherwise only the call that failed does.
    twice: bool = False
    # Helpers are replaced by a line that does the same for most subclasses.
    short: bool = True
    # Shorter still: values are read in place, a result is taken for one tensor, and no plain operand is joined.
    bare: bool = False
    # The error is bounded by its norm, which shows a small one that is everywhere.
    by_norm: bool = False


def styles(problem: Problem | None) -> Iterator[Style]:
    """The shortest first."""
    if problem is None:
        yield Style(twice=True, short=False)
        return
    compares = compares_with_the_twin(problem)
    aspects = [aspect for aspect in (GRADIENT, INPUTS) if problem.check.endswith(aspect)] or [RESULT]
    # An exception or a graph break may come from the backward pass.
    for aspect in aspects if compares else (RESULT, GRADIENT):
        for twice in (False, True) if compares and aspect == RESULT else (compares,):
            style = Style(aspect, twice)
            yield from (replace(style, bare=True), style)
            yield replace(style, short=False)
            if problem.sketch:
                yield replace(style, short=False, by_norm=True)


def compares_with_the_twin(problem: Problem) -> bool:
    if problem.sample:
        return problem.check.startswith("assertion")
    return problem.outcome in ("wrong", "torch_limit") and not problem.check.startswith(_OTHER_CHECKS)


_OTHER_CHECKS = ("assertion", "raised", "graph break", "recompile", "damaged inputs", "refusal")
