"""What a run says of PyTorch's ops: which are right, and which missing handler blocks the most."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchconform.reports.format.results import CellResult

_SWEEP = "opinfo.op-"


@dataclass
class MissingHandler:
    """An op that a subject refuses, with all that the refusal blocks."""

    subject: str
    op: str
    cells: list[CellResult] = field(default_factory=list)

    @property
    def uses(self) -> list[str]:
        return list(dict.fromkeys(cell.essential_to for cell in self.cells if cell.essential_to))

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(op_of, self.cells))))


def op_of(cell: CellResult) -> str:
    """The op that a cell of the sweep is about. Nothing, for any other cell."""
    return cell.case.removeprefix(_SWEEP) if cell.case.startswith(_SWEEP) else ""


def missing_handlers(cells: Sequence[CellResult]) -> list[MissingHandler]:
    """Those that block the most uses come first, and then those that block the most ops."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.refused_op:
            groups[cell.subject, cell.refused_op].append(cell)
    found = [MissingHandler(subject, op, members) for (subject, op), members in groups.items()]
    return sorted(found, key=lambda handler: (-len(handler.uses), -len(handler.ops), -len(handler.cells)))
