"""One night: install the newest build, run the matrix on it, and compare it with the run before."""

import platform
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

from torchconform.bisect.observation import run_cells
from torchconform.bisect.search import progress
from torchconform.builds.environment import Environment, Unusable, last_line
from torchconform.builds.index import PYTORCH_NIGHTLIES, Build, list_builds, newest_nightly, without_password
from torchconform.builds.resolving import Held
from torchconform.builds.store import environment_for
from torchconform.reports.analysis import findings
from torchconform.reports.analysis.diff import Diff, compare
from torchconform.reports.analysis.history import collect
from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.errors import UsageError
from torchconform.reports.files import (
    PAGE_FILE,
    REGRESSIONS_FILE,
    RESULTS_FILE,
    SUMMARY_FILE,
    check_folder,
    is_ours,
    write_atomically,
)
from torchconform.reports.format.environment import version
from torchconform.reports.format.results import NEEDS_A_WEIGHT, CellResult, Results
from torchconform.reports.render import terminal
from torchconform.reports.render.diff_page import write_diff
from torchconform.reports.render.diff_text import to_markdown, to_text
from torchconform.reports.render.history_page import write_history
from torchconform.reports.render.page import write_report
from torchconform.reports.storage import load_results, save_results
from torchconform.reports.text import markdown_block, markdown_code, plural

RUNS_ON_HISTORY_PAGE = 365
STALLED_DAYS = 3
# These keep a command line, and the findings in a job summary, within what systems take.
_CELLS_PER_RERUN = 1000
_SUMMARY_CHARACTERS = 50_000


