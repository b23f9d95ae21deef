"""A user's cases: only one that checked its subject passes, and they live in peace beside ordinary tests."""

import pytest
from driving import ONE_CELL, judging, outcomes, python, write
from planted.faults import FAULTS

from torchconform import each, eager_only, settings
from torchconform.reports.errors import UsageError
from torchconform.reports.storage import load_results
from torchconform.trial.case_files import cases_in

CASES = """
    import dataclasses

    import helpers
    import pytest
    import torch
    import torch.nn.functional as F

    from torchconform import each, eager_only, settings

    def test_good(cell):
        cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, 128), cell.subclass(128, 128))

    def test_asserts(cell):
        assert cell.subclass(128, 128).dim() == 2

    def test_uses_torch_testing(cell):
        weight = cell.subclass(128, 128)
        torch.testing.assert_close(weight * 1, cell.read(weight))

    def test_fails_torch_testing(cell):
        weight = cell.subclass(128, 128)
        torch.testing.assert_close(weight * (1 if cell.is_twin else 2), cell.read(weight))

    def test_typo(cell):
        cell.assert_matches_dense(F.liner, cell.dense(8, 128), cell.subclass(128, 128))

    def test_typo_off_the_twin(cell):
        weight = cell.subclass(128, 128)
        cell.assert_agrees(weight if cell.is_twin else F.liner(weight), "it")

    def test_never_holds(cell):
        assert cell.subclass(128, 128).dim() == 3

    def test_asks_what_no_wrapper_does(cell):
        assert type(cell.subclass(128, 128).clone()) is torch.Tensor

    def test_only_builds(cell):
        cell.subclass(128, 128)

    def test_never_builds(cell):
        assert cell.dense(8).dim() == 1

    def test_asserts_a_constant(cell):
        cell.subclass(128, 128)
        assert True

    def test_loops_over_nothing(cell):
        for part in cell.subclass(128, 128).shape[2:]:
            assert part

    def test_leaves_the_subject_out(cell):
        cell.subclass(128, 128)
        cell.assert_matches_dense(lambda x: x * 2, cell.dense(8))

    def test_takes_only_its_shape(cell):
        cell.assert_matches_dense(lambda x: x * 2, cell.dense(8, cell.subclass(128, 128).shape[1]))

    def test_asserts_of_another_tensor(cell):
        weight, x = cell.subclass(128, 128), cell.dense(8)
        assert x.dim() == 1

    def test_asserts_of_its_type(cell):
        weight = cell.subclass(128, 128)
        assert cell.is_twin or hasattr(weight, "codes")

    def test_forgets_to_return(cell):
        cell.assert_matches_dense(lambda w: [w * 2] and None, cell.subclass(128, 128))

    def test_writes_and_returns_nothing(cell):
        cell.assert_matches_dense(lambda w: [w.zero_()] and None, cell.subclass(128, 128))

    def test_differs_inside_a_dataclass(cell):
        result = cell.subclass(128, 128) * 1
        result[64, 64] += not cell.is_twin
        cell.assert_agrees(dataclasses.make_dataclass("Out", ["y"])(result), "it")

    def test_compares_numbers(cell):
        result = cell.subclass(128, 128).abs() * (1 if cell.is_twin else 1 + 1e-6)
        cell.assert_agrees([result.sum().item(), result.numpy()], "it")

    def test_checks_in_a_helper(cell):
        helpers.verify(cell.subclass(128, 128))

    def test_calls_a_helper_that_refuses(cell):
        helpers.todo(cell.subclass(128, 128))

    def test_asserts_while_compiled(cell):
        def step(w):
            assert w.dim() == 2
            return w * 2

        cell.compile(step, mode="max-autotune")(cell.subclass(128, 128))

    def test_compares_nan(cell):
        cell.assert_matches_dense(lambda w: w * torch.nan, cell.subclass(128, 128))

    def test_stops_early(cell):
        weight = cell.subclass(128, 128)
        cell.assert_agrees(weight.shape, "its shape")
        if cell.is_twin:
            cell.assert_agrees(weight * 2, "the result")

    def test_refuses_for_the_subject(cell):
        cell.subclass(128, 128)
        raise NotImplementedError

    def test_skips(cell):
        pytest.skip("not today")

    def test_raises(cell):
        with pytest.raises(RuntimeError):
            cell.subclass(128, 128).view(7)

    def test_does_not_raise(cell):
        weight = cell.subclass(128, 128)
        with pytest.raises(RuntimeError):
            weight.view(7 if cell.is_twin else -1)

    @eager_only
    @settings(dtypes=("float32",))
    @each({0: 128, 1: 256})
    def test_rows(cell, rows):
        assert len(cell.subclass(rows, 128)) == rows
"""
NOTHING = ("error", "checked nothing")
EXPECTED = {
    "good/float32/cpu/eager": ("pass", ""),
    "good/float32/cpu/dynamo": ("pass", ""),
    "asserts/float32/cpu/eager": ("pass", ""),
    "asserts/float32/cpu/dynamo": ("error", "compiled nothing"),
    "uses_torch_testing/float32/cpu/eager": ("pass", ""),
    "fails_torch_testing/float32/cpu/eager": ("wrong", "assertion"),
    "typo/float32/cpu/eager": ("error", "broken case"),
    "typo/float32/cpu/dynamo": ("error", "broken case"),
    "typo_off_the_twin/float32/cpu/eager": ("error", "raised AttributeError"),
    "never_holds/float32/cpu/eager": ("error", "broken case"),
    "asks_what_no_wrapper_does/float32/cpu/eager": ("wrong", "assertion"),
    "only_builds/float32/cpu/eager": NOTHING,
    "never_builds/float32/cpu/eager": NOTHING,
    "asserts_a_constant/float32/cpu/eager": NOTHING,
    "loops_over_nothing/float32/cpu/eager": NOTHING,
    "leaves_the_subject_out/float32/cpu/eager": NOTHING,
    "leaves_the_subject_out/float32/cpu/dynamo": NOTHING,
    "takes_only_its_shape/float32/cpu/eager": NOTHING,
    "asserts_of_another_tensor/float32/cpu/eager": NOTHING,
    "asserts_of_its_type/float32/cpu/eager": ("pass", ""),
    "forgets_to_return/float32/cpu/eager": NOTHING,
    "writes_and_returns_nothing/float32/cpu/eager": ("pass", ""),
    "differs_inside_a_dataclass/float32/cpu/eager": ("wrong", "values of it"),
    "compares_numbers/float32/cpu/eager": ("pass", ""),
    "checks_in_a_helper/float32/cpu/eager": ("pass", ""),
    "calls_a_helper_that_refuses/float32/cpu/eager": ("error", "broken case"),
    "asserts_while_compiled/float32/cpu/dynamo": ("pass", ""),
    "asserts_while_compiled/float32/cpu/inductor": ("pass", ""),
    "compares_nan/float32/cpu/eager": NOTHING,
    "stops_early/float32/cpu/eager": NOTHING,
    "refuses_for_the_subject/float32/cpu/eager": ("error", "broken case"),
    "skips/float32/cpu/eager": ("not_run", "does not apply"),
    "skips/float32/cpu/dynamo": ("not_run", "does not apply"),
    "raises/float32/cpu/eager": ("pass", ""),
    "does_not_raise/float32/cpu/eager": ("wrong", "assertion"),
    "rows-0/float32/cpu/eager": ("pass", ""),
}
PYTEST = ["-m", "pytest", "-p", "torchconform.plugin"]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    file = write(tmp_path_factory.mktemp("own") / "mine.py", CASES)
    write(file.with_name("helpers.py"), "def verify(w): assert w.dim() == 2\ndef todo(w): raise NotImplementedError")
    with judging(
        file.parent, own_cases=[file], case=["mine"], mode=["eager", "dynamo", "inductor"], device=["cpu"]
    ) as judged:
        yield judged


