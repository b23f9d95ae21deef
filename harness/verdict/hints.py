"""Advice that depends on how a cell failed, whichever case met that."""

import re

from torchconform.plan.catalog import Case
from torchconform.verdict.records import Problem

# By words in the failure's message. The first that matches is used.
_HINTS = {
    "as_strided": "The compiler rebuilds a view that enters or leaves a graph with aten.as_strided. Implement that "
    "for each kind of view that the subclass has.",
    "n=copy_": "Under compile, copy_ must write straight into the inner tensors, without reading them first.",
    "where we guessed": "A compiled backward expects each gradient to have the type of its result. If yours are plain, "
    "return a plain tensor from an op on a subclass that requires grad.",
    "graph break": "The compiler runs the subclass's code on fake tensors, which have no values. Keep it free of "
    ".item(), of branches on values, and of ops whose result's shape depends on values. If the break is inside "
    "__torch_dispatch__, put torch.compiler.disable on that.",
    "metadata": "Dynamo guards on the metadata of __tensor_flatten__. It should compare equal between weights, and "
    "hold no sizes, values or identities.",
    "size mismatch": "Keep sizes symbolic: int(size), or a branch on one, fixes it to a single value.",
}
# Rounding activations to four bits loses about this much. More is no rounding.
_LARGEST_LIKELY_TOLERANCE = 0.15


def tolerance_advice(problems: list[Problem], wrong_call: str) -> str:
    """Nothing, unless a tolerance would explain every one of a trial's problems. It must not excuse a lossy copy."""
    if wrong_call and not re.search("linear|mm|mv|matmul|einsum|conv|attention", wrong_call):
        return ""
    if not problems or not all(0 < problem.explained_by <= _LARGEST_LIKELY_TOLERANCE for problem in problems):
        return ""
    enough = 2 * max(problem.explained_by for problem in problems)
    return (
        "A tolerance would explain this. If the subclass also rounds its inputs on purpose, "
        f"declare that: Subject(..., tolerance={enough:.1g})."
    )


def hint_for(problem: Problem, stage: str, case: Case) -> str:
    if stage == "eager" or case.settings.counts_only:
        return case.hint
    general = next((hint for words, hint in _HINTS.items() if words in problem.message), "")
    # The case's own hint is about its rule, and says nothing of an exception from inside the compiler.
    return general or (case.hint if problem.outcome == "wrong" else "")
