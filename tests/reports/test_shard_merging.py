from dataclasses import replace

import pytest
from sample_runs import cell, run

from torchconform.cli.main import main
from torchconform.reports.analysis.uses import judge_uses
from torchconform.reports.storage import load_results, save_results

CELLS = [cell("unsupported" if index == 4 else "pass", f"view.{index}") for index in range(8)]
SHARDS = [run(*CELLS[index::3], shard=f"{index + 1}/3", selection="abc", seconds=index) for index in range(3)]


def report(folder, *shards, into="merged"):
    for index, shard in enumerate(shards):
        save_results(shard, folder / str(index) / "results.json")
    inputs = [str(folder / str(index)) for index in range(len(shards))]
    return main(["report", *inputs, "--report", str(folder / into)])


def test_three_shards_give_the_whole_run(tmp_path):
    assert report(tmp_path, *reversed(SHARDS)) == 0
    merged = load_results(tmp_path / "merged")
    assert merged.cells == CELLS
    assert replace(merged, cells=[]) == run(selection="abc", seconds=2, uses=judge_uses(CELLS))


def test_a_whole_run_is_rendered_as_it_is(tmp_path):
    whole = run(*CELLS, cell("wrong"), started="2026-01-01T00:00:00Z")
    assert report(tmp_path, whole) == 1
    assert load_results(tmp_path / "merged") == whole


def test_missing_shards_are_named_and_fail_the_run(tmp_path, capsys):
    assert report(tmp_path, replace(SHARDS[1], problems=["interrupted"])) == 1
    assert "missing shards: 1/3, 3/3" in capsys.readouterr().out
    assert "missing shards: 1/3, 3/3" in (tmp_path / "merged/index.html").read_text()
    assert load_results(tmp_path / "merged").problems[0] == "shard 2/3: interrupted"


def test_an_incomplete_merge_does_not_replace_a_shard(tmp_path):
    assert report(tmp_path, *SHARDS[:2], into="0") == 2
    assert load_results(tmp_path / "0") == SHARDS[0]


def test_machines_may_differ(tmp_path):
    other = replace(SHARDS[2], environment={"torch": "2.13.0+cpu", "python": "3.11.9", "compiler": "g++ 13"})
    assert report(tmp_path, *SHARDS[:2], other) == 0
    assert load_results(tmp_path / "merged").environment["python"] == "3.11.7; 3.11.9"


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ({"environment": {"torch": "2.14.0"}}, "torch is 2.13.0+cpu in one and 2.14.0 in the other"),
        ({"environment": {"python": "3.12.1"}}, "Python is 3.11 in one and 3.12"),
        ({"environment": {"torchconform": "9.0"}}, "torchconform is 0.1.0 in one and 9.0"),
        ({"shard": "2/4"}, "number of shards is 3 in one and 4"),
        ({"shard": "1/3"}, "both shard 1/3"),
        ({"shard": ""}, "a whole run"),
        ({"selection": "xyz"}, "selection of cells"),
        ({"cells": CELLS[:1]}, "both hold nf4/view.0/"),
    ],
)
def test_shards_of_different_runs_are_refused(tmp_path, capsys, difference, cause):
    assert report(tmp_path, SHARDS[0], replace(SHARDS[1], **difference)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "merged").exists()
