"""Advice that depends on how a cell failed, whichever case met that."""

import re

from torchconform.plan.catalog import Case
from torchconform.verdict.compiling import OPAQUE
from torchconform.verdict.records import COMPILER_SAYS, Culprit, Fault, Problem

# By words in the failure's message. The first that matches is used.
_HINTS = {
    COMPILER_SAYS: "If the traceback names a file that Inductor generated, the bug is PyTorch's. Report it there, and "
    "until it is fixed, compute this another way.",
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
_FOR_A_FAULT = {
    Fault.IGNORED: "Pass every argument on, however the caller spells it.",
    Fault.LOST_WRITE: "A fallback that dequantizes its arguments writes to a temporary. Store the result, or raise "
    "NotImplementedError for an op that writes.",
    Fault.CHANGES_INPUT: "Tensor.float() and Tensor.contiguous() may return their input, so never write to those.",
    Fault.NO_VIEW: "A view must share every inner tensor with its base.",
    Fault.SHARES: "Copy every inner tensor that a write can change, even one that this op leaves as it is.",
    Fault.REBINDS: "Write into the inner tensors with copy_, and do not assign new ones.",
}
# These are broken whatever the case is about.
_COMPILER_RULES = {
    "graph break": "Code that uses the subclass compiles without a graph break.",
    "recompile": "The subclass costs no more graphs than a plain tensor or a minimal wrapper does.",
}
# Rounding activations to four bits loses about this much. More is no rounding.
_LARGEST_LIKELY_TOLERANCE = 0.15


def tolerance_advice(problems: list[Problem], culprit: Culprit | None) -> str:
    """Nothing, unless a tolerance would explain every one of a trial's problems. It must not excuse a lossy copy."""
    if culprit and not re.search("linear|mm|mv|matmul|einsum|conv|attention", culprit.call):
        return ""
    if not problems or not all(0 < problem.explained_by <= _LARGEST_LIKELY_TOLERANCE for problem in problems):
        return ""
    # Rounding an input would show in the result too.
    if all(problem.check.endswith("the gradient") for problem in problems):
        return ""
    enough = 2 * max(problem.explained_by / problem.depth for problem in problems)
    return (
        "A tolerance would explain this. If the subclass also rounds its inputs on purpose, "
        f"declare that: Subject(..., tolerance={enough:.1g})."
    )


def rule_for(problem: Problem, case: Case) -> str:
    """The rule that was broken."""
    is_about_graphs = case.settings.counts_only or (case.needs_dynamo and problem.check == "recompile")
    return case.rule if is_about_graphs else _COMPILER_RULES.get(problem.check, case.rule)


def hint_for(problem: Problem, stage: str, case: Case, culprit: Culprit | None) -> str:
    if stage == "eager" or case.settings.counts_only:
        return _FOR_A_FAULT.get(culprit.fault, case.hint) if culprit else case.hint
    if problem.cause == OPAQUE:
        return "Define __tensor_flatten__ and __tensor_unflatten__, through which the compiler finds the inner tensors."
    general = next((hint for words, hint in _HINTS.items() if words in problem.message), "")
    # The case's own hint is about its rule, and says nothing of an exception from inside the compiler.
    return general or (case.hint if problem.outcome == "wrong" and rule_for(problem, case) == case.rule else "")
