import functools
import http.server
import importlib.metadata
import threading
from pathlib import Path

import pytest
from bisect_fixtures import BROKEN, CELL, FAULTY, SOUND, SUBCLASS, Index, Repository, read_outcome, torchconform, write

from torchconform.bisect.builds import Builds, with_missing_packages
from torchconform.bisect.search import Search
from torchconform.bisect.summary import pytorch_commits
from torchconform.builds import store
from torchconform.builds.environment import Unusable
from torchconform.builds.index import candidates, list_builds
from torchconform.builds.resolving import Held
from torchconform.cache import cache_folder
from torchconform.cli.main import main
from torchconform.reports.errors import UsageError

WITH_A_HELPER = f"import helper\n{SUBCLASS}".replace("FACTOR", "helper.FACTOR")


def versions(index, good, bad, nightly=False):
    return [str(build.version) for build in candidates(list_builds("tiny", index.url), good, bad, nightly)]


def index_of(*names):
    index = Index()
    for name in names:
        index.add("tiny", name)
    return index


def environments():
    return sorted(path.name.rpartition("-")[0] for path in cache_folder().glob("environments/tiny*"))


def test_nightlies_with_gaps_and_a_broken_one():
    index = Index()
    for day, source in {1: SOUND, 2: SOUND, 5: BROKEN, 6: SOUND, 9: FAULTY, 12: FAULTY}.items():
        index.add("tiny", f"1.0.dev202603{day:02}", source, requires=["torch", "torchconform"])
    done = torchconform(
        "bisect", CELL, "--package=tiny", "--good=2026-03-01", "--bad=2026-03-11", "--index-url", index.folder
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "First bad: `tiny 1.0.dev20260309`"
    assert "- Before: `tiny 1.0.dev20260306` gives `pass`" in done.stdout
    assert "- can't tell: `tiny 1.0.dev20260305`" in done.stdout
    assert f"torchconform repro {CELL}" in done.stdout
    assert "<summary>Repro</summary>" in done.stdout
    assert "about 3 steps left" in done.stderr
    assert not any(importlib.metadata.distributions(name="tiny"))
    assert not list(cache_folder().glob("searches/[!.]*"))


def test_a_fix_is_found_past_a_build_that_does_not_install():
    index = Index()
    for version, outcome in {
        "1.0": "wrong",
        "1.1": "wrong",
        "1.2": "wrong",
        "1.3": "wrong",
        "1.9": "pass",
        "1.10": "pass",
    }.items():
        index.add("tiny", version, f"OUTCOME = {outcome!r}", requires=["absent"] * (version == "1.2"))
    builds = candidates(list_builds("tiny", index.url), "1.10", "1.0", nightly=False)
    search = Search(Builds(builds, Held([])), read_outcome, Path())
    answer = search.run()
    assert (answer.before, answer.suspects, answer.is_fix) == ("tiny 1.3", ["tiny 1.9"], True)
    assert "did not install" in search.seen["tiny 1.2"].obstacle
    assert "tiny-1.2" not in environments()


def test_releases_leave_out_prereleases_yanked_builds_and_other_accelerators():
    index = index_of(
        "1.0+cpu",
        "1.0+cu130",
        "1.1rc1+cpu",
        "1.1.dev20260101+cpu",
        "1.1+cpu",
        "1.1+cu130",
        "1.3+cpu",
        "1.3+cu130",
    )
    index.add("tiny", "1.2+cpu", attributes='data-yanked="bad"')
    assert versions(index, "1.0", "1.3") == ["1.0+cpu", "1.1+cpu", "1.3+cpu"]
    assert versions(index, "1.3+cu130", "1.0+cu130") == ["1.3+cu130", "1.1+cu130", "1.0+cu130"]


def test_a_day_without_a_build_widens_the_range():
    days = ["1.0.dev20260101", "1.0.dev20260104", "1.1.dev20260107", "1.1.dev20260110"]
    index = index_of(*days, "1.0")
    assert versions(index, "2026-01-05", "20260108", nightly=True) == days[1:]
    assert versions(index, "2026-01-05", "2026-01-03", nightly=True) == days[2::-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--good 1.0 --bad 1.5", "no tiny 1.5 for this Python and platform; nearest: 1.1.dev20260101, 2.0"),
        ("--good 1.0 --bad main", "neither a version nor a date"),
        ("--good 1.0 --bad 1.0.0", "are both tiny 1.0"),
        ("--good 2025-01-01 --bad 2025-01-09", "from 2026-01-01 to 2026-01-01 only"),
        ("--good 2025-01-01 --bad 2026-01-01", "so none for 2025-01-01"),
        ("--good 1.0", "give both --good and --bad"),
        ("--good 1.0 --bad 2.0 --build make", "--build does not go with a search over builds"),
        ("--good 1.0 --bad 2.0 --stages", "does not go with --stages"),
        ("--good 1.0 --bad 2.0 --with torch==2.0", "cannot replace torch"),
        ("--good 1.0 --bad 2.0 --cases nowhere.py", "does not exist"),
        ("--good 1.0 --bad 2.0 --package other", "lists no build of other"),
    ],
)
def test_a_wrong_call_gets_one_line_and_installs_nothing(arguments, message, capsys):
    index = index_of("1.0", "1.1.dev20260101", "2.0")
    assert main(["bisect", str(CELL), "--package=tiny", f"--index-url={index.url}", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not environments()


def test_an_index_over_http_and_its_password(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    index = index_of("1.0", "1.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=index.folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        assert list(map(str, list_builds("tiny", url))) == ["tiny 1.0", "tiny 1.1"]
        with pytest.raises(UsageError, match="404") as missing:
            list_builds("other", url)
        server.shutdown()
    with pytest.raises(UsageError, match="cannot read") as refused:
        list_builds("tiny", url)
    assert "hunter2" not in f"{missing.value}{refused.value}"


def test_an_installer_that_takes_another_version_is_caught(monkeypatch):
    index = index_of("1.0", "2.0")
    write("overrides.txt", "tiny==1.0")
    monkeypatch.setenv("UV_OVERRIDE", "overrides.txt")
    with (
        pytest.raises(Unusable, match=r"tiny 1\.0 was installed in its place"),
        store.environment_for(list_builds("tiny", index.url)[1], Held([])),
    ):
        pass


def test_a_checkout_that_hides_the_build_is_caught():
    (build,) = list_builds("tiny", index_of("1.0").url)
    with store.environment_for(build, Held([])):
        write("tiny/__init__.py", "")
    with pytest.raises(Unusable, match="is hidden by"), store.environment_for(build, Held([])):
        pass


def test_an_environment_is_reused_holds_the_extras_and_sees_torchconform():
    index = Index()
    index.add("tiny", "1.0")
    index.add("extra", "1.0")
    (build,) = list_builds("tiny", index.url)
    for is_reused in (False, True):
        with store.environment_for(build, Held(["extra"])) as environment:
            assert environment.run("-c", "import extra, tiny, torchconform.cli").returncode == 0
            assert environment.python.with_name("mark").exists() == is_reused
            environment.python.with_name("mark").touch()


def test_of_two_packages_with_dated_builds_only_the_one_that_changed_is_named():
    index = Index()
    for day in range(1, 7):
        index.add("tiny", f"1.0.dev2026030{day}", WITH_A_HELPER)
        index.add("helper", f"1.0.dev2026030{day}", f"FACTOR = {1 + (day >= 4)}")
    last_lines = {}
    for moved, held in (("tiny", "helper"), ("helper", "tiny")):
        options = [f"--package={moved}", f"--with={held}==1.0.dev20260301", f"--index-url={index.url}"]
        done = torchconform("bisect", CELL, "--good=2026-03-01", "--bad=2026-03-06", *options)
        last_lines[moved] = (done.stdout or done.stderr).splitlines()[-1]
    assert last_lines["helper"] == "First bad: `helper 1.0.dev20260304`"
    assert "do not differ" in last_lines["tiny"]


def test_an_extra_holds_still_while_the_index_moves_and_its_version_keys_the_environment():
    index = index_of("1.0", "2.0")
    index.add("extra", "1.0")
    first, second = list_builds("tiny", index.url)
    held, seen = Held(["extra"]), []
    for build, search in ((first, held), (second, held), (second, Held(["extra"]))):
        with store.environment_for(build, search) as environment:
            seen.append(environment.run("-c", "import importlib.metadata as m; print(m.version('extra'))").stdout)
        index.add("extra", f"{len(seen) + 1}.0")
    assert seen == ["1.0\n", "1.0\n", "3.0\n"]


def test_a_package_that_a_build_drags_along_is_named_too():
    index = Index()
    for version, factor in (("1.0", 1), ("2.0", 2)):
        index.add("tiny", version, WITH_A_HELPER, [f"helper=={version}"])
        index.add("helper", version, f"FACTOR = {factor}")
    done = torchconform("bisect", CELL, "--package=tiny", "--good=1.0", "--bad=2.0", f"--index-url={index.url}")
    assert (
        done.stdout.splitlines()[-1] == "First bad: `tiny 2.0`, with which `helper` changed too, and may be the cause"
    )


def test_a_subjects_package_is_added_only_when_nothing_else_brings_it(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name] * (name == "optimum-quanto"))
    subjects = ["nf4", "own:make", "quanto-int8", "torchao-nf4"]
    assert with_missing_packages([], subjects, "torch") == ["torchao"]
    assert with_missing_packages(["torchao==0.18"], subjects, "torch") == ["torchao==0.18"]
    assert with_missing_packages([], subjects, "torchao") == []


def test_the_least_recently_used_environment_goes_first_and_one_in_use_stays(monkeypatch):
    index = Index()
    for version in "123":
        index.add("tiny", version, "#" * 10**6)
    one, two, three = list_builds("tiny", index.url)
    monkeypatch.setenv(store.LIMIT_VARIABLE, "0.0025")
    for build in (one, two, one, three):
        with store.environment_for(build, Held([])):
            pass
    assert environments() == ["tiny-1", "tiny-3"]
    with store.environment_for(one, Held([])):
        assert main(["bisect", "--clear-cache"]) == 0
        assert environments() == ["tiny-1"]


def test_the_same_search_cannot_run_twice_at_once():
    with store.search_folder("a") as folder, store.search_folder("b"):
        with pytest.raises(UsageError, match="already running"), store.search_folder("a"):
            pass
        assert folder.exists()


def test_two_nightlies_give_the_range_of_commits_on_main():
    repository, on_main = Repository("pytorch"), ["a" * 40, "b" * 40]
    nightlies = [repository.commit(f"2026-03-01 nightly release ({commit})") for commit in on_main]
    repository.commit("a later one")
    assert "/compare/{}...{}".format(*on_main) in pytorch_commits(*nightlies, "pytorch")
    assert "/compare/{}...{}".format(*nightlies) in pytorch_commits(*nightlies, str(Path("absent").resolve()))
    assert "do not say" in pytorch_commits("Unknown", "Unknown", None)
