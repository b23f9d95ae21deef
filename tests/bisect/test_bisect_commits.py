import inspect
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from bisect_fixtures import BROKEN, CELL, FAULTY, SOUND, Index, Repository, read_outcome, torchconform, write
from driving import block

from torchconform.bisect.commits import Commits
from torchconform.bisect.search import Search
from torchconform.builds import environment, store
from torchconform.cache import cache_folder
from torchconform.reports.errors import UsageError

PASS, WRONG = "OUTCOME = 'pass' ", "OUTCOME = 'wrong'"
INSTALL = """cp template.txt "$(python -c 'import site; print(site.getsitepackages()[0])')/tiny.py" """


def search(repository, good, bad, build=None):
    commits = Commits(repository.folder, good, bad, build, [])
    with store.search_folder(good, bad) as folder, commits.checked_out(folder):
        running = Search(commits, read_outcome, folder)
        return running.run(), running.seen


def history(repository, *sources, file="tiny.py"):
    return [repository.commit(f"commit {number}", {file: source}) for number, source in enumerate(sources)]


def state_of(repository):
    commands = (
        "status --porcelain",
        "diff HEAD",
        "bisect log",
        "for-each-ref",
        "worktree list",
        "stash list",
    )
    return [repository.git(*command.split()) for command in commands]


def test_an_edit_to_dispatch_alone_behind_a_merge_and_a_broken_commit(shared_kernels):
    """It runs under Inductor, whose graph caches would go on giving the good end's result."""
    repository = Repository()
    good = repository.commit("start", {"tiny.py": SOUND, ".gitignore": "__pycache__"})
    repository.git("switch", "-c", "side")
    culprit = repository.commit("scale the product", {"tiny.py": FAULTY})
    broken = repository.commit("break the import", {"tiny.py": BROKEN})
    repository.commit("mend the import", {"tiny.py": FAULTY})
    repository.git("switch", "main")
    repository.git("merge", "--no-ff", "side", "-m", "merge")
    repository.git("bisect", "start", "main")
    write("tiny.py", SOUND + "# uncommitted work")
    before = state_of(repository)
    done = torchconform("bisect", CELL._replace(mode="inductor"), "--git=.", "--good", good, "--bad=main")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"First bad: `{culprit[:12]} (scale the product)`"
    assert f"can't tell: `{broken[:12]}" in done.stdout
    assert state_of(repository) == before


def test_probe_under_git_bisect_run():
    repository = Repository()
    commits = history(repository, SOUND, BROKEN, FAULTY, FAULTY)
    repository.git("bisect", "start", commits[-1], commits[0])
    command = ["git", "bisect", "run", sys.executable, "-m", "torchconform", "bisect", str(CELL), "--probe"]
    subprocess.run([*command, "--fails-with=values of the result"], capture_output=True)
    log = repository.git("bisect", "log")
    assert f"git bisect skip {commits[1]}" in log
    assert f"git bisect bad {commits[2]}" in log
    assert torchconform("bisect", "not a cell", "--probe").returncode == 255


def test_a_long_history_keeps_the_bound():
    repository = Repository()
    commits = history(repository, *[PASS] * 11, *[WRONG] * 21)
    answer, seen = search(repository, commits[0], commits[-1])
    assert (answer.before, answer.suspects, answer.is_fix) == (commits[10], [commits[11]], False)
    assert len(seen) <= math.ceil(math.log2(len(commits))) + 2


def test_a_fix_and_a_range():
    repository = Repository()
    commits = history(repository, WRONG, WRONG, BROKEN, BROKEN, PASS, PASS)
    answer, _ = search(repository, commits[-1], commits[0])
    assert (answer.before, answer.suspects, answer.is_fix) == (commits[1], commits[2:5], True)


def test_a_merge_of_two_good_branches_can_be_the_cause():
    repository = Repository()
    code = "import a, b\nOUTCOME = 'wrong' if a.ON and b.ON else 'pass'"
    good = repository.commit("start", {"tiny.py": code, "a.py": "ON = 0", "b.py": "ON = 0"})
    repository.commit("a", {"a.py": "ON = 1"})
    repository.git("switch", "-c", "side", good)
    repository.commit("b", {"b.py": "ON = 1"})
    repository.git("merge", "main", "-m", "merge")
    merge = repository.git("rev-parse", "HEAD")
    assert search(repository, good, repository.commit("later"))[0].suspects == [merge]


@pytest.mark.parametrize(("at_fork", "is_fix"), [(PASS, False), (WRONG, True)])
def test_ends_on_different_branches(at_fork, is_fix):
    repository = Repository()
    (fork,) = history(repository, at_fork)
    bad = history(repository, WRONG, WRONG)
    repository.git("switch", "-c", "release", fork)
    good = history(repository, PASS, PASS)
    answer, _ = search(repository, good[-1], bad[-1])
    assert (answer.suspects, answer.is_fix) == ([(good if is_fix else bad)[0]], is_fix)


