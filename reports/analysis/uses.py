"""From a run's cells to what each subject can be used for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchconform.reports.analysis.findings import mode_rank, simplicity, title
from torchconform.reports.format.results import NEEDS_A_WEIGHT, CellResult
from torchconform.reports.format.uses import BROKEN_PROMISE, USES, Status, UseResult
from torchconform.reports.text import headline


class Row(NamedTuple):
    """One use of one subject, in each mode of its table."""

    use: str
    by_mode: list[UseResult]

    @property
    def obstacles(self) -> list[UseResult]:
        """The first mode with each reason why it is blocked or broken."""
        stopped = [result for result in self.by_mode if result.status in ("blocked", "broken")]
        return list({result.because: result for result in reversed(stopped)}.values())[::-1]


class Table(NamedTuple):
    subject: str
    modes: list[str]
    rows: list[Row]


class UseChange(NamedTuple):
    before: Status
    now: UseResult

    @property
    def has_stopped(self) -> bool:
        return self.before == "works"


def changes(old: Iterable[UseResult], new: Iterable[UseResult]) -> list[UseChange]:
    """The uses that both runs decided, and differently. Those that have stopped working come first."""
    before = {result.key: result.status for result in old}
    found = [UseChange(before.get(result.key, "not_run"), result) for result in new]
    differing = [each for each in found if "not_run" != each.before != each.now.status != "not_run"]
    return sorted(differing, key=lambda change: not change.has_stopped)


def judge_uses(cells: Sequence[CellResult]) -> list[UseResult]:
    essential = defaultdict(list)
    modes: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        modes[cell.subject].add(cell.mode)
        if cell.essential_to:
            essential[cell.subject, cell.essential_to, cell.mode].append(cell)
    return [
        UseResult(subject, use, mode, *_status(sorted(essential[subject, use, mode], key=simplicity)))
        for subject in modes
        for use in USES
        for mode in sorted(modes[subject], key=lambda mode: (mode_rank(mode), mode))
    ]


def what_blocks(cell: CellResult) -> str:
    """What stops an essential case that neither passes nor fails. Nothing, if it could not be run."""
    if cell.check == BROKEN_PROMISE:
        return cell.cause
    if cell.check == NEEDS_A_WEIGHT:
        return ""
    if cell.outcome == "torch_limit":
        return f"a limit of PyTorch's: {title(cell)}"
    if cell.refused_op:
        return f"{cell.refused_op} is refused"
    return headline(cell.message) if cell.ran and cell.outcome != "pass" and not cell.failed else ""


def _status(cells: list[CellResult]) -> tuple[Status, str, str]:
    if not cells:
        return "not_run", "none of its essential cases was selected", ""
    passed = {cell.case for cell in cells if cell.settled_outcome == "pass"}
    # A subject need not take every dtype.
    others = [c for c in cells if c.settled_outcome != "pass" and not (c.was_declined and c.case in passed)]
    if failed := [cell for cell in others if cell.failed and cell.check != BROKEN_PROMISE]:
        return "broken", title(failed[0]), str(failed[0].id)
    if blocked := list(filter(what_blocks, others)):
        return "blocked", what_blocks(blocked[0]), str(blocked[0].id)
    if left := [cell for cell in others if cell.case not in passed]:
        return "not_run", left[0].message, str(left[0].id)
    if len(passed) < (needed := cells[0].essential_cases):
        return "not_run", f"only {len(passed)} of its {needed} essential cases ran", ""
    return "works", "", ""


def tables(uses: Iterable[UseResult]) -> list[Table]:
    """One for each subject about which the run has decided anything."""
    by_subject: dict[str, dict[tuple[str, str], UseResult]] = defaultdict(dict)
    for result in uses:
        by_subject[result.subject][result.use, result.mode] = result
    found = []
    for subject, results in by_subject.items():
        if any(result.status != "not_run" for result in results.values()):
            names, modes = (list(dict.fromkeys(column)) for column in zip(*results, strict=True))
            rows = [
                Row(use, [results.get((use, mode)) or UseResult(subject, use, mode, "not_run") for mode in modes])
                for use in names
            ]
            found.append(Table(subject, modes, rows))
    return found
