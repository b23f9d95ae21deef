import json
import os
import resource
import subprocess
import sys
import threading
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_runs import cell, hostile_cell, run

from torchconform.cli.main import main
from torchconform.reports import storage
from torchconform.reports.errors import UsageError
from torchconform.reports.format.results import CellResult, CompilerEvent, Counts, Results
from torchconform.reports.render import page
from torchconform.reports.render.page import write_report
from torchconform.reports.storage import load_results, save_results

SAMPLE = Path(__file__).with_name("format-1.json")
TEXT = SAMPLE.read_text()


def test_the_committed_sample_opens():
    results = load_results(SAMPLE)
    assert (results.shard_numbers, results.start_time.hour, results.selection) == ((2, 3), 3, "5f2c")
    assert results.cells[0] == cell(seconds=0.31)
    assert results.cells[1].recompiles == [CompilerEvent("size mismatch", "view.py:7", in_control=True)]
    assert results.cells[1].plain == Counts(graphs=2, graph_breaks=0, recompiles=1)


def test_what_is_written_has_everything_that_the_sample_has(tmp_path):
    save_results(load_results(SAMPLE), tmp_path)
    written, sample = json.loads((tmp_path / "results.json").read_text()), json.loads(TEXT)
    assert written.pop("cells")[1].items() >= sample.pop("cells")[1].items()
    assert written.items() >= sample.items()


def test_every_field_is_documented():
    manual = (Path(__file__).parents[2] / "docs/results-format.md").read_text()
    names = [field.name for kind in (Results, CellResult, CompilerEvent, Counts) for field in fields(kind)]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_only_the_core_fields_are_needed_and_unknown_ones_are_ignored(tmp_path):
    core = {"format": 1, "environment": {}, "cells": json.loads(TEXT)["cells"][:1], "from_later": 1}
    (tmp_path / "results.json").write_text(json.dumps(core))
    assert load_results(tmp_path) == Results({}, [cell(seconds=0.31)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "results.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert load_results(tmp_path) == load_results(SAMPLE)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from("a/é'\"\\\n\0\x1b\ud800\u2028😀"), min_size=1))
def test_any_text_is_rendered_and_read_back(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("any") / "résultats du jour"
    results = run(hostile_cell(text=text), cell(), problems=[text])
    write_report(results, folder)
    assert load_results(folder) == results


BAD_FILES = {
    "truncated": (TEXT[:400], "truncated"),
    "empty": ("", "truncated"),
    "html": ("<!doctype html>", "not JSON"),
    "nested": ("[" * 100_000, "not JSON"),
    "foreign": ('{"tests": []}', "not a torchconform results file"),
    "list": ("[1]", "not a torchconform results file"),
    "newer": ('{"format": 2}', "format 2"),
    "no cells": ('{"format": 1, "environment": {}}', "`cells`"),
    "outcome": (TEXT.replace('"wrong"', '"failed"'), "$.cells[1].outcome"),
    "type": (TEXT.replace('"expected": false', '"expected": "no"'), "$.cells[0].expected"),
    "nan": (TEXT.replace("0.31", "NaN"), "nan is not a number of seconds"),
    "shard": (TEXT.replace("2/3", "4/3"), "'4/3'"),
    "date": (TEXT.replace("2026-12-01T03", "yesterday"), "yesterday"),
    "year 1": (TEXT.replace("2026-12-01T03", "0001-01-01T00"), "cannot have started"),
    "twice": (json.dumps({**json.loads(TEXT), "cells": json.loads(TEXT)["cells"] * 2}), "appears 2 times"),
}


@pytest.mark.parametrize("command", ["report", "diff", "history"])
@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_gets_one_line(tmp_path, capsys, command, kind):
    text, cause = BAD_FILES[kind]
    (tmp_path / "bad.json").write_text(text)
    assert main([command, str(SAMPLE), str(tmp_path / "bad.json"), "--report", str(tmp_path / "out")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.json" in line
    assert cause in line
    assert not (tmp_path / "out").exists()


def test_a_folder_without_results_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"results\.json: No such file"):
        load_results(tmp_path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "results.json").open("wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 1 GiB"):
        load_results(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_interrupted_write_leaves_the_earlier_report(tmp_path):
    class Interrupting(list):
        def __iter__(self):
            yield cell("wrong")
            raise KeyboardInterrupt

    write_report(run(cell()), tmp_path)
    earlier = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_report(Results({}, Interrupting()), tmp_path)
    assert contents(tmp_path) == earlier


def test_a_write_that_runs_out_of_room_leaves_the_earlier_report(tmp_path):
    write_report(load_results(SAMPLE), tmp_path)
    save_results(run(cell(message="x" * 5000)), tmp_path / "new.json")
    earlier = contents(tmp_path)
    process = subprocess.run(
        [sys.executable, "-B", "-m", "torchconform", "report", tmp_path / "new.json", "--report", tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2
    assert process.stderr == f"torchconform: cannot write {tmp_path}/results.json: File too large\n"
    assert contents(tmp_path) == earlier


def test_a_file_in_place_of_the_folder_gets_one_line(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(UsageError, match="not a writable folder"):
        write_report(run(cell()), tmp_path / "out")
    assert (tmp_path / "out").read_text() == "mine"


def test_the_files_are_as_readable_as_the_umask_allows(tmp_path):
    (tmp_path / "plain").touch()
    assert os.stat(write_report(run(cell()), tmp_path)).st_mode == os.stat(tmp_path / "plain").st_mode


def test_two_runs_at_once_leave_the_files_of_one(tmp_path, monkeypatch):
    write_report(run(cell()), tmp_path)
    second = threading.Thread(target=write_report, args=(run(cell(), torch="second"), tmp_path))

    def save_and_let_the_second_in(results, path):
        save_results(results, path)
        if threading.current_thread() is not second:
            second.start()
            second.join(0.5)

    monkeypatch.setattr(page, "save_results", save_and_let_the_second_in)
    write_report(run(cell(), torch="first"), tmp_path)
    second.join()
    assert load_results(tmp_path).environment["torch"] == "second"
    assert "<strong>second</strong>" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("storage render.terminal render.diff_text", "pandas jinja2 torch"),
        ("render.page analysis.tables render.diff_page render.history_page", "torch"),
    ],
)
def test_imports_stay_light(modules, unwanted):
    modules = ", ".join(f"torchconform.reports.{name}" for name in modules.split())
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(unwanted.split()) & set(loaded) == set()
