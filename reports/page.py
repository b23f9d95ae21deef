"""The report of one run."""

from pathlib import Path

from torchconform.reports import findings
from torchconform.reports.files import RESULTS_FILE, locked
from torchconform.reports.rendering import write_page
from torchconform.reports.results import Results
from torchconform.reports.storage import save_results


def write_report(results: Results, folder: Path) -> Path:
    """Write results.json and then index.html, and return the page's path."""
    with locked(folder):
        save_results(results, folder / RESULTS_FILE)
        return write_page(folder, "report.html", verdict=findings.verdict(results))
