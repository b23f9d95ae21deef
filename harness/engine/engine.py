"""The engine runs the trials that a verdict asks for. Any number of threads may use it at once."""

import contextlib
import errno
import functools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torchconform.cache import cache_folder
from torchconform.engine.launcher import Launcher
from torchconform.engine.messages import ReproRequest, TrialRequest
from torchconform.engine.once import Once
from torchconform.engine.pool import Pool
from torchconform.engine.repros import Repro, shortest_that_fails
from torchconform.engine.setup import Setup
from torchconform.plan.catalog import Case, is_built_in
from torchconform.plan.modes import runs_in
from torchconform.plan.options import Isolation
from torchconform.plan.selection import Offer, Selection, SubjectFacts
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import FAILURES, NEEDS_A_WEIGHT, CellId, CellResult
from torchconform.subjects import DEVICES
from torchconform.verdict.compiling import COMPILER_CHECKS, graph_budget
from torchconform.verdict.judge import Verdict, judge
from torchconform.verdict.promises import held_to
from torchconform.verdict.records import Missing, Purpose, Sample, Trial, TrialKey, Trials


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
        launcher: Launcher | None = None,
    ) -> None:
        self.selection, self._isolation, self._will_judge = selection, isolation, will_judge
        self._launcher = launcher or Launcher(isolation, tell)
        self._pools = {device: Pool(self._launcher, device) for device in DEVICES}
        self._once = Once()
        # Cells share trials: those of the earlier modes, and the controls', which are the same for every subject.
        self._records: dict[tuple[Any, ...], Trial] = {}
        # The subjects and cases that have had a problem.
        self._troubled: set[tuple[str, Case]] = set()
        self._judged: set[tuple[CellId, Case]] = set()

    def close(self) -> None:
        self._launcher.close()

    def next_pass(self) -> tuple[Engine, list[Path]]:
        """End this engine. Its successor imports the user's code afresh, and the files returned not again."""
        with contextlib.suppress(UsageError):
            self._launcher.expect_many_forks(None)
            for subject, facts in self.setup.offer.subjects.items():
                self._launcher.keep_libraries(subject, facts.libraries)
        launcher = self._launcher.successor()
        return Engine(self.selection, self._isolation, launcher=launcher), launcher.library_files

    def forget_libraries(self) -> None:
        self._launcher.forget_libraries()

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
        elif misfit := self.setup.offer.subjects[cell.subject].misfit(case, cell.mode):
            result = CellResult(*cell, "not_run", message=misfit, rule=case.rule, check=NEEDS_A_WEIGHT)
        else:
            result = self._run_cell(cell, case, asker)
        result.options = [f"--use={use}" for use in self.selection.uses]
        if not is_built_in(case.path):
            result.options.append(f"--cases={self._launcher.as_typed(case.path)}")
        if not (case.settings.essential and is_built_in(case.path)):
            return result
        offer = self.setup.offer
        promise = self.selection.promise(cell.subject, offer)
        # A use's essential cases are all in one file.
        wanted = {
            c
            for c in self.cases(case.path)
            if c.settings.essential and self.selection.is_wanted(c, cell.subject, offer)
        } | {case}
        result.essential_to = case.settings.uses[0]
        result.essential_cases = sum(runs_in(each, cell.mode) for each in wanted)
        return held_to(promise, offer.subjects[cell.subject].dtypes, case, result)

    def repro(self, case: Case, result: CellResult) -> Repro:
        """A standalone script for a cell that has been judged."""
        cell, budget = result.id, 0
        _, torch_script, problem = self._verdict(cell, case, None)
        if torch_script:
            return Repro(torch_script, fails=True)
        if problem and problem.check == "graph break":
            problem = replace(problem, sample=self._trial(cell, case, TrialKey(cell.mode), None).events.sample)
        if problem and problem.outcome in ("crash", "timeout") and case.settings.own_twin:
            self.run_trial(cell, case, TrialKey(cell.mode), alone=True, sample_file=(noted := self.new_path()))
            problem = replace(problem, sample=Sample(*json.loads(noted.read_text())) if noted.exists() else None)
        if case.settings.own_twin and not (problem and problem.sample):
            raise UsageError(f"no single sample of {cell} fails or is refused, so there is no call to show")
        if problem and problem.check in COMPILER_CHECKS and cell.mode != "eager":
            trial = self._trial(cell, case, TrialKey(cell.mode), None)
            allowed = functools.partial(graph_budget, cell.mode, case.settings)
            budget = trial.first_graphs if problem.round else self._with_trials(cell, case, None, allowed)
        facts, environment = self.setup.offer.subjects[cell.subject], self.setup.environment
        request = ReproRequest(case, result, problem, facts, environment, budget, self._isolation.timeout)
        return shortest_that_fails(self._launcher, request)

    def run_trial(
        self, cell: CellId, case: Case, key: TrialKey, alone: bool, asker: Connection | None = None, **request: Any
    ) -> Trial:
        """One trial, neither confirmed nor remembered. The keywords are fields of `TrialRequest`."""
        if key.control:
            key = key._replace(mode=self.setup.controls_mode(key.mode))
        self.setup.wait_for_mode(key.mode, cell.device)
        subject, folder = None if key.control else cell.subject, self.new_path()
        alone = alone or self._isolation.alone
        if alone and cell.device == "cpu":
            self._launcher.expect_many_forks(subject)
        request["promise"] = self.selection.promise(cell.subject, self.setup.offer)
        facts = self.setup.offer.subjects[subject] if subject else SubjectFacts()
        request["is_layer"] = facts.is_layer
        if key.mode == "inductor" and not alone and is_built_in(case.path):
            request["generated_code"] = self._once(("generated code", subject), self.new_path)
        with self._pools[cell.device].team(subject, case, key.mode, alone, facts.ranks) as team:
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
        if self._isolation.coverage and result.outcome not in ("not_run", "crash", "timeout"):
            # In a trial of its own, since Dynamo would compile the tracer's functions and so change the verdict.
            self.run_trial(cell, case, TrialKey(cell.mode, None, Purpose.MEASURE_COVERAGE), False, asker)
        if cell.mode != "eager" and (settings := self.setup.offer.subjects[cell.subject].settings):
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

    def _with_trials[T](self, cell: CellId, case: Case, asker: Connection | None, decide: Callable[[Trials], T]) -> T:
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
    # And these follow from the subject's fields alone.
    certain = ("ruled out", NEEDS_A_WEIGHT, *expected.get(key.purpose, ()))
    return any(not problem.check.startswith(certain) for problem in trial.problems)