def test_an_editable_install_that_renames_its_folder_is_redirected(tmp_path, monkeypatch):
    repository = Repository("checkout")
    commits = history(repository, PASS, PASS, WRONG, WRONG, file="renamed/__init__.py")
    file = str(repository.folder / "renamed/__init__.py")
    finder = f"""
        import importlib.util, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "tiny":
                    return importlib.util.spec_from_file_location(name, {file!a})
        sys.meta_path.append(Finder)
    """
    write(tmp_path / "site" / "finder.py", finder)
    write(tmp_path / "site" / "finder.pth", "import finder")
    monkeypatch.setattr(environment, "running_site_packages", lambda: [str(tmp_path / "site")])
    assert search(repository, commits[0], commits[-1])[0].suspects == [commits[2]]


def test_untracked_files_are_held_still_and_tracked_ones_never_leak():
    repository = Repository()
    repository.commit("start", {"lib/__init__.py": ""})
    commits = history(repository, PASS, None, WRONG, file="lib/core.py")
    write("lib/generated.py", "")
    write("tiny.py", "import lib.generated\nfrom lib.core import OUTCOME")
    answer, seen = search(repository, commits[0], commits[-1])
    assert answer.suspects == commits[1:]
    assert seen[commits[1]].obstacle == "did not import"


def test_a_build_installs_into_the_candidates_environment_and_may_fail():
    repository = Repository("checkout")
    commits = history(repository, PASS, None, PASS, WRONG, WRONG, file="template.txt")
    build = INSTALL + """&& test "$(command -v pip)" = "$VIRTUAL_ENV/bin/pip" """
    assert search(repository, commits[0], commits[-1], build)[0].suspects == [commits[3]]
    with pytest.raises(UsageError, match=r"the good end.*did not build.*template\.txt"):
        search(repository, commits[1], commits[-1], build)


def test_what_a_build_installs_wins_over_the_sources_in_the_current_folder():
    repository = Repository()
    repository.commit("start", {"tiny.py": BROKEN})
    commits = history(repository, PASS, WRONG, WRONG, file="template.txt")
    assert search(repository, commits[0], commits[-1], INSTALL)[0].suspects == [commits[1]]


def test_ctrl_c_keeps_the_build_and_the_search_goes_on():
    repository = Repository("checkout")
    repository.commit("start", {".gitignore": "built"})
    commits = history(repository, PASS, PASS + "# stop", WRONG, WRONG)
    log = Path("builds.log").resolve()
    build = f"git rev-parse HEAD >> '{log}'; "
    build += f"if grep -q stop tiny.py && mkdir built; then kill -INT {os.getpid()}; fi"
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        search(repository, commits[0], commits[-1], build)
    signal.signal(signal.SIGINT, previous)
    assert search(repository, commits[0], commits[-1], build)[0].suspects == [commits[2]]
    assert [log.read_text().count(commit) for commit in (commits[0], commits[-1])] == [1, 1]
    assert len(repository.git("worktree", "list").splitlines()) == 1
    assert not list(cache_folder().glob("searches/[!.]*"))


@pytest.mark.parametrize(
    ("good", "message"), [("--all", "is not a commit"), ("HEAD", "are both"), ("other", "in common")]
)
def test_wrong_ends(good, message):
    repository = Repository()
    repository.commit("one")
    repository.git("branch", "other")
    repository.git("switch", "--orphan", "new")
    repository.commit("two")
    with pytest.raises(UsageError, match=message):
        search(repository, good, "HEAD")


@pytest.mark.parametrize("has_pip", [True, False])
def test_the_guides_build_script_installs_what_the_build_needs(monkeypatch, has_pip):
    index, repository = Index(), Repository("checkout")
    hook = """
        import zipfile

        def build_editable(folder, *arguments, **options):
            with zipfile.ZipFile(f"{folder}/tiny-1-py3-none-any.whl", "w") as wheel:
                wheel.write("template.txt", "tiny.py")
                wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n")
                wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
                wheel.writestr("tiny-1.dist-info/RECORD", "tiny.py,,\\n")
            return "tiny-1-py3-none-any.whl"
    """
    index.add("backend", "1.0", inspect.cleandoc(hook))
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, index.url)
    if not has_pip:
        monkeypatch.setitem(sys.modules, "pip", None)
    repository.commit("start", {"pyproject.toml": '[build-system]\nrequires = ["backend"]\nbuild-backend = "backend"'})
    commits = history(repository, PASS, WRONG, WRONG, file="template.txt")
    write("build.sh", block("# build.sh", "bisect.md"))
    assert search(repository, commits[0], commits[-1], f"sh '{Path.cwd()}/build.sh'")[0].suspects == [commits[1]]
