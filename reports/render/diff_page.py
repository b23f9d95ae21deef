"""A diff as files: a page, and Markdown beside it."""

from pathlib import Path

from torchconform.reports.analysis.diff import Diff, explanation, group
from torchconform.reports.files import PAGE_FILE, SUMMARY_FILE, write_atomically, writing_report
from torchconform.reports.render.diff_text import TITLES, to_markdown
from torchconform.reports.render.rendering import write_page


def write_diff(diff: Diff, folder: Path) -> Path:
    """Write index.html and summary.md, and return the page's path."""
    sections = [(kind, title, group(getattr(diff, kind))) for kind, title in TITLES.items()]
    with writing_report(folder, PAGE_FILE, SUMMARY_FILE):
        write_atomically(folder / SUMMARY_FILE, [to_markdown(diff)])
        return write_page(folder, "diff.html", diff=diff, sections=sections, explanation=explanation)
