"""Holding a subject to the uses that it promises."""

from dataclasses import replace

from torchconform.reports.analysis.uses import obstacle
from torchconform.reports.format.results import CellResult
from torchconform.reports.format.uses import BROKEN_PROMISE


def held_to(promise: tuple[str, ...], dtypes: list[str], result: CellResult) -> CellResult:
    """What blocks a promised use is an error. `dtypes` are those that the subject takes."""
    because = obstacle(result)
    if result.essential_to not in promise or result.dtype not in dtypes or not because:
        return result
    message = f"the use {result.essential_to} is promised, but {because}"
    if result.message not in message:
        message += f"\n{result.message}"
    return replace(result, outcome="error", check=BROKEN_PROMISE, cause=because, message=message)
