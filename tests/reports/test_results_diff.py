import re
from itertools import product
from typing import get_args

import pytest
from sample_runs import HOSTILE, cell, hostile_cell, run

from torchconform.cli.main import main
from torchconform.reports.analysis.diff import Kind, compare
from torchconform.reports.format.results import OUTCOMES, CompilerEvent
from torchconform.reports.render.diff_text import to_markdown, to_text
from torchconform.reports.render.page import write_report

STEADY = cell(case="to.dtype")


def between(old, new):
    return compare(run(STEADY, *filter(None, [old])), run(STEADY, *filter(None, [new])))


def kinds(diff):
    return [kind for kind in get_args(Kind) if getattr(diff, kind)]


@pytest.mark.parametrize(
    ("before", "after", "kind", "regressed"),
    [
        ("pass", "wrong", "regressions", True),
        ("pass", "timeout", "regressions", True),
        ("pass", "unsupported", "regressions", True),
        ("pass", "torch_limit", "regressions", True),
        ("unsupported", "wrong", "regressions", True),
        ("pass", "not_run", "lost", True),
        ("pass", None, "lost", True),
        (None, "wrong", "new_failures", False),
        ("not_run", "error", "new_failures", False),
        ("wrong", "pass", "fixes", False),
        ("torch_limit", "pass", "fixes", False),
        ("wrong", "crash", "changed", False),
        ("wrong", "not_run", "changed", False),
        ("not_run", "pass", "changed", False),
        (None, "pass", "added", False),
        ("wrong", None, "removed", False),
    ],
)
def test_what_a_change_of_outcome_means(before, after, kind, regressed):
    diff = between(before and cell(before), after and cell(after))
    assert (kinds(diff), diff.regressed) == ([kind], regressed)


def test_no_change_is_ever_hidden():
    for before, after in product([*OUTCOMES, None], repeat=2):
        diff = between(before and cell(before), after and cell(after))
        line = f"nf4/linear.plain/float32/cpu/eager: {before or 'missing'} -> {after or 'missing'}"
        assert (line in to_text(diff)) == (line in to_markdown(diff)) == (before != after)


def test_a_failure_changes_with_its_check_and_not_with_its_figures():
    old = cell("wrong", check="values", message="by 3.1")
    assert kinds(between(old, cell("wrong", check="shape"))) == ["changed"]
    same = between(old, cell("wrong", check="values", message="by 3.2"))
    assert (kinds(same), same.still_failing) == ([], 1)


@pytest.mark.parametrize("outcome", ["pass", "crash"])
def test_a_flake_is_neither_a_regression_nor_later_a_fix(outcome):
    flake = cell(outcome, flaky=True)
    assert (kinds(between(cell(), flake)), between(cell(), flake).regressed) == (["flakes"], False)
    assert kinds(between(flake, cell())) == []
    assert kinds(between(flake, cell("crash"))) == ["regressions"]


def test_a_run_that_never_started_is_shown_as_that():
    good, broken = run(cell(), STEADY), run(problems=["torch does not import"], torch="2.14.0")
    diff = compare(good, broken)
    assert (kinds(diff), diff.regressed) == ([], True)
    assert "torch does not import" in to_text(diff)
    assert "torch does not import" in to_markdown(diff)
    recovery = compare(broken, good)
    assert (kinds(recovery), recovery.regressed) == ([], False)
    assert recovery.verdict == "The old run has no results, so nothing was compared"


@pytest.mark.parametrize("kind", ["graph_breaks", "recompiles"])
def test_compiler_events_are_new_by_reason_and_number(kind):
    def new_reasons(*reasons):
        old = cell(**{kind: [CompilerEvent("id 0x7f3a differs from 12", "a.py:1")]})
        diff = between(old, cell(**{kind: [CompilerEvent(reason, "a.py:9") for reason in reasons]}))
        assert all(new.event.reason in to_text(diff) for new in getattr(diff, kind))
        return [new.event.reason for new in getattr(diff, kind)]

    assert new_reasons("id 0x55e1 differs from 14") == []
    assert new_reasons("item()") == ["item()"]
    assert new_reasons("id 1 differs from 2", "id 3 differs from 4") == ["id 3 differs from 4"]


