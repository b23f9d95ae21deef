"""From a run's cells to what a person needs to hear: the findings and the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torchconform.reports.format.results import STAGES, CellResult, Results
from torchconform.reports.text import headline, listing, one_line, plural

_MODE_RANKS = {mode: rank for rank, mode in enumerate(STAGES)}


@dataclass
class Finding:
    """The failures of one subject that share a cause, simplest first."""

    cells: list[CellResult]

    @property
    def example(self) -> CellResult:
        return self.cells[0]

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(cell.case for cell in self.cells))


def mode_rank(mode: str) -> int:
    return _MODE_RANKS.get(mode, len(STAGES))


def simplicity(cell: CellResult) -> tuple[int, bool, bool, int]:
    """Sorts first the cell that is the easiest to debug: the earliest stage, on the CPU, in float32."""
    # A shorter name is usually a plainer case: view.op-t, not alias.copy-clone_of_t.
    return mode_rank(cell.mode), cell.device != "cpu", cell.dtype != "float32", len(cell.case)


def shared_cause(cell: CellResult) -> str:
    """The cause, unless it only names the case."""
    return "" if cell.cause == cell.case else cell.cause


def title(cell: CellResult) -> str:
    return headline(shared_cause(cell) or cell.message)


def find(cells: Iterable[CellResult]) -> list[Finding]:
    """Unexpected findings come first, and among them those that fail the most cells."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.failed:
            groups[cell.subject, cell.cause or cell.case, cell.expected, cell.flaky].append(cell)
    findings = [Finding(sorted(group, key=simplicity)) for group in groups.values()]
    return sorted(findings, key=lambda finding: (finding.example.expected, -len(finding.cells)))


def limits(cells: Iterable[CellResult]) -> list[Finding]:
    """PyTorch's limits by cause. Silently wrong results come first, since users meet those unwarned."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.outcome == "torch_limit":
            groups[cell.cause or cell.case].append(cell)
    found = [Finding(sorted(group, key=simplicity)) for group in groups.values()]
    return sorted(found, key=lambda limit: (not is_silently_wrong(limit.example), -len(limit.cells)))


def is_silently_wrong(cell: CellResult) -> bool:
    return not cell.check.startswith(("raised", "refusal", "graph break", "recompile"))


def stale(cells: Iterable[CellResult]) -> list[CellResult]:
    """The cells that are listed as known failures and did not fail."""
    return [cell for cell in cells if cell.expected and not cell.failed]


def notes(cells: Iterable[CellResult]) -> list[tuple[str, int]]:
    """What qualifies the verdict, with the number of cells that each remark is about."""
    remarks: Counter[str] = Counter()
    for cell in cells:
        if cell.note:
            remarks[cell.note] += 1
        if cell.outcome == "not_run":
            remarks[f"not run: {cell.message or 'no reason was recorded'}"] += 1
    return remarks.most_common()


def first_stage(cell: CellResult) -> str:
    """A sentence on where the failure begins, or nothing when that is not known."""
    if not cell.failed:
        return ""
    if "eager" in (cell.stage, cell.mode):
        verb = "wrong" if cell.outcome == "wrong" else "failing"
        return f"Already {verb} in eager, so the compiler is not the cause."
    if cell.stage in STAGES:
        return f"First fails in {cell.stage}, the mode that adds {STAGES[cell.stage]}."
    return f"First fails in {cell.stage}." if cell.stage else ""


def verdict(results: Results) -> str:
    """Why the run passed or failed, as a phrase."""
    passed = sum(cell.outcome == "pass" for cell in results.cells)
    failures = [cell for cell in results.cells if cell.failed]
    unexpected = [cell for cell in failures if not cell.expected]
    reasons = []
    if unexpected:
        reasons.append(f"{plural(len(find(unexpected)), 'finding')} in {plural(len(unexpected), 'cell')}")
    if outdated := stale(results.cells):
        reasons.append(plural(len(outdated), "stale expectation"))
    if results.problems:
        reasons.append(f"{plural(len(results.problems), 'problem')} with the run")
    if not results.cells:
        reasons.append("no cell ran")
    elif results.unproven and not passed:
        reasons.append("no cell passed")
    elif results.unproven and not unexpected:
        places = (f"{subject} in {mode} on {device}" for subject, mode, device in results.unproven)
        reasons.append(one_line(f"nothing was computed right for {listing(places, 3)}"))
    if reasons:
        return ", ".join(reasons)
    known = plural(len(failures), "known failure") if failures else "none failed"
    return f"{passed:,} of {plural(len(results.cells), 'cell')} passed, {known}"
