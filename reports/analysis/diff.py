"""What changed between two runs."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from torchconform.reports.analysis import uses
from torchconform.reports.analysis.command_lines import bisect_commands
from torchconform.reports.analysis.findings import simplicity
from torchconform.reports.format.environment import changed_packages, differences
from torchconform.reports.format.results import FAILURES, CellId, CellResult, CompilerEvent, Results
from torchconform.reports.text import headline, mask_numbers, plural

Kind = Literal["regressions", "lost", "new_failures", "flakes", "fixes", "changed", "added", "removed"]
MISSING = "missing"


@dataclass
class Change:
    """One cell in both runs. `cell` is its latest result."""

    cell: CellResult
    old: CellResult | None
    new: CellResult | None
    # Filled in for a regression.
    bisects: list[str] = field(default_factory=list)

    @property
    def id(self) -> CellId:
        return self.cell.id

    @property
    def before(self) -> str:
        return settled_outcome(self.old)

    @property
    def after(self) -> str:
        return settled_outcome(self.new)


@dataclass
class NewEvent:
    """A graph break or a recompile, with the cells that have it now and did not before."""

    event: CompilerEvent
    changes: list[Change]


@dataclass
class Diff:
    old: Results
    new: Results
    # It did not fail and now does, or it passed and is now refused or a limit of PyTorch.
    regressions: list[Change] = field(default_factory=list)
    # It passed, and now was not run or is missing.
    lost: list[Change] = field(default_factory=list)
    # It fails, and had not run before.
    new_failures: list[Change] = field(default_factory=list)
    flakes: list[Change] = field(default_factory=list)
    fixes: list[Change] = field(default_factory=list)
    # Any other change of outcome, or of the way in which it fails.
    changed: list[Change] = field(default_factory=list)
    added: list[Change] = field(default_factory=list)
    removed: list[Change] = field(default_factory=list)
    graph_breaks: list[NewEvent] = field(default_factory=list)
    recompiles: list[NewEvent] = field(default_factory=list)
    use_changes: list[uses.UseChange] = field(default_factory=list)
    environment: list[tuple[str, str, str]] = field(default_factory=list)
    still_failing: int = 0
    # What the user calls the two runs.
    names: tuple[str, str] = ("", "")

    @property
    def changed_packages(self) -> list[str]:
        return changed_packages(self.old.environment, self.new.environment)

    @property
    def stopped_uses(self) -> list[str]:
        return list(dict.fromkeys(change.now.use for change in self.use_changes if change.has_stopped))

    @property
    def regressed(self) -> bool:
        """A run that checked less than the one before cannot show that nothing broke, so that counts too."""
        return bool(self.regressions or self.stopped_uses or self.lost or self.new.problems or not self.new.cells)

    @property
    def verdict(self) -> str:
        if not self.new.cells:
            return "The new run has no results, so nothing was compared"
        reasons = []
        if self.regressions:
            count = plural(len(group(self.regressions)), "regression")
            reasons.append(f"{count} in {plural(len(self.regressions), 'cell')}")
        if self.stopped_uses:
            # By number, since a use's name comes from a file, and this line becomes a heading in Markdown.
            reasons.append(f"{plural(len(self.stopped_uses), 'use')} stopped working")
        if self.lost:
            reasons.append(f"{plural(len(self.lost), 'passing cell')} no longer checked")
        if self.new.problems:
            reasons.append(f"{plural(len(self.new.problems), 'problem')} with the new run")
        if not self.old.cells and not reasons:
            return "The old run has no results, so nothing was compared"
        if self.new_failures:
            reasons = [*(reasons or ["No regressions"]), plural(len(self.new_failures), "new failing cell")]
        return ", ".join(reasons) or "No regressions"


def compare(old: Results, new: Results) -> Diff:
    diff = Diff(old, new)
    if not (old.cells and new.cells):
        # Such a run, a failed install for example, knows only part of its environment.
        shared = old.environment.keys() & new.environment.keys()
        diff.environment = [row for row in differences(old.environment, new.environment) if row[0] in shared]
        return diff
    diff.environment = differences(old.environment, new.environment)
    diff.use_changes = uses.changes(old.uses, new.uses)
    unmatched = {cell.id: cell for cell in old.cells}
    changes = [Change(cell, unmatched.pop(cell.id, None), cell) for cell in new.cells]
    changes += [Change(cell, cell, None) for cell in unmatched.values()]
    for change in changes:
        if kind := _kind(change):
            getattr(diff, kind).append(change)
        elif change.cell.failed and change.after in FAILURES:
            diff.still_failing += 1
    for change in diff.regressions:
        change.bisects = bisect_commands(change.cell, old.environment, new.environment)
    diff.graph_breaks = _new_events(changes, "graph_breaks")
    diff.recompiles = _new_events(changes, "recompiles")
    return diff


def settled_outcome(cell: CellResult | None) -> str:
    return cell.settled_outcome if cell else MISSING


def way_of_failing(cell: CellResult) -> tuple[str, str]:
    """Without numbers, since lines move."""
    return (cell.check, mask_numbers(cell.cause)) if cell.failed else ("", "")


def classify(before: str, after: str) -> Kind:
    """What it means that a cell went from one outcome to another."""
    if after == MISSING:
        return "lost" if before == "pass" else "removed"
    if after in FAILURES and before not in FAILURES:
        return "new_failures" if before in (MISSING, "not_run") else "regressions"
    if before == MISSING:
        return "added"
    if before == "pass":
        return "lost" if after == "not_run" else "regressions"
    return "fixes" if after == "pass" and before != "not_run" else "changed"


def group(changes: Iterable[Change]) -> list[list[Change]]:
    """Changes that read as one: the same subject, outcomes and cause. The largest group comes first."""
    groups = defaultdict(list)
    for change in changes:
        groups[change.cell.subject, change.before, change.after, _cause(change)].append(change)
    ordered = [sorted(members, key=lambda change: simplicity(change.cell)) for members in groups.values()]
    return sorted(ordered, key=len, reverse=True)


def explanation(change: Change) -> CellResult | None:
    """The result that says why: the new one, or for a fix the failure that is gone."""
    if change.new and (change.new.outcome != "pass" or change.new.flaky):
        return change.new
    return change.old if change.new and change.before != "pass" else None


def _cause(change: Change) -> str:
    cell = explanation(change)
    if cell is None:
        return ""
    return cell.cause or (cell.case if cell.failed else headline(cell.message))


def _kind(change: Change) -> Kind | None:
    old, new = change.old, change.new
    if new and new.flaky and (change.after == "pass" or change.after == change.before):
        return "flakes"
    if change.before != change.after:
        return classify(change.before, change.after)
    if (
        old
        and new
        and change.after in FAILURES
        and old.check
        and new.check
        and way_of_failing(old) != way_of_failing(new)
    ):
        return "changed"
    return None


def _new_events(changes: Iterable[Change], kind: Literal["graph_breaks", "recompiles"]) -> list[NewEvent]:
    """Events are matched by reason alone, since line numbers move from one build to the next."""
    found: dict[tuple[str, str, bool], NewEvent] = {}
    for change in changes:
        if change.old is None or change.new is None or change.before == "not_run":
            continue
        earlier = Counter(event.cause for event in getattr(change.old, kind))
        for event in getattr(change.new, kind):
            earlier[event.cause] -= 1
            if earlier[event.cause] == -1:
                key = change.cell.subject, event.cause, event.in_control
                found.setdefault(key, NewEvent(event, [])).changes.append(change)
    return sorted(found.values(), key=lambda new: (new.event.in_control, -len(new.changes)))
