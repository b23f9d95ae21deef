"""The builds of a package that an index lists, and the two ends among them."""

import logging
import os
import re
from dataclasses import dataclass
from datetime import date, datetime
from logging.handlers import BufferingHandler
from pathlib import Path
from urllib.parse import urlsplit

from packaging.version import InvalidVersion, Version
from unearth import PackageFinder

from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line

PYTORCH_NIGHTLIES = "https://download.pytorch.org/whl/nightly/cpu"
NIGHTLY_INDEX_VARIABLE = "TORCHCONFORM_NIGHTLY_INDEX"


@dataclass(frozen=True)
class Build:
    package: str
    version: Version
    # None is the installer's default index.
    index: str | None
    # The file's address and hash, which tell a rebuilt wheel from the one that it replaced.
    origin: str
    yanked: bool = False

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    @property
    def day(self) -> date | None:
        return _parse_day(str(self.version.dev))


def choose_index(given: str | None, nightly: bool) -> str | None:
    if nightly:
        given = given or os.environ.get(NIGHTLY_INDEX_VARIABLE) or PYTORCH_NIGHTLIES
    else:
        given = given or os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    if given and "://" not in given:
        return Path(given).resolve().as_uri()
    return given or None


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def list_builds(package: str, index: str | None) -> list[Build]:
    """Those that this Python can install, oldest first."""
    # unearth logs an error status and goes on. It belongs in our one line instead.
    complaints = BufferingHandler(capacity=100)
    complaints.setLevel(logging.WARNING)
    logging.getLogger("unearth").addHandler(complaints)
    where = without_password(index or "the default index")
    try:
        address = urlsplit(index or "")
        # Whoever names a plain http index means to use it, as uv assumes too.
        trusted = [address.netloc.rpartition("@")[2]] if address.scheme == "http" else []
        finder = PackageFinder(index_urls=[index] if index else [], trusted_hosts=trusted)
        found = list(finder.find_all_packages(package, allow_yanked=True))
    except Exception as error:  # Which errors there are depends on unearth's choice of HTTP client.
        raise UsageError(f"cannot read {where}: {one_line(without_password(str(error)))}") from error
    finally:
        logging.getLogger("unearth").removeHandler(complaints)
    # The best file of each version comes first.
    builds = {
        Version(file.version): Build(
            package, Version(file.version), index, f"{file.link.url} {file.link.hashes}", file.link.is_yanked
        )
        for file in reversed(found)
        if file.version
    }
    if not builds:
        why = f": {one_line(without_password(complaints.buffer[0].getMessage()))}" if complaints.buffer else ""
        raise UsageError(f"{where} lists no build of {package} for this Python and platform{why}")
    return [builds[version] for version in sorted(builds)]


def is_nightly(end: str) -> bool:
    return ".dev" in end or _parse_day(end) is not None


def newest_nightly(builds: list[Build]) -> Build:
    nightlies = [build for build in builds if build.version.is_devrelease and not build.yanked]
    if not nightlies:
        raise UsageError(
            f"the index lists no nightly of {builds[-1].package}, only releases up to {builds[-1].version}"
        )
    return nightlies[-1]


def candidates(builds: list[Build], good: str, bad: str, nightly: bool) -> list[Build]:
    """The builds from the good end to the bad one: backwards in time, when the search is for a fix."""
    ends = _find(builds, good, other=bad), _find(builds, bad, other=good)
    oldest, newest = sorted(ends, key=lambda build: build.version)
    if oldest == newest:
        raise UsageError(f"--good and --bad are both {oldest}")
    # An index may hold each version for several accelerators, and a search must not move between them.
    flavours = {oldest.version.local, newest.version.local}
    between = {
        build.version.public: build
        for build in builds
        if Version(oldest.version.public) < Version(build.version.public) < Version(newest.version.public)
        and (build.version.is_devrelease if nightly else not build.version.is_prerelease)
        and build.version.local in flavours
        and not build.yanked
    }
    ordered = [oldest, *between.values(), newest]
    return ordered if ends[0] == oldest else ordered[::-1]


def _find(builds: list[Build], end: str, other: str) -> Build:
    if day := _parse_day(end):
        other_day = _parse_day(other) or _parse_day(other.partition(".dev")[2].partition("+")[0])
        return _find_day(builds, day, is_older_end=other_day is None or day < other_day)
    try:
        version = Version(end)
    except InvalidVersion:
        raise UsageError(f"{end!r} is neither a version nor a date; for commits, add --git DIR") from None
    matches = [build for build in builds if Version(build.version.public) == Version(version.public)]
    if matches:
        return max(matches, key=lambda build: (build.version == version, build.version.local == "cpu"))
    before = [str(build.version) for build in builds if build.version < version]
    after = [str(build.version) for build in builds if build.version > version]
    nearest = ", ".join(before[-1:] + after[:1])
    raise UsageError(f"the index has no {builds[0].package} {end} for this Python and platform; nearest: {nearest}")


def _find_day(builds: list[Build], day: date, is_older_end: bool) -> Build:
    """A day without a build widens the range, so that the change stays inside it."""
    days = sorted({build.day for build in builds if build.day})
    if not days:
        raise UsageError(f"the index lists no dated nightly of {builds[0].package}")
    if not days[0] <= day <= days[-1]:
        raise UsageError(f"the index has nightlies from {days[0]} to {days[-1]} only, and so none for {day}")
    chosen = (
        max(known for known in days if known <= day) if is_older_end else min(known for known in days if known >= day)
    )
    on_that_day = [build for build in reversed(builds) if build.day == chosen]
    return max(on_that_day, key=lambda build: build.version.local == "cpu")


def _parse_day(text: str) -> date | None:
    if not re.fullmatch(r"\d{8}|\d{4}-\d\d-\d\d", text):
        return None
    try:
        return datetime.strptime(text.replace("-", ""), "%Y%m%d").date()
    except ValueError:
        return None
