"""A diff as text: for the terminal, and as Markdown for a job summary or an issue."""

from bisect import bisect_right
from itertools import accumulate

from torchconform.reports.analysis.diff import Change, Diff, Kind, NewEvent, explanation, group
from torchconform.reports.analysis.findings import first_stage, title
from torchconform.reports.analysis.uses import UseChange
from torchconform.reports.render.terminal import capped, excerpt, field
from torchconform.reports.text import listing, markdown_block, markdown_code, one_line, plural, printable

TITLES: dict[Kind, str] = {
    "regressions": "Regressions",
    "lost": "Passed before, not checked now",
    "new_failures": "New failing cells",
    "flakes": "Flakes",
    "fixes": "Fixes",
    "changed": "Other changes",
    "added": "Added cells",
    "removed": "Removed cells",
}
MAX_ENTRIES = 25
MAX_IDS = 5
# GitHub takes 65,536 characters in an issue. This leaves room for the headings, and for the caller's words.
MAX_MARKDOWN = 55_000


def to_text(diff: Diff) -> str:
    blocks = [
        f"== {heading}\n" + "\n".join(capped(entries, "change", MAX_ENTRIES)).rstrip()
        for heading, entries in _sections(diff).items()
    ]
    return printable("\n\n".join([*blocks, " ".join([f"{diff.verdict}.", *_remarks(diff)])]))


def to_markdown(diff: Diff) -> str:
    """Whatever came from a run stands in code spans and blocks, where it stays text."""
    old, new = (markdown_code(str(run.environment.get("torch", "unknown"))) for run in (diff.old, diff.new))
    blocks = [f"## {diff.verdict}", " ".join([f"From torch {old} to {new}.", *_remarks(diff)])]
    room = MAX_MARKDOWN
    for heading, entries in _sections(diff).items():
        fitting = bisect_right(list(accumulate(len(printable(entry)) for entry in entries)), room // 2)
        block = markdown_block("\n".join(capped(entries, "change", min(fitting, MAX_ENTRIES))).rstrip())
        blocks += [f"### {heading}", block]
        room -= len(block)
    return "\n\n".join(blocks) + "\n"


def _sections(diff: Diff) -> dict[str, list[str]]:
    sections = {
        "Problems with the new run": [excerpt(problem) for problem in diff.new.problems],
        "Problems with the old run": [excerpt(problem) for problem in diff.old.problems],
        "Uses": [_use(change) for change in diff.use_changes],
    }
    for kind, heading in TITLES.items():
        changes = getattr(diff, kind)
        sections[f"{heading} ({plural(len(changes), 'cell')})"] = [_entry(same) for same in group(changes)]
    sections["New graph breaks"] = [_event(new) for new in diff.graph_breaks]
    sections["New recompiles"] = [_event(new) for new in diff.recompiles]
    sections["Environment"] = [one_line(f"{name}: {old} -> {new}") for name, old, new in diff.environment]
    return {heading: entries for heading, entries in sections.items() if entries}


def _entry(changes: list[Change]) -> str:
    first = changes[0]
    lines = [f"{first.id}: {first.before} -> {first.after}"]
    if cell := explanation(first):
        if cell is first.new:
            stage = first_stage(cell)
            lines += [*field("Rule", one_line(cell.rule)), *field("Found", excerpt(cell.message))]
            lines += [f"  {stage}"] if stage else []
            lines += field("Known", one_line(cell.reason))
            lines += field("Was", title(first.old) if first.old and first.old.failed else "")
        else:
            lines += field("Was", title(cell))
    lines += _others(changes)
    lines += [f"  {command}" for command in first.bisects]
    return "\n".join(lines) + "\n"


def _use(change: UseChange) -> str:
    now = change.now
    reason = f": {now.because}" if now.because else ""
    return one_line(f"{now.subject}, {now.use} in {now.mode}: {change.before} -> {now.status}{reason}")


def _event(new: NewEvent) -> str:
    whose = f"PyTorch's own: {new.event.control or 'a control'} has it too" if new.event.in_control else ""
    lines = [
        *field("Cause", excerpt(new.event.reason)),
        *field("At", new.event.location),
        *field("Note", whose),
    ]
    return "\n".join([str(new.changes[0].id), *lines, *_others(new.changes)]) + "\n"


def _others(changes: list[Change]) -> list[str]:
    if len(changes) <= MAX_IDS:
        return field("Also", "\n".join(str(change.id) for change in changes[1:]))
    return field("Cells", f"{len(changes):,}, in {listing((change.cell.case for change in changes), 20)}")


def _remarks(diff: Diff) -> list[str]:
    remarks = [f"{plural(diff.still_failing, 'cell')} failed the same way in both runs."] * bool(diff.still_failing)
    # By number, since the names come from a file, and this line is Markdown too.
    count = len(diff.changed_packages)
    several = f"The runs differ in {count} packages, and any of them may be the cause, so each has its own bisect."
    return remarks + [several] * (count > 1 and bool(diff.regressions))
