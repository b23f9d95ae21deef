from datetime import date, timedelta

import pytest
from sample_runs import cell, run

from torchconform.cli.main import main
from torchconform.reports.analysis.history import collect
from torchconform.reports.errors import UsageError
from torchconform.reports.storage import save_results

LETTERS = {
    ".": [cell()],
    "x": [cell("wrong", message="values differ")],
    "u": [cell("unsupported")],
    "n": [cell("not_run")],
    "f": [cell(flaky=True)],
    "_": [],
}


def nights(pattern):
    """One run for each letter. "!" is a failed install, and "?" a run that was interrupted."""
    for night, letter in enumerate(pattern):
        day = date(2026, 1, 1) + timedelta(night)
        cells = [] if letter == "!" else [cell(case="to.dtype"), *LETTERS.get(letter, [])]
        problems = {"!": ["the install failed"], "?": ["interrupted"]}.get(letter, [])
        yield run(*cells, torch=f"2.14.0.dev{day:%Y%m%d}+cpu", started=f"{day}T03:00:00Z", problems=problems)


@pytest.mark.parametrize(
    ("pattern", "status"),
    [
        ("....", None),
        ("xxxx", None),
        ("..!.?.", None),
        ("..xx", "broken"),
        ("..uu", "broken"),
        (".x!", "broken"),
        ("..n", "unchecked"),
        (".._", "unchecked"),
        (".xx.", "fixed"),
        ("_..", "other"),
        (".n.n.", "other"),
        (".x.x", "flaky"),
        ("x.x.", "flaky"),
        ("..f.", "flaky"),
        ("f", "flaky"),
        (".x" + "." * 20 + "x.", "fixed"),
        (".f..x", "broken"),
        (".x.x" + "x" * 20, "broken"),
    ],
)
def test_the_status_of_a_cell(pattern, status):
    assert [timeline.status for timeline in collect(nights(pattern)).timelines] == [status] * bool(status)


def test_a_change_has_its_date_and_a_bisect_from_the_last_good_run():
    history = collect(reversed(list(nights("..!xx."))))
    (timeline,) = history.timelines
    broke, fixed = timeline.transitions
    assert (history.runs[broke.position].label, broke.before, broke.after) == ("2026-01-04", "pass", "wrong")
    assert broke.bisects[0].endswith("--good 2.14.0.dev20260102 --bad 2.14.0.dev20260104 --nightly")
    assert (history.runs[fixed.position].label, fixed.bisects) == ("2026-01-06", [])
    assert timeline.cells[0].message == "values differ"
    assert [each.counts["pass"] for each in history.runs] == [2, 2, 0, 1, 1, 2]


def test_runs_without_a_time_keep_the_order_given():
    history = collect([run(cell("wrong")), run(cell())])
    assert [each.label for each in history.runs] == ["run 1", "run 2"]
    assert history.verdict == "1 cell changed in 2 runs: 1 fixed"


def test_runs_of_one_day_are_ordered_and_told_apart_in_utc():
    history = collect(run(cell(), started=f"2026-01-01T{time}") for time in ("09:00:00Z", "10:00:00+05:00"))
    assert [each.label for each in history.runs] == ["2026-01-01 05:00", "2026-01-01 09:00"]


def test_runs_of_one_minute_are_named_and_each_change_of_cause_is_dated():
    causes = ["", "a wrong slice", "", "a graph break", "a recompile"]
    runs = [
        run(cell("wrong" if cause else "pass", cause=cause, check=cause), started=f"2026-01-01T14:02:0{second}Z")
        for second, cause in enumerate(causes)
    ]
    history = collect(runs, list("abcde"))
    (timeline,) = history.timelines
    assert history.runs[1].label == "b (2026-01-01 14:02:01)"
    assert [(change.position, change.title) for change in timeline.transitions] == list(enumerate(causes))[1:]
    assert timeline.status == "broken"
    assert [bool(change.bisects) for change in timeline.transitions] == [True, False, True, False]


def test_shards_are_not_taken_for_runs():
    with pytest.raises(UsageError, match="merge each run's shards"):
        collect([run(cell(), shard="1/2"), run(cell(case="to.dtype"), shard="2/2")])


def test_the_command_counts_a_linked_run_once(tmp_path, capsys):
    for night, results in enumerate(nights(".x")):
        save_results(results, tmp_path / str(night) / "results.json")
    (tmp_path / "latest").symlink_to("1")
    assert main(["history", *map(str, tmp_path.iterdir()), "--report", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.startswith("1 cell changed in 2 runs: 1 still broken.")
