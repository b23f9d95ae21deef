"""Choosing the versions to install beside a build, so that one package moves and all others hold still."""

import importlib.metadata
import re
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from torchconform.builds.environment import Unusable, index_options, run_uv
from torchconform.builds.index import Build

# A requirement as uv writes it, by the name of its package.
Pins = dict[str, str]


class Held:
    """The versions that a search keeps to: the running environment's, and any other's from when it was first needed."""

    def __init__(self, extras: Sequence[str], file: Path | None = None) -> None:
        """`file` keeps them for a search that is resumed."""
        self._extras, self._file = extras, file
        self._running: Pins = {}
        # What is on no index, such as an editable install, cannot be resolved, and is never replaced.
        self._own = {"torchconform"}
        for distribution in reversed(list(importlib.metadata.distributions())):
            if distribution.name:
                name = canonicalize_name(distribution.name)
                self._running[name] = f"{name}=={distribution.version}"
                self._own.update([name] if distribution.read_text("direct_url.json") else [])
        self._added = _parse(file.read_text()) if file and file.exists() else {}

    def resolve(self, build: Build) -> Pins:
        """What to install: the build, and what it or the extras need that the running environment lacks."""
        asked_for = {canonicalize_name(re.split(r"[^\w.-]", extra)[0]) for extra in self._extras}
        left_out = ({"torch", *self._own} - asked_for) - {build.package}
        if self._extras and not self._added:
            # A nightly index has the day's build of other libraries too. Those are taken only when asked for.
            with suppress(Unusable):
                self._added = self._compile(self._extras, left_out | {build.package}, build, "--prerelease=explicit")
        pins = self._compile([f"{build.package}=={build.version}", *self._extras], left_out, build)
        self._added = {name: pin for name, pin in pins.items() if name != build.package} | self._added
        if self._file:
            self._file.write_text("\n".join(self._added.values()))
        return {name: pin for name, pin in pins.items() if name == build.package or pin != self._running.get(name)}

    def _compile(self, requirements: Sequence[str], left_out: set[str], build: Build, *options: str) -> Pins:
        with tempfile.TemporaryDirectory() as name:
            wanted, excluded, output = (Path(name, f"{part}.txt") for part in ("wanted", "excluded", "output"))
            wanted.write_text("\n".join(requirements), "utf-8")
            excluded.write_text("\n".join(sorted(left_out)))
            # uv keeps the versions that its output file already has, unless a requirement rules one out.
            preferred = {name: pin for name, pin in (self._running | self._added).items() if name != build.package}
            output.write_text("\n".join(preferred.values()), "utf-8")
            # uv splits a plain path at its spaces.
            files = [str(wanted), f"--output-file={output}", f"--excludes={excluded.as_uri()}"]
            run_uv(
                "pip",
                "compile",
                *files,
                f"--python={sys.executable}",
                "--no-header",
                "--no-annotate",
                *index_options(build.index),
                *options,
                what="did not install",
            )
            return _parse(output.read_text("utf-8"))


def _parse(text: str) -> Pins:
    lines = [line.strip() for line in text.splitlines() if line[:1].isalnum()]
    return {canonicalize_name(re.split(r"[^\w.-]", line)[0]): line for line in lines}
