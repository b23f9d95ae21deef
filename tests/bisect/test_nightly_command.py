import importlib.util
from datetime import date
from pathlib import Path

import pytest
from bisect_fixtures import BROKEN, SOUND, Index, result, torchconform, write

from torchconform import nightly
from torchconform.cli.main import main
from torchconform.reports.format.results import Results
from torchconform.reports.storage import load_results

REPORT, HISTORY = Path("conformance-report"), Path("conformance-history")

# A wheel that is the running torch under another version, so that no large one has to be built.
RENAMED_TORCH = """
__file__ = {origin!r}
__path__ = [__file__.removesuffix("/__init__.py")]
exec(compile(open(__file__, "rb").read(), __file__, "exec"))
__version__ = type(__version__)({version!r})
"""
CASES = """
    import pathlib, torch

    def on_the_second_night(cell):
        "The controls are spared, so that the subject gets the blame."
        return type(cell.subclass(256, 128)).__name__ == "Tiny" and "0302" in torch.__version__

    def test_steady(cell):
        assert cell.subclass(256, 128).dim() == 2

    def test_regresses(cell):
        assert not on_the_second_night(cell)

    def test_flakes(cell):
        marker = pathlib.Path("failed once")
        if on_the_second_night(cell) and not marker.exists():
            marker.touch()
            raise RuntimeError("only once")
        test_steady(cell)
"""


def add_torch(index, version):
    index.add(
        "torch",
        version,
        RENAMED_TORCH.format(origin=importlib.util.find_spec("torch").origin, version=version),
    )


def test_two_nights_show_a_regression_and_a_flake_and_a_broken_night_shows_neither():
    write("tiny.py", SOUND)
    write("own.py", CASES)
    index = Index()
    index.add("torch", "9.0.0", BROKEN)
    night = ["nightly", "--index-url", index.url, "--subject=tiny:make", "--cases=own.py", "--case=own"]
    night += ["--mode=eager", "--dtype=float32", "-n0", "--explore=0"]

    add_torch(index, "2.99.0.dev20260301+cpu")
    first = torchconform(*night)
    assert first.returncode == 0, first.stdout + first.stderr
    assert "first run" in (REPORT / "summary.md").read_text()

    add_torch(index, "2.99.0.dev20260302+cpu")
    assert torchconform(*night).returncode == 1
    regressions = (REPORT / "regressions.md").read_text()
    assert "## 1 regression in 1 cell" in regressions
    assert "own.regresses/float32/cpu/eager --good 2.99.0.dev20260301 --bad 2.99.0.dev20260302" in regressions
    assert f"--nightly --cases=own.py --index-url={index.url}\n" in regressions
    cells = {cell.case: (cell.outcome, cell.flaky) for cell in load_results(REPORT).cells}
    assert cells == {
        "own.steady": ("pass", False),
        "own.regresses": ("wrong", False),
        "own.flakes": ("pass", True),
    }
    assert all((REPORT / page / "index.html").exists() for page in (".", "diff", "history"))

    index.add("torch", "2.99.0.dev20260303+cpu", BROKEN)
    third = torchconform(*night)
    assert third.returncode == 2
    assert "torch 2.99.0.dev20260303+cpu did not run: torch does not import" in third.stderr
    assert "torch does not import" in (REPORT / "summary.md").read_text()
    assert not load_results(REPORT).cells
    assert not (REPORT / "regressions.md").exists()
    assert not (REPORT / "diff" / "index.html").exists()
    assert len(list(HISTORY.iterdir())) == 2


@pytest.mark.parametrize(
    ("version", "requires", "message"),
    [("2.99.0", [], "lists no nightly of torch"), ("2.99.0.dev20260301", ["absent"], "did not install")],
)
def test_a_night_without_a_nightly_says_so(version, requires, message, monkeypatch):
    index = Index()
    index.add("torch", version, requires=requires)
    monkeypatch.setenv("TORCHCONFORM_NIGHTLY_INDEX", index.url)
    assert main(["nightly"]) == 2
    assert message in (REPORT / "summary.md").read_text()
    assert message in load_results(REPORT).problems[0]
    assert not HISTORY.exists()


def test_a_night_with_problems_is_not_what_the_next_is_compared_with(monkeypatch):
    index = Index()
    index.add("tiny", "1.0.dev20260301")
    other = result()
    other.case = "linear.other"
    runs = [
        ([result(), other], []),
        ([other], ["It was interrupted."]),
        ([result("wrong"), other], []),
        ([result("wrong")], []),
    ]
    monkeypatch.setattr(nightly, "run_cells", lambda *_: Results({"torch": "2"}, runs[0][0], problems=runs.pop(0)[1]))
    night = ["nightly", "--package=tiny", f"--index-url={index.url}", "--explore=0"]
    assert [main(night) for _ in range(3)] == [0, 1, 1]
    assert "pass -> wrong" in (REPORT / "regressions.md").read_text()


def test_an_index_that_has_stalled_is_noticed_and_then_fails_the_night(monkeypatch):
    index = Index()
    index.add("tiny", "1.0.dev20200101")
    days = iter([date.today().isoformat(), "2020-01-03"])
    monkeypatch.setattr(nightly, "run_cells", lambda *_: Results({"torch": "2"}, [result()], next(days)))
    night = ["nightly", "--package=tiny", f"--index-url={index.url}", "--explore=0"]
    for status in (0, 1):
        assert main(night) == status
        assert "The index may have stalled" in (REPORT / "summary.md").read_text()


def test_a_night_explores_each_subject(shared_kernels):
    index = Index()
    index.add("tiny", "1.0.dev20260301")
    cell = "--cell=dense/linear.plain/float32/cpu/eager"
    torchconform("nightly", "--package=tiny", "--index-url", index.url, cell, "--explore=2")
    assert load_results(REPORT).environment["tiny"] == "1.0.dev20260301"
    assert load_results(REPORT / "explore" / "dense").cells
    assert "torchconform explore --subject=dense --examples=2" in (REPORT / "summary.md").read_text()
