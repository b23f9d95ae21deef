"""The report's aggregates: totals by subject, and compiler events by cause."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from torchconform.reports.format.results import OUTCOMES, CellResult, CompilerEvent
from torchconform.reports.text import printable

EventKind = Literal["graph_breaks", "recompiles"]


def totals(cells: Sequence[CellResult]) -> dict[str, dict[str, int]]:
    """For each subject, the number of cells with each outcome that the run has."""
    frame = pd.DataFrame([(printable(cell.subject), cell.outcome) for cell in cells], columns=["subject", "outcome"])
    present = set(frame["outcome"])
    counts = frame.groupby(["subject", "outcome"]).size().unstack(fill_value=0)
    outcomes = [outcome for outcome in OUTCOMES if outcome in present]
    return {subject: counts.loc[subject, outcomes].to_dict() for subject in frame["subject"].unique()}


def causes(cells: Sequence[CellResult], kind: EventKind) -> list[list[list[int]]]:
    """For each reason, the position of each cell that has it and of the event in that cell.

    The subjects' own causes come first, and among them those found in the most cells. Within a cause, the cell that is
    furthest above the plain tensor does.
    """
    rows = [
        (_group(cell, event), position, place, _excess(cell, kind), event.in_control)
        for position, cell in enumerate(cells)
        for place, event in enumerate(getattr(cell, kind))
    ]
    frame = pd.DataFrame(rows, columns=["group", "position", "place", "excess", "in_control"])
    frame = frame.drop_duplicates(["group", "position"]).sort_values("excess", ascending=False, kind="stable")
    pairs, in_control = frame[["position", "place"]].to_numpy(), frame["in_control"].to_numpy()
    groups = sorted(
        frame.groupby("group").indices.values(), key=lambda members: (in_control[members[0]], -len(members))
    )
    return [pairs[members].tolist() for members in groups]


def _group(cell: CellResult, event: CompilerEvent) -> str:
    """PyTorch's own events are the same whatever the subject, so they are listed once."""
    return repr((event.cause, None if event.in_control else cell.subject))


def _excess(cell: CellResult, kind: EventKind) -> int:
    return len(getattr(cell, kind)) - (getattr(cell.plain, kind) if cell.plain else 0)
