"""Releases or nightlies of one package as candidates."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchconform.bisect.search import Answer, Judge, narrow_list
from torchconform.builds.environment import Environment
from torchconform.builds.index import Build
from torchconform.builds.resolving import Held
from torchconform.builds.store import environment_for
from torchconform.published import BUILT_IN


class Builds:
    slow_to_prepare = False
    hint = ""

    def __init__(self, good_to_bad: Sequence[Build], held: Held) -> None:
        self.good, self.bad = str(good_to_bad[0]), str(good_to_bad[-1])
        self._is_fix = good_to_bad[0].version > good_to_bad[-1].version
        self._builds = {str(build): build for build in sorted(good_to_bad, key=lambda build: build.version)}
        self._held = held

    def describe(self, name: str) -> str:
        return name

    def prepare(self, name: str) -> AbstractContextManager[Environment]:
        return environment_for(self._builds[name], self._held)

    def narrow(self, judge: Judge) -> Answer:
        return narrow_list(list(self._builds), self._is_fix, judge)


def with_missing_packages(extras: Sequence[str], subjects: Iterable[str], searched: str) -> list[str]:
    """The extras, and what built-in subjects need that neither they nor the running environment provide."""
    provided = {searched, *(canonicalize_name(Requirement(extra).name) for extra in extras)}
    needed = {BUILT_IN[subject].package or searched for subject in subjects if subject in BUILT_IN}
    missing = [name for name in needed - provided if not any(importlib.metadata.distributions(name=name))]
    return [*extras, *sorted(missing)]
