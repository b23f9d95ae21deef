"""Many subjects side by side: what each can be used for, and how many of PyTorch's ops it gets right."""

from collections import Counter, defaultdict
from typing import NamedTuple

from torchconform.reports.analysis.findings import find, mode_rank
from torchconform.reports.analysis.ops import op_of
from torchconform.reports.format.results import Results
from torchconform.reports.format.uses import UseResult

# Fewer subjects than this get a table of uses each.
LEAST_SUBJECTS = 3


class Score(NamedTuple):
    subject: str
    # For each use, its result in each mode.
    uses: list[list[UseResult]]
    # Of the ops that could be tried in eager mode, the number with each outcome.
    ops: Counter[str]
    # Its findings, and those among them that are silently wrong values.
    findings: int
    silent: int

    @property
    def ops_right(self) -> int:
        return self.ops["pass"]

    @property
    def ops_tried(self) -> int:
        return self.ops.total()

    @property
    def working(self) -> int:
        return sum(result.status == "works" for by_mode in self.uses for result in by_mode)


class Scoreboard(NamedTuple):
    uses: list[str]
    modes: list[str]
    # Those that work for the most come first.
    scores: list[Score]


def scoreboard(results: Results) -> Scoreboard | None:
    subjects = list(dict.fromkeys(cell.subject for cell in results.cells))
    ops: dict[str, Counter[str]] = defaultdict(Counter)
    for cell in results.cells:
        if op_of(cell) and cell.mode == "eager" and cell.outcome != "not_run":
            ops[cell.subject][cell.outcome] += 1
    if len(subjects) < LEAST_SUBJECTS or not (ops or any(result.status != "not_run" for result in results.uses)):
        return None
    by_key, found = {result.key: result for result in results.uses}, find(results.cells)
    uses = list(dict.fromkeys(result.use for result in results.uses))
    modes = sorted({result.mode for result in results.uses}, key=lambda mode: (mode_rank(mode), mode))
    scores = [
        Score(
            subject,
            [
                [by_key.get((subject, use, mode)) or UseResult(subject, use, mode, "not_run") for mode in modes]
                for use in uses
            ],
            ops[subject],
            sum(finding.example.subject == subject for finding in found),
            sum(finding.example.subject == subject and finding.rank == 0 for finding in found),
        )
        for subject in subjects
    ]
    return Scoreboard(uses, modes, sorted(scores, key=lambda score: (-score.working, -score.ops_right)))
