"""Releases or nightlies of one package as candidates."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from packaging.utils import canonicalize_name

from torchconform.bisect.environment import Environment
from torchconform.bisect.index import Build
from torchconform.bisect.search import Answer, Judge, narrow_list
from torchconform.bisect.store import environment_for
from torchconform.subjects import BUILT_IN


class Builds:
    slow_to_prepare = False
    hint = ""

    def __init__(self, good_to_bad: Sequence[Build], extras: Sequence[str]) -> None:
        self.good, self.bad = str(good_to_bad[0]), str(good_to_bad[-1])
        self._is_fix = good_to_bad[0].version > good_to_bad[-1].version
        self._builds = {str(build): build for build in sorted(good_to_bad, key=lambda build: build.version)}
        self._extras = extras

    def describe(self, name: str) -> str:
        return name

    def prepare(self, name: str) -> AbstractContextManager[Environment]:
        return environment_for(self._builds[name], self._extras)

    def narrow(self, judge: Judge) -> Answer:
        return narrow_list(list(self._builds), self._is_fix, judge)


def missing_packages(subjects: Iterable[str], searched: str) -> list[str]:
    """What built-in subjects need and the running environment lacks."""
    needed = {BUILT_IN[subject].package for subject in subjects if subject in BUILT_IN}
    return sorted(
        package
        for package in needed
        if package
        and canonicalize_name(package) != searched
        and not any(importlib.metadata.distributions(name=package))
    )
