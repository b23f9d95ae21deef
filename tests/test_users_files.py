"""No file of the user's is replaced or removed."""

import os
import shutil
from pathlib import Path

import pytest
from driving import ONE_CELL, torchconform, write

from torchconform.builds import store
from torchconform.cli.main import main
from torchconform.reports.files import is_ours

RELEASED = Path(__file__).parent / "reports" / "released"
RUN = RELEASED / "run"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["run"], "index.html"),
        (["run"], "results.json"),
        (["explore"], "index.html"),
        (["report", RUN], "index.html"),
        (["report", RUN], "results.json"),
        (["diff", RUN, RUN], "index.html"),
        (["diff", RUN, RUN], "summary.md"),
        (["history", RUN], "index.html"),
        (["nightly"], "summary.md"),
        (["nightly"], "regressions.md"),
        (["nightly"], "history/index.html"),
        (["nightly"], "explore/nf4/results.json"),
    ],
)
def test_a_report_refuses_a_file_that_it_did_not_write(tmp_path, capsys, command, name):
    theirs = write(tmp_path / name, '{"format": 1}' if name.endswith("json") else "## About torchconform\n")
    before = theirs.read_text()
    assert main([*map(str, command), f"--report={tmp_path}"]) == 2
    assert f"did not write {theirs}" in capsys.readouterr().err
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [theirs]
    assert theirs.read_text() == before


def test_the_reports_of_the_first_release_count_as_ours(tmp_path):
    files = list(RELEASED.glob("*/*"))
    assert len(files) == 5
    assert all(map(is_ours, files))
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    for _ in range(2):
        assert main(["report", str(RUN), f"--report={tmp_path / 'run'}"]) == 0
        assert main(["diff", str(RUN), str(RUN), f"--report={tmp_path / 'diff'}"]) == 0


def test_only_our_own_kernels_are_evicted(tmp_path):
    kernels = tmp_path / "kernels"
    for index in range(12):
        os.utime(write(kernels / f"mine{index}" / "kernel.cu", "").parent, (0, 0))
        write(kernels / f"ours{index}" / "kernel.so", "")
        os.utime(write(kernels / f".ours{index}.made-by-torchconform", ""), (index, index))
    assert torchconform("run", *ONE_CELL, cwd=tmp_path, TORCHCONFORM_CACHE=str(tmp_path)).returncode == 0
    assert len(list(kernels.glob("mine*/kernel.cu"))) == 12
    assert {folder.name for folder in kernels.glob("ours*")} == {f"ours{index}" for index in range(5, 12)}


def test_clearing_the_cache_leaves_the_users_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCONFORM_CACHE", str(tmp_path))
    theirs = [write(tmp_path / name / "mine" / "notes.txt", "kept") for name in ("environments", "searches")]
    assert store.clear() == 0
    assert all(file.exists() for file in theirs)
