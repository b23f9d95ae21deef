"""A history as a page."""

from pathlib import Path

from torchconform.reports.analysis.history import History
from torchconform.reports.files import PAGE_FILE, writing_report
from torchconform.reports.format.results import OUTCOMES
from torchconform.reports.render.rendering import write_page


def write_history(history: History, folder: Path) -> Path:
    """Write index.html, and return its path."""
    outcomes = [outcome for outcome in OUTCOMES if any(run.counts[outcome] for run in history.runs)]
    with writing_report(folder, PAGE_FILE):
        return write_page(folder, "history.html", history=history, runs=history.runs, outcomes=outcomes)
