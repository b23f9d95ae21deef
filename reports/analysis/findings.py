"""From a run's cells to what a person needs to hear: the findings and the verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torchconform.reports.format.results import STAGES, CellResult, Results
from torchconform.reports.text import headline, listing, mask_numbers, one_line, plural

_MODE_RANKS = {mode: rank for rank, mode in enumerate(STAGES)}
# Those whose cases make one everyday call, and those whose cases need ranks, an optimizer or unusual samples.
_PLAIN_TOPICS = ("linear", "layer", "backward", "to", "view", "write", "alias", "ops", "empty_like", "module", "build")
_LONG_TOPICS = ("opinfo", "training", "ddp", "fsdp2", "tensor_parallel")
# A finding that breaks a use ranks just below a crash.
_RANKS = ("values", "crash", "use", "cost", "other", "lenient")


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

    @property
    def rank(self) -> int:
        """The lower, the more harm it does."""
        # Version 0.1.0 recorded no harm.
        guesses = {"wrong": "values", "crash": "crash", "timeout": "crash"}
        harms = {cell.harm or guesses.get(cell.outcome, "other") for cell in self.cells}
        harms.update("use" for cell in self.cells if cell.essential_to)
        return min(_RANKS.index(harm) if harm in _RANKS else len(_RANKS) for harm in harms)


def mode_rank(mode: str) -> int:
    return _MODE_RANKS.get(mode, len(STAGES))


def simplicity(cell: CellResult) -> tuple[int, bool, bool, int, int]:
    """Sorts first the cell that is the easiest to debug: the earliest stage, on the CPU, in float32."""
    # A shorter name is usually a plainer case: view.op-t, not view.chain-slice_of_t.
    return mode_rank(cell.mode), cell.device != "cpu", cell.dtype != "float32", _topic_rank(cell), len(cell.case)


def _topic_rank(cell: CellResult) -> int:
    topic = cell.case.partition(".")[0]
    return _PLAIN_TOPICS.index(topic) if topic in _PLAIN_TOPICS else len(_PLAIN_TOPICS) + (topic in _LONG_TOPICS)


def title(cell: CellResult) -> str:
    # Version 0.1.0 gave a broken case its name as the cause.
    return headline(cell.title or (cell.cause != cell.case and cell.cause) or cell.message)


def key(cell: CellResult) -> tuple[str, str, bool, bool]:
    """Failures that agree in this are one finding."""
    return cell.subject, cell.cause or cell.case, cell.expected, cell.flaky


def find(cells: Iterable[CellResult]) -> list[Finding]:
    """Unexpected findings come first, by their harm. Among equals, those that everyday calls meet."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.failed:
            groups[key(cell)].append(cell)
    findings = [Finding(sorted(group, key=simplicity)) for group in groups.values()]
    return sorted(
        findings, key=lambda f: (f.example.expected, f.rank, min(map(_topic_rank, f.cells)), simplicity(f.example))
    )


def limits(cells: Iterable[CellResult]) -> list[Finding]:
    """PyTorch's limits by cause. Silently wrong results come first, since users meet those unwarned."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.outcome == "torch_limit":
            groups[cell.cause or cell.case].append(cell)
    found = [Finding(sorted(group, key=simplicity)) for group in groups.values()]
    return sorted(found, key=lambda limit: (not is_silently_wrong(limit.example), -len(limit.cells)))


def refusals(cells: Iterable[CellResult]) -> list[Finding]:
    """What each subject refuses, by cause, the most frequent first."""
    groups = defaultdict(list)
    for cell in cells:
        if cell.outcome == "unsupported":
            groups[cell.subject, cell.cause or mask_numbers(headline(cell.message))].append(cell)
    return [Finding(sorted(group, key=simplicity)) for group in sorted(groups.values(), key=len, reverse=True)]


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