@dataclass
class Night:
    package: str
    index: str | None
    extras: Sequence[str]
    # Options for `run`: those that choose the cells, and those that any run of them needs.
    filters: Sequence[str]
    options: Sequence[str]
    # The subjects to explore, and how many programs to try on each.
    subjects: Sequence[str]
    examples: int
    history: Path
    report: Path

    def run(self) -> int:
        """Returns the exit status. A report and a summary are written whatever happens."""
        started = datetime.now(UTC)
        self._check_folders()
        self._remove_last_report()
        name = f"The {self.package} nightly"
        try:
            previous = self._previous()
            build = newest_nightly(list_builds(self.package, self.index))
            name = str(build)
            progress(f"Installing {build}.\n")
            with environment_for(build, Held(self.extras)) as environment:
                progress("Running the matrix.\n")
                results = run_cells(environment, [*self.filters, *self.options])
                results.environment.setdefault(self.package, str(build.version))
                self._run_new_failures_again(environment, results, previous)
                # From here on the matrix is safe, whatever happens to the rest of the night.
                self._keep(results, started)
                # Programs need a weight, which a whole layer does not have.
                layers = {cell.subject for cell in results.cells if cell.check == NEEDS_A_WEIGHT}
                subjects = [subject for subject in self.subjects if self.examples and subject not in layers]
                explored = [self._explore(environment, subject, started) for subject in subjects]
        except Unusable as error:
            raise self._broken(f"{name} {error}", started) from error
        except (UsageError, OSError) as error:
            raise self._broken(f"{name} could not be tested: {error}", started) from error
        diff = compare(previous, results) if previous else None
        for change in diff.regressions if diff else ():
            change.bisects = list(map(self._completed, change.bisects))
        stall, has_stalled = self._stall(build, started)
        self._publish(name, results, diff, [line for line, _ in explored], stall)
        return int(has_stalled or not results.ok or bool(diff and diff.regressed) or not all(ok for _, ok in explored))

    def _runs(self) -> list[Path]:
        return sorted(self.history.glob("????????T*.json"))

    def _previous(self) -> Results | None:
        """The last run that can be trusted. Against any other, a regression could go unseen."""
        return next((run for run in map(load_results, reversed(self._runs())) if not run.problems), None)

    def _stall(self, build: Build, now: datetime) -> tuple[str, bool]:
        """A warning if the index has nothing new, and whether that has lasted long enough to fail the night."""
        runs = map(load_results, reversed(self._runs()))
        same = list(takewhile(lambda run: version(run.environment, self.package) == build.version.public, runs))
        age = (now.date() - build.day).days if build.day else 0
        if len(same) < 2 and age <= STALLED_DAYS:
            return "", False
        since = min((run.start_time for run in same if run.start_time), default=now)
        old, often = plural(age, "day"), plural(len(same), "time")
        words = f"The index may have stalled: its newest build is {old} old, and has been tested {often}."
        return words, (now - since).days >= STALLED_DAYS

    def _run_new_failures_again(self, environment: Environment, results: Results, previous: Results | None) -> None:
        diff = compare(previous, results) if previous else None
        if diff:
            suspects = [change.cell for change in diff.regressions + diff.new_failures]
        else:
            suspects = [cell for cell in results.cells if cell.failed and not cell.expected]
        again = {}
        for start in range(0, len(suspects), _CELLS_PER_RERUN):
            batch = suspects[start : start + _CELLS_PER_RERUN]
            progress(f"Running again what newly fails: {start + len(batch):,} of {len(suspects):,}.\n")
            try:
                rerun = run_cells(environment, [*(f"--cell={cell.id}" for cell in batch), *self.options])
            except Unusable as error:
                results.problems.append(f"The second run of newly failing cells {error}")
                break
            again.update({cell.id: cell for cell in rerun.cells})
        results.cells = [_settle(cell, again.get(cell.id)) for cell in results.cells]
        results.uses = judge_uses(results.cells)

    def _completed(self, command: str) -> str:
        """A bisect command with what only the night knows: its index and its extra packages."""
        words = shlex.split(command)
        if "--nightly" in words:
            words += [f"--with={extra}" for extra in self.extras]
            words += [] if self.index == PYTORCH_NIGHTLIES else [f"--index-url={without_password(self.index or '')}"]
        return shlex.join(words)

    def _keep(self, results: Results, started: datetime) -> None:
        save_results(results, self.history / f"{started:%Y%m%dT%H%M%S.%f}Z.json")
        write_report(results, self.report)

    def _explore(self, environment: Environment, subject: str, started: datetime) -> tuple[str, bool]:
        """Returns a line for the summary, and whether all was well. Each day has programs of its own."""
        progress(f"Exploring {subject}.\n")
        folder = _explore_folder(subject)
        options = [f"--subject={subject}", f"--examples={self.examples}", f"--seed={started:%Y%m%d}"]
        options += [option for option in self.options if option.startswith("--expect=")]
        process = environment.run("-m", "torchconform", "explore", *options, f"--report={self.report / folder}")
        command = markdown_code(" ".join(["torchconform explore", *options]))
        if process.returncode == 0:
            return f"- {command} found nothing.", True
        if process.returncode == 1 and (self.report / folder / PAGE_FILE).exists():
            return f"- {command} found faults: see {markdown_code(str(folder / PAGE_FILE))}.", False
        return f"- {command} failed: {markdown_code(last_line(process))}", False

    def _publish(self, name: str, results: Results, diff: Diff | None, explored: list[str], stall: str) -> None:
        changes = to_markdown(diff) if diff else "This is the first run, so there is nothing to compare it with.\n"
        text = terminal.summary(results)
        blocks = [
            f"# {markdown_code(name)}: {findings.verdict(results)}",
            *filter(None, [stall]),
            changes.rstrip(),
            *(["## Generated programs", "\n".join(explored)] if explored else []),
            "## This run",
            markdown_block(text[-_SUMMARY_CHARACTERS:]),
        ]
        write_atomically(self.report / SUMMARY_FILE, ["\n\n".join(blocks), "\n"])
        if diff:
            write_diff(diff, self.report / "diff")
            if diff.regressed:
                write_atomically(self.report / REGRESSIONS_FILE, [changes])
        runs = map(load_results, self._runs()[-RUNS_ON_HISTORY_PAGE:])
        write_history(collect(runs), self.report / "history")
        print("\n\n".join([text, *explored, *filter(None, [stall]), to_text(diff) if diff else changes.rstrip()]))
        print(f"Report: {self.report / PAGE_FILE}")

    def _broken(self, problem: str, started: datetime) -> UsageError:
        """Such a night stays out of the history: it says nothing about any cell."""
        environment = {"torch": "unknown", "python": platform.python_version()}
        write_report(Results(environment, [], started.isoformat(timespec="seconds"), problems=[problem]), self.report)
        write_atomically(self.report / SUMMARY_FILE, [f"# The nightly did not run\n\n{markdown_block(problem)}\n"])
        return UsageError(problem)

    def _check_folders(self) -> None:
        """Find out now, and not after hours of work, that a file of the user's is in the way."""
        check_folder(self.history)
        check_folder(self.report, RESULTS_FILE, PAGE_FILE, SUMMARY_FILE, REGRESSIONS_FILE)
        check_folder(self.report / "diff", PAGE_FILE, SUMMARY_FILE)
        check_folder(self.report / "history", PAGE_FILE)
        for subject in self.subjects if self.examples else ():
            check_folder(self.report / _explore_folder(subject), RESULTS_FILE, PAGE_FILE)

    def _remove_last_report(self) -> None:
        """A file that is left from last night would be published as tonight's."""
        for pattern in (
            SUMMARY_FILE,
            REGRESSIONS_FILE,
            f"diff/{PAGE_FILE}",
            f"diff/{SUMMARY_FILE}",
            f"explore/*/{PAGE_FILE}",
            f"explore/*/{RESULTS_FILE}",
        ):
            for file in filter(is_ours, self.report.glob(pattern)):
                file.unlink()


def _explore_folder(subject: str) -> Path:
    return Path("explore", subject.replace(":", "-"))


def _settle(first: CellResult, second: CellResult | None) -> CellResult:
    """A failure that does not come back is a flake, with the second run's outcome."""
    if second is None or second.failed or second.outcome in (first.outcome, "not_run"):
        return first
    return replace(second, flaky=True, message=f"{first.outcome} at first: {first.message}", traceback=first.traceback)
