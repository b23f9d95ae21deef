"""Holding a subject to the uses that it promises."""

from dataclasses import replace

from torchconform.plan.catalog import Case
from torchconform.reports.analysis.uses import what_blocks
from torchconform.reports.format.results import NEEDS_A_WEIGHT, CellResult
from torchconform.reports.format.uses import BROKEN_PROMISE


def held_to(promise: tuple[str, ...], taken: list[str], case: Case, result: CellResult) -> CellResult:
    """What blocks a promised use is an error. `taken` are the dtypes that the subject can be built in."""
    because = "it cannot be checked on this kind of subject" if result.check == NEEDS_A_WEIGHT else what_blocks(result)
    another_dtype_decides = result.dtype not in taken and set(taken).intersection(case.settings.dtypes or taken)
    if result.essential_to not in promise or another_dtype_decides or not because:
        return result
    message = f"the use {result.essential_to} is promised, but {because}"
    if result.message not in message:
        message += f"\n{result.message}"
    return replace(result, outcome="error", check=BROKEN_PROMISE, cause=because, title="", message=message)