@pytest.mark.parametrize("cell", EXPECTED)
def test_gets_the_right_verdict(judge, cell):
    result = judge(f"nf4/mine.{cell}")
    assert (result.outcome, result.check) == EXPECTED[cell], result.message


def test_stacked_decorators_all_count(judge):
    assert [cell for cell in judge.cases if "rows" in cell] == [
        f"nf4/mine.rows-{key}/float32/cpu/eager" for key in "01"
    ]


@pytest.mark.parametrize(
    ("decorate", "says"),
    [
        (lambda f: eager_only(settings(modes=("dynamo",))(f)), "two different settings for modes"),
        (lambda f: settings(modes="eager")(f), "must be a tuple"),
        (lambda f: settings(dtypes=("float23",))(f), "float23"),
        (lambda f: each({})(f), "needs keys"),
        (lambda f: each({1: 0, "1": 0})(f), "differ as text"),
        (lambda f: each({"a": 0})(each({"b": 0})(f)), "only one @each"),
    ],
)
def test_a_decorator_that_would_lose_cells_is_refused(decorate, says):
    with pytest.raises((TypeError, ValueError), match=says):
        decorate(lambda cell: None)


def test_a_mistyped_mode_is_named(tmp_path):
    text = "from torchconform import settings\n@settings(modes=['eagre'])\ndef test_it(cell): pass"
    file = write(tmp_path / "mine.py", text)
    with (
        pytest.raises(UsageError, match="did you mean eager"),
        judging(tmp_path, own_cases=[file], mode=["eager"], case=["mine"]),
    ):
        pass


