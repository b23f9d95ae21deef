"""The report's aggregates: totals by subject, and compiler events by cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from torchconform.reports.format.results import OUTCOMES, CellResult, CompilerEvent
from torchconform.reports.text import printable

EventKind = Literal["graph_breaks", "recompiles"]


@dataclass
class Cause:
    """The graph breaks, or the recompiles, that have one reason."""

    event: CompilerEvent
    # Positions in the run's cells.
    positions: list[int]
    # For each subject and case, the cell that is furthest above the plain tensor. The furthest comes first.
    worst: list[CellResult]


def totals(cells: Sequence[CellResult]) -> dict[str, dict[str, int]]:
    """For each subject, the number of cells with each outcome that the run has."""
    frame = pd.DataFrame([(printable(cell.subject), cell.outcome) for cell in cells], columns=["subject", "outcome"])
    present = set(frame["outcome"])
    counts = frame.groupby(["subject", "outcome"]).size().unstack(fill_value=0)
    outcomes = [outcome for outcome in OUTCOMES if outcome in present]
    return {subject: counts.loc[subject, outcomes].to_dict() for subject in frame["subject"].unique()}


def causes(cells: Sequence[CellResult], kind: EventKind) -> list[Cause]:
    """The subjects' own causes come first, and among them those found in the most cells."""
    rows = [
        (_group(cell, event), repr(cell.id[:2]), position, _excess(cell, kind), event)
        for position, cell in enumerate(cells)
        for event in getattr(cell, kind)
    ]
    frame = pd.DataFrame(rows, columns=["group", "scenario", "position", "excess", "event"])
    frame = frame.drop_duplicates(["group", "position"]).sort_values("excess", ascending=False, kind="stable")
    is_worst = ~frame.duplicated(["group", "scenario"]).to_numpy()
    positions, events = frame["position"].to_numpy(), frame["event"].to_numpy()
    found = [
        Cause(
            event=events[members[0]],
            positions=positions[members].tolist(),
            worst=[cells[positions[member]] for member in members if is_worst[member]],
        )
        for members in frame.groupby("group").indices.values()
    ]
    return sorted(found, key=lambda cause: (cause.event.in_control, -len(cause.positions)))


def _group(cell: CellResult, event: CompilerEvent) -> str:
    """PyTorch's own events are the same whatever the subject, so they are listed once."""
    return repr((event.cause, None if event.in_control else cell.subject))


def _excess(cell: CellResult, kind: EventKind) -> int:
    return len(getattr(cell, kind)) - (getattr(cell.plain, kind) if cell.plain else 0)
