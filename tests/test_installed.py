"""The guide's example, with torchconform installed from a wheel and from a git URL, outside the checkout."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from driving import block
from uv import find_uv_bin

from torchconform.reports.storage import load_results

ROOT = Path(__file__).parent.parent


def call(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module", params=["wheel", "git"])
def scripts(request, tmp_path_factory):
    """The bin folder of a new environment. It borrows the dependencies of this one, but not its torchconform."""
    folder = tmp_path_factory.mktemp(request.param)
    source, environment = folder / "source", folder / "environment"
    for name in ("cases", "harness", "nf4", "reports"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    uv = [find_uv_bin(), "--offline", "--no-cache"]
    call(*uv, "venv", "--python", sys.executable, environment, cwd=folder).check_returncode()
    (site,) = environment.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if request.param == "wheel":
        call(*uv, "build", "--no-build-isolation", "--python", sys.executable, cwd=source).check_returncode()
        (target,) = source.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
            call("git", *identity, *arguments, cwd=source).check_returncode()
        target = f"git+{source.as_uri()}"
    install = ["pip", "install", "--no-deps", "--no-build-isolation", "--python", environment, target]
    call(uv[0], "--no-cache", *install, "--no-index", cwd=folder).check_returncode()
    assert (site / "torchconform" / "py.typed").exists()
    shutil.rmtree(source)
    return environment / "bin"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mymodule.py").write_text(block("# mymodule.py"))
    return tmp_path


@pytest.mark.parametrize("scripts", ["wheel"], indirect=True)
def test_the_example_fails_as_the_guide_says(scripts, folder):
    _, *arguments = shlex.split(block("torchconform run"))
    assert call(scripts / "torchconform", *arguments, "--dtype=float32", cwd=folder).returncode == 1
    cells = {str(cell.id): cell for cell in load_results(folder / "conformance-report").cells}
    assert {cell.case.partition(".")[0] for cell in cells.values() if cell.failed} == {"write"}
    shown = block("WRONG")
    assert f"Cause: {cells[shown.split()[1]].title}\n" in shown
    assert len({cell.cause for cell in cells.values() if cell.outcome == "wrong"}) == 1
    assert "from mymodule import" in call(scripts / "torchconform", "repro", shown.split()[1], cwd=folder).stdout
    fallback = "        return func(*tree_map_only("
    (folder / "mymodule.py").write_text(block("# mymodule.py").replace(fallback, block("        if func._") + fallback))
    assert call(scripts / "torchconform", *arguments, "--dtype=float32", cwd=folder).returncode == 0


def test_the_guides_suite_runs_its_own_case_and_ours(scripts, folder):
    (folder / "pyproject.toml").write_text(block("[tool.pytest"))
    (folder / "tests").mkdir()
    (folder / "tests" / "gated.py").write_text(block("# gated.py"))
    few = ["--case=gated", "--case=linear.plain", "--mode=aot_eager", "--dtype=float32", "--device=cpu"]
    done = call(scripts / "python", "-m", "pytest", *few, cwd=folder)
    assert "2 passed" in done.stdout, done.stdout
