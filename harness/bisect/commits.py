"""The commits of a git repository as candidates, checked out in a worktree of their own."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torchconform.bisect import redirect
from torchconform.bisect.git import git, try_git, variables
from torchconform.bisect.search import Answer, Judge
from torchconform.builds.environment import Environment, Layer, Unusable
from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line


class Commits:
    def __init__(self, repository: Path, good: str, bad: str, build: str | None, extras: Sequence[str]) -> None:
        self.repository = Path(git(repository, "rev-parse", "--show-toplevel")).resolve()
        self.good, self.bad = self._resolve(good), self._resolve(bad)
        if self.good == self.bad:
            raise UsageError(f"--good and --bad are both {self.describe(self.good)}")
        self._fork = try_git(self.repository, "merge-base", self.good, self.bad).stdout.strip()
        if not self._fork:
            raise UsageError(f"{good} and {bad} have no commit in common; if the clone is shallow, deepen it")
        self.slow_to_prepare = build is not None
        self.hint = "" if build else "; code that runs only once it is built or installed needs --build"
        self._build = build
        self._extras = extras

    @contextmanager
    def checked_out(self, folder: Path) -> Iterator[None]:
        """A worktree has its own HEAD, index and bisect state, so the user's are never touched."""
        self._folder, self._worktree = folder, folder / "worktree"
        if not (self._worktree / ".git").exists():
            shutil.rmtree(self._worktree, ignore_errors=True)
            git(
                self.repository,
                "worktree",
                "add",
                "--force",
                "--no-checkout",
                "--detach",
                str(self._worktree),
                self.bad,
            )
        keep = False
        try:
            yield
        except KeyboardInterrupt:
            # What has been built so far may be hours of work.
            keep = self.slow_to_prepare
            raise
        finally:
            if not keep:
                try_git(self.repository, "worktree", "remove", "--force", str(self._worktree))

    def describe(self, name: str) -> str:
        subject = git(self.repository, "show", "--no-patch", "--no-show-signature", "--format=%s", name)
        return f"{name[:12]} ({one_line(subject, 80)})"

    @contextmanager
    def prepare(self, name: str) -> Iterator[Environment]:
        git(self._worktree, "checkout", "--quiet", "--force", "--detach", "--no-recurse-submodules", name)
        # Ignored files stay, so that a build can be incremental.
        git(self._worktree, "clean", "-d", "--force", "--quiet")
        # Python trusts bytecode whose source has the same size and the same time, to the second.
        for stale in list(self._worktree.rglob("__pycache__")):
            shutil.rmtree(stale, ignore_errors=True)
        layer = self._new_layer()
        if self._build:
            self._run_build(self._build, layer)
        self._redirect_imports(layer)
        kernels = self._folder / "kernels"
        shutil.rmtree(kernels, ignore_errors=True)
        # Kernels are cached by their source, which does not cover the headers of a rebuilt PyTorch.
        is_pytorch = (self._worktree / "torch" / "csrc").exists()
        yield Environment(layer.python, {"TORCHCONFORM_CACHE": str(kernels)} if is_pytorch else {})

    def narrow(self, judge: Judge) -> Answer:
        """Git chooses each commit. The older behaviour is always what it calls good, as it requires."""
        remaining = int(git(self.repository, "rev-list", "--count", f"{self.good}...{self.bad}"))
        # Where the ends are on different branches, their fork tells which of the two has the change.
        at_fork = judge(self._fork, remaining)
        if at_fork == "can't tell":
            raise UsageError(f"the ends branch off at {self.describe(self._fork)}, which cannot be judged")
        is_fix = at_fork == "bad"
        changed, unchanged, skipped = self.good if is_fix else self.bad, [self._fork], set()
        try_git(self._worktree, "bisect", "reset", "HEAD")
        git(self._worktree, "bisect", "start", "--no-checkout", changed, self._fork, "--")
        while True:
            suspects = git(self._worktree, "rev-list", "--topo-order", changed, "--not", *unchanged, "--").split()
            untried = [commit for commit in suspects[1:] if commit not in skipped]
            if not untried:
                return Answer(self._nearest(unchanged, suspects[-1]), suspects[::-1], is_fix)
            commit = git(self._worktree, "rev-parse", "BISECT_HEAD")
            if commit not in untried:
                raise UsageError(f"git bisect offered {commit}, which is outside the search")
            verdict = judge(commit, len(untried) + 1)
            if verdict == "can't tell":
                skipped.add(commit)
                term = "skip"
            elif verdict == at_fork:
                unchanged.append(commit)
                term = "good"
            else:
                changed, term = commit, "bad"
            # This exits with an error status when only skipped commits are left.
            try_git(self._worktree, "bisect", term, commit)

    def _nearest(self, unchanged: Sequence[str], suspect: str) -> str:
        parents = git(self.repository, "rev-parse", f"{suspect}^@").split()
        return next((commit for commit in parents if commit in unchanged), unchanged[-1])

    def _resolve(self, revision: str) -> str:
        process = try_git(self.repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        if process.returncode:
            raise UsageError(f"{revision!r} is not a commit in {self.repository}")
        return process.stdout.strip()

    def _new_layer(self) -> Layer:
        layer = Layer(self._folder / "environment")
        shutil.rmtree(layer.folder, ignore_errors=True)
        layer.create(search_first=[self._worktree / "src", self._worktree])
        if self._extras:
            layer.install(self._extras)
        return layer

    def _run_build(self, command: str, layer: Layer) -> None:
        log = self._folder / "build.log"
        with log.open("wb") as file:
            status = subprocess.run(
                command,
                shell=True,
                cwd=self._worktree,
                env=variables() | layer.activated(),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            ).returncode
        if status:
            ending = " ".join(log.read_text("utf-8", "replace").strip().splitlines()[-3:])
            raise Unusable(f"did not build (exit status {status}): {one_line(ending)}")

    def _redirect_imports(self, layer: Layer) -> None:
        files = git(self.repository, "ls-files", "-z", "--recurse-submodules", "--", "*.py").split("\0")
        settings = {"checkout": str(self.repository), "worktree": str(self._worktree), "tracked": files}
        module = layer.site_packages / "_torchconform_redirect.py"
        shutil.copyfile(redirect.__file__, module)
        module.with_suffix(".json").write_text(json.dumps(settings))
        layer.at_startup("worktree", f"import {module.stem}; {module.stem}.install()")