def test_a_class_of_cases_is_not_passed_over(tmp_path):
    with pytest.raises(UsageError, match="would never run"):
        cases_in(write(tmp_path / "mine.py", "class TestAll:\n    def test_one(self, cell): pass"))


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_ordinary_tests_stay_pytests(tmp_path, workers):
    ordinary = """
        import pytest

        @pytest.fixture
        def cell():
            return 1

        def test_with_a_fixture(cell):
            assert cell == 2

        class TestKept:
            def test_method(self):
                pass
    """
    mixed = """
        import pytest

        def test_doubles(cell):
            cell.assert_matches_dense(lambda w: w * 2, cell.subclass(256, 128))

        @pytest.mark.parametrize("cell", [1])
        def test_with_a_parameter(cell):
            assert cell == 2

        def test_without(tmp_path):
            pass
    """
    write(tmp_path / "tests" / "test_ordinary.py", ordinary)
    write(tmp_path / "tests" / "test_mixed.py", mixed)
    write(tmp_path / "tests" / "sub" / "conftest.py", "import pytest\ncell = pytest.fixture(lambda: 1, name='cell')")
    write(tmp_path / "tests" / "sub" / "test_shared.py", "def test_from_conftest(cell):\n    assert cell == 2")
    done = python(*PYTEST, "--mode=eager", "--dtype=float32", workers, "tests", cwd=tmp_path)
    assert "3 failed, 3 passed" in done.stdout
    assert outcomes(tmp_path) == {"nf4/mixed.doubles/float32/cpu/eager": "pass"}


def test_annotations_may_name_what_is_imported_only_for_type_checking(tmp_path):
    typed = """
        from typing import TYPE_CHECKING

        if TYPE_CHECKING:
            from pathlib import Path

            from torchconform import Cell

        def test_ordinary(tmp_path: Path):
            assert tmp_path.exists()

        def test_rank(cell: Cell):
            assert cell.subclass(128, 128).dim() == 2
    """
    done = python(*PYTEST, "--mode=eager", "--dtype=float32", write(tmp_path / "test_typed.py", typed), cwd=tmp_path)
    assert "2 passed" in done.stdout
    assert outcomes(tmp_path) == {"nf4/typed.rank/float32/cpu/eager": "pass"}


def test_last_failed_runs_a_failed_cell_beside_a_failed_test(tmp_path):
    FAULTS[0].write(tmp_path)
    write(tmp_path / "pytest.ini", "[pytest]\ntestpaths = tests torchconform.cases")
    write(tmp_path / "tests" / "test_once.py", "import os\ndef test_once():\n    assert os.path.exists('mended')")
    run = [*PYTEST, "--pyargs", f"--subject={FAULTS[0].subject}", *ONE_CELL, "--case=linear.keyword_bias"]
    assert "2 failed, 1 passed" in python(*run, cwd=tmp_path).stdout
    (tmp_path / "mended").touch()
    done = python(*run, "--lf", cwd=tmp_path)
    assert "1 failed, 1 passed" in done.stdout
    assert outcomes(tmp_path) == {FAULTS[0].cell: "wrong"}


@pytest.mark.parametrize("options", [["--reruns=1"], ["--reruns=1", "-n2"], ["--dist=each", "--tx=2*popen"]])
def test_a_cell_that_runs_twice_is_stored_once(tmp_path, options):
    once = """
        import os

        def test_fails_once(cell):
            if not os.path.exists("failed") and type(cell.subclass(128, 128)).__name__ == "NF4Tensor":
                os.mkdir("failed")
                raise RuntimeError
            assert cell.subclass(128, 128).dim() == 2
    """
    python(*PYTEST, "--mode=eager", "--dtype=float32", *options, write(tmp_path / "once.py", once), cwd=tmp_path)
    (cell,) = load_results(tmp_path / "conformance-report").cells
    assert (cell.outcome, cell.flaky) == (("error", False) if "--dist=each" in options else ("pass", True))
