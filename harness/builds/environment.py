"""A candidate's environment: a virtual one of its own, laid over the one that torchconform runs in.

It holds the candidate and what that requires. Everything else (torchconform, the subject's packages, and
torch when another package is searched) is read from the running environment however it was installed there,
so it is the same for all candidates. Nothing is ever installed into the running environment.
"""

import importlib.metadata
import importlib.util
import json
import os
import shlex
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from uv import find_uv_bin

from torchconform.builds.index import without_password
from torchconform.reports.text import one_line

# Prints the installed version, and where each of the package's top-level modules would be imported from.
_INSPECT = """
import importlib.metadata, importlib.util, json, sys
package = importlib.metadata.distribution(sys.argv[1])
names = {file.parts[0] for file in package.files if file.parts[1:] == ("__init__.py",)}
names |= {file.stem for file in package.files if len(file.parts) == 1 and file.suffix == ".py"}
specs = [importlib.util.find_spec(name) for name in sorted(names & {sys.argv[1].replace("-", "_")} or names)]
print(json.dumps([package.version, [spec.origin for spec in specs if spec and spec.origin]]))
"""


class Unusable(Exception):
    """The candidate does not install, build or run, so it says nothing about the cell."""


@dataclass
class Environment:
    python: Path = Path(sys.executable)
    variables: Mapping[str, str] = field(default_factory=dict)
    # What was installed beside the candidate, as requirements by name.
    beside: Mapping[str, str] = field(default_factory=dict)

    def run(self, *arguments: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        return capture([self.python, *arguments], env={**os.environ, **self.variables}, timeout=timeout)


class Layer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.site_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))

    def create(self, search_first: Sequence[Path] = ()) -> None:
        """Imports look in the layer, then in `search_first`, then in the running environment."""
        run_uv("venv", "--no-project", "--python", sys.executable, str(self.folder), what="could not be set up")
        # addsitedir also reads the .pth files there, which is how editable installs are found.
        self.at_startup(
            "underneath",
            f"import sys; sys.path.extend({[str(folder) for folder in search_first]!a})",
            f"import site; list(map(site.addsitedir, {running_site_packages()!a}))",
        )
        # Without these, a `pip install` in a build command would find the pip of the running environment.
        # One that uv has made has no pip at all.
        pip = [str(self.python), "-m", "pip"] if importlib.util.find_spec("pip") else [find_uv_bin(), "pip"]
        for name in ("pip", "pip3"):
            script = self.python.with_name(name)
            script.write_text(f'#!/bin/sh\nexec {shlex.join(pip)} "$@"\n', "utf-8")
            script.chmod(0o755)

    def install(
        self, requirements: Sequence[str], index: str | None = None, own_torch: bool = False, is_resolved: bool = False
    ) -> None:
        # torchconform is on no index, so a package there of that name would be a stranger's.
        excluded = self.folder / "excluded.txt"
        excluded.write_text("torchconform\n" if own_torch else "torchconform\ntorch\n")
        # uv splits a plain path at its spaces.
        options = ["--python", str(self.python), "--excludes", excluded.as_uri(), *["--no-deps"] * is_resolved]
        if sys.dont_write_bytecode:
            # Every run would otherwise compile all of torch's Python again.
            options.append("--compile-bytecode")
        run_uv(
            "pip",
            "install",
            *options,
            *index_options(index),
            *requirements,
            what="did not install",
        )
        if own_torch and not (self.site_packages / "triton").exists() and not _needs_triton(self.site_packages):
            # torch imports any Triton that it finds, and the one underneath was made for another torch.
            self.at_startup("without_triton", "import sys; sys.modules['triton'] = None")

    def check_version(self, package: str, expected: str) -> None:
        """An installer's settings can replace the version, and a checkout on the path can hide it."""
        process = Environment(self.python).run("-c", _INSPECT, package)
        if process.returncode:
            raise Unusable(f"did not install: {last_line(process)}")
        version, origins = json.loads(process.stdout.splitlines()[-1])
        if version.lower() != expected:
            raise Unusable(f"did not install: {package} {version} was installed in its place")
        for origin in origins:
            if not Path(origin).resolve().is_relative_to(self.folder.resolve()):
                raise Unusable(f"is hidden by {origin}: run from another folder, and without it on PYTHONPATH")

    def at_startup(self, name: str, *lines: str) -> None:
        # Python reads .pth files in the order of their names, and those that a build installs must be first.
        (self.site_packages / f"zz_torchconform_{name}.pth").write_text("\n".join(lines) + "\n")

    def activated(self) -> dict[str, str]:
        return {
            "PATH": os.pathsep.join([str(self.python.parent), *os.get_exec_path()]),
            "VIRTUAL_ENV": str(self.folder),
            "UV_PYTHON": str(self.python),
            "UV_PROJECT_ENVIRONMENT": str(self.folder),
        }


def index_options(index: str | None) -> list[str]:
    """The given index comes first. By default uv would look no further for a version that it does not have."""
    return ["--index", index, "--index-strategy=unsafe-first-match"] if index else []


def running_site_packages() -> list[str]:
    return [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]


def capture(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=env,
        timeout=timeout,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )


def _needs_triton(site_packages: Path) -> bool:
    """If it does and has none of its own, the one underneath was found to be the right one."""
    torches = importlib.metadata.distributions(name="torch", path=[str(site_packages)])
    return any(requirement.startswith("triton") for torch in torches for requirement in torch.requires or ())


def last_line(process: subprocess.CompletedProcess[str]) -> str:
    lines = (process.stderr.strip() or process.stdout or "").strip().splitlines()
    return one_line(lines[-1].removeprefix("torchconform: ")) if lines else f"exit status {process.returncode}"


def run_uv(*arguments: str, what: str) -> None:
    process = capture([find_uv_bin(), "--quiet", "--color", "never", *arguments])
    if process.returncode:
        raise Unusable(f"{what}: {one_line(without_password(process.stderr), 500)}")
