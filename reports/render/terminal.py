"""A run as the terminal shows it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from torchconform.reports.analysis.command_lines import repro_command
from torchconform.reports.analysis.findings import (
    Finding,
    find,
    first_stage,
    is_silently_wrong,
    limits,
    mode_rank,
    notes,
    refusals,
    stale,
    title,
    verdict,
)
from torchconform.reports.analysis.scoreboard import Scoreboard, scoreboard
from torchconform.reports.analysis.uses import Table, tables
from torchconform.reports.format.results import BREAKS_ITS_RULE, OUTCOMES, CellResult, Results
from torchconform.reports.text import listing, one_line, plural, printable

MAX_ITEMS = 10
MAX_MESSAGE_LINES = 6


def describe(cell: CellResult) -> str:
    """Everything that is known about one cell that failed, or was expected to."""
    lines = _diagnosis(cell, cell.message)
    for label, events in (("Break", cell.graph_breaks), ("Guard", cell.recompiles)):
        for event in events[:MAX_ITEMS]:
            control = f", as with {event.control or 'a control'}" if event.in_control else ""
            lines += field(label, f"{one_line(event.reason)} ({event.location}{control})")
    lines += field("Repro", repro_command(cell) or cell.script)
    if cell.output.strip():
        lines += ["", "It printed:", cell.output.rstrip()]
    if cell.traceback:
        lines += ["", cell.traceback.rstrip()]
    return printable("\n".join(lines))


def summary(results: Results, most_findings: int = MAX_ITEMS) -> str:
    """The findings, what qualifies them, the tables of outcomes and of uses, and the verdict."""
    findings = find(results.cells)
    unexpected = [_finding(finding) for finding in findings if not finding.example.expected]
    known = [
        f"KNOWN {finding.example.subject}, {plural(len(finding.cells), 'cell')}: "
        + one_line(finding.example.reason or finding.example.cause or finding.example.case, 160)
        for finding in findings
        if finding.example.expected
    ]
    outdated = [f"STALE {cell.id}: {_why_stale(cell)}" for cell in stale(results.cells)]
    flakes = [f"FLAKY {cell.id}: failed once, and not when it ran again" for cell in results.cells if cell.flaky]
    remarks = [f"NOTE {one_line(note)} ({plural(count, 'cell')})" for note, count in notes(results.cells)]
    refused = [
        one_line(f"UNSUPPORTED {each.example.subject}, {title(each.example)}", 200)
        + f" ({plural(len(each.cells), 'cell')})"
        for each in refusals(results.cells)[:3]
        if each.example.cause
    ]
    shard = f" (shard {results.shard})" if results.shard else ""
    blocks = [
        *capped(unexpected, "finding", most_findings, ": --findings all shows them, as does the report"),
        "\n".join(capped(known, "known finding")),
        "\n".join(capped(outdated, "stale expectation")),
        "\n".join(capped(flakes, "flake")),
        *capped([_limit(limit) for limit in limits(results.cells)], "limit"),
        "\n".join(refused),
        "\n".join(capped(remarks, "note")),
        "\n".join(f"PROBLEM {problem}" for problem in results.problems),
        _outcome_table(results.cells),
        *([_scoreboard(board)] if (board := scoreboard(results)) else map(_use_table, tables(results.uses))),
        f"{'PASSED' if results.ok else 'FAILED'}{shard}: {verdict(results)}.",
    ]
    return printable("\n\n".join(filter(None, blocks)))


def capped(items: Sequence[str], noun: str, limit: int = MAX_ITEMS, advice: str = "") -> list[str]:
    rest = len(items) - limit
    return [*items[:limit], f"... and {plural(rest, 'more ' + noun)}{advice}."] if rest > 0 else list(items)


def field(label: str, text: str) -> list[str]:
    """A labelled entry with its later lines indented under the first, or nothing when there is no text."""
    lines = text.strip().splitlines()
    return [f"  {label + ':' if index == 0 else '':<6} {line}".rstrip() for index, line in enumerate(lines)]


def excerpt(message: str) -> str:
    lines = [one_line(line, 400) for line in message.splitlines() if line.strip()]
    return "\n".join(capped(lines, "line", MAX_MESSAGE_LINES))


def _diagnosis(cell: CellResult, message: str) -> list[str]:
    if cell.expected and not cell.failed:
        return [f"STALE {cell.id}", *field("Found", _why_stale(cell)), *field("Known", cell.reason)]
    stage = first_stage(cell)
    has_a_cause = cell.title or not (cell.cause in ("", cell.case) or cell.cause.startswith(BREAKS_ITS_RULE))
    return [
        f"{cell.outcome.upper()} {cell.id}",
        *field("Cause", title(cell) if has_a_cause else ""),
        *field("Rule", cell.rule),
        *field("Found", message),
        *([f"  {stage}"] if stage else []),
        *field("Hint", cell.hint),
        *field("Note", cell.note),
        *field("Known", cell.reason),
    ]


def _finding(finding: Finding) -> str:
    cell = finding.example
    lines = _diagnosis(cell, excerpt(cell.message))
    if len(finding.cells) > 1:
        lines += field("Cells", f"{len(finding.cells):,}, in {listing(finding.cases, 20)}")
    return "\n".join(lines + field("Repro", repro_command(cell) or cell.script))


def _limit(limit: Finding) -> str:
    cell = limit.example
    modes = listing(sorted({each.mode for each in limit.cells}, key=mode_rank))
    lines = [
        f"PYTORCH'S LIMIT{', SILENTLY WRONG' if is_silently_wrong(cell) else ''} {cell.id}",
        *field("Rule", cell.rule),
        *field("Found", one_line(cell.message)),
        *field("Cells", f"{len(limit.cells):,}, in {listing(limit.cases)}, under {modes}"),
    ]
    return "\n".join(lines)


def _why_stale(cell: CellResult) -> str:
    return f"listed as a known failure, but its outcome is {cell.outcome}; --accept updates the list"


def _outcome_table(cells: Sequence[CellResult]) -> str:
    if not cells:
        return ""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for cell in cells:
        counts[cell.subject, cell.mode][cell.outcome] += 1
    outcomes = [name for name in OUTCOMES if name == "pass" or any(row[name] for row in counts.values())]
    rows = [["subject", "mode", *outcomes]]
    for subject in dict.fromkeys(subject for subject, _ in counts):
        modes = sorted((mode for owner, mode in counts if owner == subject), key=mode_rank)
        for mode in modes:
            figures = [str(counts[subject, mode][name] or "-") for name in outcomes]
            rows.append([subject if mode == modes[0] else "", mode, *figures])
    return _aligned(rows, "<<" + ">" * len(outcomes))


def _use_table(table: Table) -> str:
    rows = [[one_line(table.subject), *table.modes, ""]]
    for row in table.rows:
        statuses = ["-" if result.status == "not_run" else result.status for result in row.by_mode]
        reasons = "; ".join(result.because for result in row.obstacles)
        rows.append([f"  {row.use}", *statuses, one_line(reasons, 120)])
    return _aligned(rows, "<" * len(rows[0]))


def _scoreboard(board: Scoreboard) -> str:
    rows = [["", *board.uses, "ops right"]]
    for score in board.scores:
        ops = f"{score.ops_right} of {score.ops_tried}" if score.ops_tried else "-"
        statuses = [
            "/".join(dict.fromkeys(result.status for result in by_mode if result.status != "not_run"))
            for by_mode in score.uses
        ]
        rows.append([one_line(score.subject), *(status or "-" for status in statuses), ops])
    return _aligned(rows, "<" * len(rows[0]))


def _aligned(rows: list[list[str]], alignments: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, alignments, widths, strict=True)).rstrip() for row in rows)
