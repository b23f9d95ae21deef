"""Keeping teams of workers between trials, and bounding their number."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torchconform.engine.launcher import Launcher
from torchconform.engine.team import Team
from torchconform.plan.catalog import Case, is_built_in

# Each has a CUDA context of several hundred megabytes.
TEAMS_PER_GPU = 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Kind(NamedTuple):
    """Trials of one kind may share a team."""

    # None for the controls.
    subject: str | None
    ranks: int
    # The folder of a user's cases, whose imports must not reach the other cases.
    own_cases: Path | None


class Pool:
    """The teams of one device."""

    def __init__(self, launcher: Launcher, device: str) -> None:
        self._launcher, self._device = launcher, device
        # Each core may be running a subject's team, and have the controls' team and a pair of ranks waiting.
        self._room = TEAMS_PER_GPU if device == "cuda" else 4 * cores()
        self._idle: list[tuple[Kind, Team]] = []
        self._changed = threading.Condition()

    @contextmanager
    def team(self, subject: str | None, case: Case, mode: str, alone: bool, subjects_ranks: int = 1) -> Iterator[Team]:
        """With `alone`, a team that has run nothing, and will run nothing else."""
        kind = Kind(
            subject, max(case.settings.ranks, subjects_ranks), None if is_built_in(case.path) else case.path.parent
        )
        team, keep = self._take(None if alone else kind), False
        try:
            team = team or Team.start(self._launcher, subject, self._device, kind.ranks, mode)
            for process in team.processes:
                self._launcher.warm_up(process, mode)
                self._launcher.load_cases(process, case.path)
            yield team
            keep = team.reusable and not alone
        finally:
            if team and not keep:
                team.close()
            with self._changed:
                if team and keep:
                    self._idle.append((kind, team))
                else:
                    self._room += 1
                self._changed.notify_all()

    def _take(self, kind: Kind | None) -> Team | None:
        """An idle team of that kind. Otherwise None, once there is room for a new one."""
        with self._changed:
            self._changed.wait_for(lambda: self._room or self._idle)
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == kind:
                    return self._idle.pop(index)[1]
            if self._room:
                self._room -= 1
                return None
            _, unused_longest = self._idle.pop(0)
        unused_longest.close()
        return None
