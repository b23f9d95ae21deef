"""The processes that run a trial together: one for each rank."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

from torchconform.engine.launcher import Launcher
from torchconform.engine.messages import TrialRequest
from torchconform.engine.process import ANOTHER_RANK, GRACE_SECONDS, TIMED_OUT, Died, Process, circumstances
from torchconform.verdict.records import Problem, Trial

# PyTorch keeps a little of each compile, so a process is replaced now and then.
_MOST_TRIALS = 500


class Abandoned(Exception):
    """Whoever asked for the cell has stopped waiting, as when pytest-timeout fires."""


class Team:
    def __init__(self, processes: list[Process]) -> None:
        self.processes = processes
        self.trials = 0
        self.reusable = True

    @classmethod
    def start(cls, launcher: Launcher, subject: str | None, device: str, ranks: int, mode: str = "eager") -> Team:
        store, team = launcher.new_path(), cls([])

        def join(rank: int, process: Process) -> None:
            launcher.ask_user_code(process, "joining the ranks").join_ranks(rank, ranks, store)

        try:
            for _ in range(ranks):
                team.processes.append(launcher.new_process(subject, device, mode))
            if ranks > 1:
                team.on_each_rank(join)
        except BaseException:
            team.close()
            raise
        return team

    def on_each_rank[T](self, ask: Callable[[int, Process], T]) -> list[T]:
        """All at once, since each may wait for the others."""
        with ThreadPoolExecutor(len(self.processes)) as threads:
            return list(threads.map(ask, range(len(self.processes)), self.processes))

    def run(self, request: TrialRequest, timeout: float, asker: Connection | None) -> Trial:
        """A crash or a hang is a trial's record too. `asker` becomes readable when it is closed."""
        self.trials, self.reusable = self.trials + 1, False
        with contextlib.ExitStack() as busy:
            for process in self.processes:
                busy.enter_context(process.lock)
                process.send("run_trial", (request,), timeout)
            try:
                answers = self._answers(timeout, asker)
            except Died as died:
                cause = TIMED_OUT if died.outcome == "timeout" else f"T{str(died)[1:]}{circumstances(died.output)}"
                problem = Problem(died.outcome, died.outcome, str(died), cause=cause, traceback=died.output)
                return Trial([problem], alone=self.trials == 1)
        trials = [trial for trial, _ in answers]
        for trial in filter(lambda trial: trial.problems, trials):
            trial.output = "".join(process.last_words() for process in self.processes)
        # After an exception, ranks may be at different collectives.
        in_step = len(self.processes) == 1 or all(trial.finished for trial in trials)
        self.reusable = in_step and all(works for _, works in answers) and self.trials < _MOST_TRIALS
        # The rank that stopped first has the cause. The others only lost their peer.
        return next((t for t in trials if not t.finished), None) or max(trials, key=lambda t: len(t.problems))

    def close(self) -> None:
        for process in self.processes:
            process.stop()

    def _answers(self, timeout: float, asker: Connection | None) -> list[tuple[Trial, bool]]:
        """In the order of finishing."""
        running: dict[Any, Process] = {process.connection: process for process in self.processes}
        deadline, answers = time.monotonic() + timeout, list[tuple[Trial, bool]]()
        while running:
            # A rank that has failed leaves the others waiting in a collective.
            given_up = any(not trial.finished for trial, _ in answers)
            patience = GRACE_SECONDS if given_up else max(0, deadline - time.monotonic())
            ready = wait([*running, *filter(None, [asker])], patience)
            if asker in ready:
                raise Abandoned
            if given_up and not ready:
                break
            try:
                answers.append(running.pop((ready or list(running))[0]).receive(timeout, already_waited=timeout))
            except Died as died:
                # The first rank to be noticed is often only waiting for the one that is at fault.
                died.output += "".join(ANOTHER_RANK + other.stack() for other in running.values())
                raise
        return answers
