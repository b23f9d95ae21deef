"""What the cells of a run say of each use, and how that is stored, merged and compared."""

import json
from dataclasses import replace

import pytest
from driving import torchconform
from sample_runs import cell, run

from torchconform.reports.analysis.diff import compare
from torchconform.reports.analysis.history import collect
from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.render.diff_text import to_text
from torchconform.reports.render.terminal import summary
from torchconform.reports.storage import load_results, save_results


def essential(outcome="pass", case="ddp.construction", **fields):
    return cell(outcome, case, essential_to="ddp", essential_cases=2, **fields)


OTHER = essential(case="ddp.adapters")
REFUSED = essential("unsupported", check="refusal", refused_op="aten.cat", message="NotImplementedError")
DECLINED = essential("unsupported", dtype="float16", check="declined", message="it declines this input")
WRONG = essential("wrong", cause="cat() gives a wrong result")


def with_uses(*cells, **fields):
    return run(*cells, uses=judge_uses(cells), **fields)


@pytest.mark.parametrize(
    ("cells", "status", "because"),
    [
        ([essential(), OTHER], "works", ""),
        ([essential(), OTHER, cell("wrong", "ddp.collective")], "works", ""),
        ([essential(), OTHER, DECLINED], "works", ""),
        ([replace(WRONG, flaky=True), OTHER], "works", ""),
        ([essential()], "not_run", "only 1 of its 2 essential cases ran"),
        ([essential(), essential(dtype="bfloat16")], "not_run", "only 1 of its 2 essential cases ran"),
        ([essential("not_run", message="it needs 2 GPUs"), OTHER], "not_run", "it needs 2 GPUs"),
        ([cell()], "not_run", "none of its essential cases was selected"),
        ([REFUSED], "blocked", "aten.cat is refused"),
        ([essential(dtype="bfloat16"), OTHER, REFUSED], "blocked", "aten.cat is refused"),
        ([DECLINED, OTHER], "blocked", "it declines this input"),
        ([essential("not_run", check="does not apply", message="no gradient"), OTHER], "blocked", "no gradient"),
        ([essential("torch_limit", cause="no rule"), OTHER], "blocked", "a limit of PyTorch's: no rule"),
        ([essential("error", check="broken promise", cause="aten.cat is refused")], "blocked", "aten.cat is refused"),
        ([replace(REFUSED, case="ddp.adapters"), WRONG], "broken", "cat() gives a wrong result"),
        ([replace(WRONG, expected=True), OTHER], "broken", "cat() gives a wrong result"),
    ],
)
def test_status(cells, status, because):
    (ddp,) = [result for result in judge_uses(cells) if result.use == "ddp"]
    assert (ddp.status, ddp.because) == (status, because)


def test_the_terminal_ends_with_the_table():
    *_, table, verdict = summary(with_uses(REFUSED, OTHER, cell(mode="dynamo"))).split("\n\n")
    assert table.splitlines()[0].split() == ["nf4", "eager", "dynamo"]
    assert "ddp blocked - aten.cat is refused" in " ".join(table.split())
    assert verdict.startswith("PASSED")


def test_uses_are_stored_and_read_back(tmp_path):
    save_results(results := with_uses(REFUSED), tmp_path)
    assert load_results(tmp_path) == results
    stored = json.loads((tmp_path / "results.json").read_text())["uses"]
    wanted = {"subject": "nf4", "use": "ddp", "mode": "eager", "status": "blocked", "because": "aten.cat is refused"}
    assert any(wanted.items() <= entry.items() for entry in stored)


def test_shards_decide_a_use_only_together(tmp_path):
    for index, part in enumerate([essential(), OTHER], 1):
        save_results(run(part, shard=f"{index}/2"), tmp_path / f"{index}.json")
    assert torchconform("report", "1.json", "2.json", "--report=merged", cwd=tmp_path).returncode == 0
    assert [use.use for use in load_results(tmp_path / "merged").uses if use.status == "works"] == ["ddp"]


def test_diff_shows_a_use_that_stops_working():
    works, blocked = with_uses(essential(), OTHER), with_uses(REFUSED, OTHER)
    assert "1 use stopped working" in compare(works, blocked).verdict
    assert "nf4, ddp in eager: works -> blocked: aten.cat is refused" in to_text(compare(works, blocked))
    assert "blocked -> works" in to_text(compare(blocked, works))
    assert not compare(blocked, works).regressed
    assert not compare(run(essential(), OTHER), blocked).use_changes


def test_history_dates_it_past_a_run_that_did_not_try_it():
    nights = [(essential(), OTHER), (cell(),), (WRONG, OTHER), (WRONG, OTHER), (essential(), OTHER)]
    runs = [with_uses(*cells, started=f"2027-01-0{day}T00:00:00") for day, cells in enumerate(nights, 1)]
    assert "1 use stopped working" in collect(runs[:4]).verdict
    history = collect(runs)
    assert [(run.label, change.now.status) for run, change in history.use_changes] == [
        ("2027-01-05", "works"),
        ("2027-01-03", "broken"),
    ]
    assert not history.stopped_uses
