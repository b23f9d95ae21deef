"""The engine runs the trials that a verdict asks for. Any number of threads may use it at once."""

import errno
import functools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from torchconform.cache import cache_folder
from torchconform.engine.launcher import Launcher
from torchconform.engine.messages import TrialRequest
from torchconform.engine.once import Once
from torchconform.engine.pool import Pool
from torchconform.engine.setup import Setup
from torchconform.plan.catalog import Case, is_built_in
from torchconform.plan.modes import runs_in
from torchconform.plan.options import Isolation
from torchconform.plan.selection import DEVICES, Offer, Selection
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES, CellId, CellResult
from torchconform.verdict.compiling import COMPILER_CHECKS, graph_budget
from torchconform.verdict.judge import Verdict, judge
from torchconform.verdict.promises import held_to
from torchconform.verdict.records import Missing, Purpose, Trial, TrialKey, Trials

T = TypeVar("T")


def _to_stderr(text: str) -> None:
    print(f"torchconform: {text}", file=sys.stderr, flush=True)


class Engine:
    """It starts no process until it is first used. `tell` is given what a slow step is waiting for."""

    def __init__(
        self,
        selection: Selection,
        isolation: Isolation,
        will_judge: bool = True,
        tell: Callable[[str], None] = _to_stderr,
    ) -> None:
        self.selection, self._isolation, self._will_judge = selection, isolation, will_judge
        self._launcher = Launcher(isolation.timeout, isolation.spawn, tell)
        self._pools = {device: Pool(self._launcher, device) for device in DEVICES}
        self._once = Once()
        # Cells share trials: those of the earlier modes, and the controls', which are the same for every subject.
        self._records: dict[tuple[Any, ...], Trial] = {}
        # The subjects and cases that have had a problem.
        self._troubled: set[tuple[str, Case]] = set()
        self._judged: set[tuple[CellId, Case]] = set()

    def close(self) -> None:
        self._launcher.close()

    def new_path(self) -> Path:
        """A name for a file or a folder that is removed when the engine closes."""
        return self._launcher.new_path()

    @property
    def setup(self) -> Setup:
        return self._once("setup", lambda: Setup(self._launcher, self.selection, self._will_judge))

    def offer(self) -> Offer:
        return self.setup.offer

    def about_the_run(self) -> tuple[dict[str, str], list[str]]:
        """The environment for the report, and what is wrong with the run as a whole."""
        return self.setup.environment, self.setup.problems

    def cases(self, path: Path, only: str = "") -> list[Case]:
        """The cases of a file, or of one function in it."""

        def ask() -> list[Case]:
            doing = f"importing the cases in {path}"
            if is_built_in(path):
                return self._launcher.ask_torch(self._launcher.root, doing).cases(path, only)
            # What a user's file imports must not reach the processes that are forked later.
            with self._launcher.throwaway(None) as process:
                return self._launcher.ask_user_code(process, doing).cases(path, only)

        return self._once((path, only), ask)

    def judge(self, cell: CellId, case: Case, asker: Connection | None = None) -> CellResult:
        """Raises `Abandoned` if `asker` is closed first."""
        if obstacle := self.setup.obstacle(cell, case.settings):
            result = CellResult(*cell, "not_run", message=obstacle, rule=case.rule)
        else:
            result = self._run_cell(cell, case, asker)
        if not (case.settings.essential and is_built_in(case.path)):
            return result
        offer = self.setup.offer
        promise = self.selection.promise(cell.subject, offer)
        # A use's essential cases are all in one file.
        wanted = {c for c in self.cases(case.path) if c.settings.essential and c.is_wanted_under(promise)} | {case}
        result.essential_to = case.settings.uses[0]
        result.essential_cases = sum(runs_in(each, cell.mode) for each in wanted)
        return held_to(promise, offer.dtypes.get(cell.subject, []), case, result)

    def repro(self, case: Case, result: CellResult) -> str:
        """A standalone script for a cell that has been judged."""
        cell, budget = result.id, 0
        if (verdict := self._verdict(cell, case, None)).torch_script:
            return verdict.torch_script
        if case.settings.own_twin and not verdict.sample:
            raise UsageError(f"no sample of {cell} fails or is refused, so there is no call to show")
        if result.check in COMPILER_CHECKS and cell.mode != "eager":
            budget = self._with_trials(cell, case, None, functools.partial(graph_budget, cell.mode, case.settings))
        with self._launcher.throwaway(cell.subject, cell.device) as process:
            worker = self._launcher.ask_user_code(process, "writing the script")
            if verdict.sample:
                return worker.repro_of_sample(result, self.setup.environment, verdict.sample)
            return worker.repro(case, result, self.setup.environment, budget, self._isolation.timeout)

    def run_trial(
        self, cell: CellId, case: Case, key: TrialKey, alone: bool, asker: Connection | None = None, **request: Any
    ) -> Trial:
        """One trial, neither confirmed nor remembered. The keywords are fields of `TrialRequest`."""
        if key.control:
            key = key._replace(mode=self.setup.controls_mode(key.mode))
        self.setup.wait_for_mode(key.mode, cell.device)
        subject, folder = None if key.control else cell.subject, self.new_path()
        alone = alone or self._isolation.alone
        request["promise"] = self.selection.promise(cell.subject, self.setup.offer)
        if key.mode == "inductor" and not alone and is_built_in(case.path):
            request["generated_code"] = self._once(("generated code", subject), self.new_path)
        with self._pools[cell.device].team(subject, case, key.mode, alone) as team:
            trial = team.run(
                TrialRequest(case, cell.dtype, key, folder, alone, **request), self._isolation.timeout, asker
            )
        shutil.rmtree(folder, ignore_errors=True)
        if self._launcher.closed:
            raise UsageError("the run has ended")
        # A trial that has compiled something and is right has shown by itself that its mode works.
        if any(problem.outcome in FAILURES for problem in trial.problems):
            self.setup.require_mode(key.mode, cell.device)
        if any(os.strerror(errno.ENOSPC) in problem.traceback for problem in trial.problems):
            raise UsageError(f"the disk is full: cells write to {tempfile.gettempdir()} and {cache_folder()}")
        return trial

    def _run_cell(self, cell: CellId, case: Case, asker: Connection | None) -> CellResult:
        self.setup.wait_for_mode(cell.mode, cell.device)
        started = time.perf_counter()
        if (cell, case) in self._judged:
            # It is being run again, as by --reruns, and must not get its old answer.
            self._records = {
                key: trial for key, trial in list(self._records.items()) if key[:2] != (cell.subject, case)
            }
        self._judged.add((cell, case))
        result = self._verdict(cell, case, asker).result
        if cell.mode != "eager" and (settings := self.setup.settings.get(cell.subject)):
            result.note = "; ".join(filter(None, [result.note, f"{cell.subject} sets {', '.join(settings)}"]))
        result.seconds = round(time.perf_counter() - started, 3)
        return result

    def _verdict(self, cell: CellId, case: Case, asker: Connection | None) -> Verdict:
        own, decide = TrialKey(cell.mode), functools.partial(judge, cell, case)
        verdict = self._with_trials(cell, case, asker, decide)
        # A graph break or a recompile is no problem of a trial's until the verdict says so.
        if verdict.result.check in COMPILER_CHECKS and not self._trial(cell, case, own, asker).alone:
            self._records[_record_key(cell, case, own)] = self.run_trial(cell, case, own, True, asker)
            verdict = self._with_trials(cell, case, asker, decide)
        if (first := self._trial(cell, case, own, asker).in_batch) and not verdict.result.failed:
            verdict.result.flaky = True
            verdict.result.message = (
                f"{first.outcome} after other trials in one process, and not alone: {first.message}"
            )
        return verdict

    def _with_trials(self, cell: CellId, case: Case, asker: Connection | None, decide: Callable[[Trials], T]) -> T:
        trials = Trials()
        while True:
            try:
                return decide(trials)
            except Missing as missing:
                key = missing.key
            trials[key] = self._trial(cell, case, key, asker)

    def _trial(self, cell: CellId, case: Case, key: TrialKey, asker: Connection | None) -> Trial:
        """A trial that has a problem is confirmed alone, so that no earlier trial can have caused it."""
        if known := self._records.get(_record_key(cell, case, key)):
            return known
        earlier = key.follows and self._trial(cell, case, key.follows, asker)
        is_own = key.control is None and key.purpose is Purpose.CHECK
        # A case that has had a problem in one mode or dtype nearly always has it in the next.
        trial = self.run_trial(
            cell, case, key, is_own and (cell.subject, case) in self._troubled, asker, earlier=earlier
        )
        if _needs_confirming(trial, key):
            if is_own:
                self._troubled.add((cell.subject, case))
            if not trial.alone:
                first, trial = trial.problems[0], self.run_trial(cell, case, key, True, asker, earlier=earlier)
                trial.in_batch = first if not trial.problems else None
        self._records[_record_key(cell, case, key)] = trial
        return trial


def _record_key(cell: CellId, case: Case, key: TrialKey) -> tuple[Any, ...]:
    # What a case with its own twin tries depends on the subject's promise.
    is_shared = key.control is not None and not key.follows and (key.sample or not case.settings.own_twin)
    return None if is_shared else cell.subject, case, cell.dtype, cell.device, key


def _needs_confirming(trial: Trial, key: TrialKey) -> bool:
    # These purposes run only to look at a problem that is already confirmed.
    expected = {Purpose.WATCH_REFUSAL: ("refusal",), Purpose.RECORD_VALUES: ("assertion", "values of")}
    return any(
        not problem.check.startswith(("ruled out", *expected.get(key.purpose, ()))) for problem in trial.problems
    )
