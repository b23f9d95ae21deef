"""A diff as files: a page, and Markdown beside it."""

from pathlib import Path

from torchconform.reports.diff import Diff, explanation, group
from torchconform.reports.diff_text import TITLES, to_markdown
from torchconform.reports.files import locked, refuse_run_folder, write_atomically
from torchconform.reports.rendering import write_page


def write_diff(diff: Diff, folder: Path) -> Path:
    """Write index.html and summary.md, and return the page's path."""
    sections = [(kind, title, group(getattr(diff, kind))) for kind, title in TITLES.items()]
    with locked(folder):
        refuse_run_folder(folder)
        write_atomically(folder / "summary.md", [to_markdown(diff)])
        return write_page(folder, "diff.html", diff=diff, sections=sections, explanation=explanation)