@pytest.mark.parametrize(
    ("old", "new", "mode", "options"),
    [
        ({"torch": "2.12.1+cpu"}, {"torch": "2.13.0+cpu"}, "eager", "--good 2.12.1 --bad 2.13.0"),
        (
            {"torch": "2.14.0.dev20260101+cpu", "torchao": "0.17.0"},
            {"torch": "2.14.0.dev20260102+cpu", "torchao": "0.18.0"},
            "eager",
            "--good 2.14.0.dev20260101 --bad 2.14.0.dev20260102 --nightly",
        ),
        (
            {"optimum-quanto": "0.2.6", "torchao": "0.17.0"},
            {"optimum-quanto": "0.2.7", "torchao": "0.18.0+cpu"},
            "eager",
            "--good 0.17.0 --bad 0.18.0 --package torchao",
        ),
        ({"torch_git": "abc"}, {"torch_git": "def"}, "eager", "--good abc --bad def --git PYTORCH_CHECKOUT"),
        ({"python": "3.11.7"}, {"python": "3.12.1"}, "inductor", "--stages"),
        ({}, {}, "eager", "--good GOOD_COMMIT --bad HEAD --git ."),
    ],
)
def test_the_bisect_command_searches_what_changed(old, new, mode, options):
    passed, failed = (cell(outcome, subject="torchao-nf4", mode=mode) for outcome in ("pass", "wrong"))
    diff = compare(run(passed, environment=old), run(failed, environment=new))
    command = f"torchconform bisect {failed.id} {options}"
    assert diff.regressions[0].bisects[0] == command
    assert command in to_text(diff)
    assert all(f"{name}: {old[name]} -> {new[name]}" in to_markdown(diff) for name in old)


def test_markdown_keeps_hostile_text_in_code():
    diff = compare(run(hostile_cell("pass")), run(hostile_cell(), torch=HOSTILE, problems=["```\n# x"]))
    outside = re.sub(r"(?s)(?<!`)(`+)(?!`).*?(?<!`)\1(?!`)", "", to_markdown(diff))
    assert "@someone" in to_markdown(diff)
    assert not re.search("[@<`]|# x", outside)


def test_markdown_fits_a_github_issue_and_counts_what_it_leaves_out():
    def many(outcome):
        return run(*(cell(outcome, f"a.{index}", message=("x" * 400 + "\n") * 9) for index in range(500)))

    markdown = to_markdown(compare(many("pass"), many("error")))
    assert len(markdown) < 60_000
    assert f"and {500 - markdown.count('pass -> error')} more changes" in markdown


def test_the_command(tmp_path, capsys):
    old, new, out = (tmp_path / name for name in ("old", "new", "out"))
    write_report(run(cell()), old)
    write_report(run(cell("wrong")), new)
    assert main(["diff", str(new), str(old)]) == 0
    assert main(["diff", str(old), str(new), "--report", str(out)]) == 1
    assert "1 regression in 1 cell." in capsys.readouterr().out
    assert (out / "summary.md").read_text().startswith("## 1 regression in 1 cell")


@pytest.mark.parametrize("command", ["diff", "history"])
def test_the_report_of_a_run_is_not_overwritten(tmp_path, capsys, command):
    page = write_report(run(cell()), tmp_path)
    before = page.read_bytes()
    assert main([command, str(tmp_path), str(tmp_path), "--report", str(tmp_path)]) == 2
    assert "holds the report of a run" in capsys.readouterr().err
    assert page.read_bytes() == before


def test_runs_that_differ_in_two_packages_get_a_bisect_for_each():
    old, new = ({"torch": f"2.1{n}.0", "torchao": f"0.1{n}.0"} for n in (2, 3))
    diff = compare(run(cell(), environment=old), run(cell("wrong"), environment=new))
    assert [command.partition("eager ")[2] for command in diff.regressions[0].bisects] == [
        "--good 2.12.0 --bad 2.13.0",
        "--good 0.12.0 --bad 0.13.0 --package torchao",
    ]
    assert "The runs differ in 2 packages" in to_text(diff)
