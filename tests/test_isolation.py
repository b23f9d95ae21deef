"""A cell that kills or stalls its process takes nothing else with it."""

import os
import signal
import subprocess
import sys
import time

import pytest
from driving import judging, torchconform
from planted.faults import HANG, KILLS_A_RANK, SEGFAULT, STALLS_A_RANK

from torchconform.reports.storage import load_results

SOME_CELLS = [
    "--case=linear.bias",
    "--case=linear.plain",
    "--case=linear.all_keywords",
    "--mode=eager",
    "--dtype=float32",
]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_other_cells_still_run(tmp_path, workers):
    for fault in (SEGFAULT, HANG):
        fault.write(tmp_path)
    subjects = [f"--subject={fault.subject}" for fault in (SEGFAULT, HANG)]
    done = torchconform("run", *subjects, *SOME_CELLS, "--timeout=4", "-n", workers, cwd=tmp_path)
    assert done.returncode == 1
    cells = {str(cell.id): cell for cell in load_results(tmp_path / "conformance-report").cells}
    crash, hang = cells.pop(SEGFAULT.cell), cells.pop(HANG.cell)
    assert (crash.outcome, hang.outcome) == ("crash", "timeout")
    assert "SIGSEGV" in crash.message
    assert 'planted_segfault.py", line' in crash.traceback
    assert 'planted_hang.py", line' in hang.traceback
    assert [cell.outcome for cell in cells.values()] == ["pass"] * 4


def test_a_lost_rank_does_not_reach_the_next_cell(tmp_path):
    for fault in (KILLS_A_RANK, STALLS_A_RANK):
        fault.write(tmp_path)
    sound = "dense/fsdp2.per_block/float32/cpu/eager"
    with judging(tmp_path, timeout=10, cell=[KILLS_A_RANK.cell, STALLS_A_RANK.cell, sound]) as judge:
        killed, stalled = judge(KILLS_A_RANK.cell), judge(STALLS_A_RANK.cell)
        assert (killed.outcome, stalled.outcome, judge(sound).outcome) == ("crash", "timeout", "pass")
    assert "fsdp_pre_all_gather" in killed.traceback
    assert "fsdp_pre_all_gather" in stalled.traceback


def processes_in(folder):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            found += [pid] * (os.readlink(f"/proc/{pid}/cwd") == str(folder))
        except OSError:
            continue
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_leaves_a_report_and_no_process(tmp_path, workers):
    HANG._replace(new=HANG.new.replace("__import__", "open('hanging', 'w'); __import__")).write(tmp_path)
    command = [
        sys.executable,
        "-m",
        "torchconform",
        "run",
        f"--subject={HANG.subject}",
        *SOME_CELLS,
        f"-n{workers}",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as run:
        while not (tmp_path / "hanging").exists():
            assert run.poll() is None
            time.sleep(0.1)
        assert b"." in iter(lambda: run.stdout.read(1), b"")
        os.killpg(run.pid, signal.SIGINT)
        run.communicate(timeout=60)
    assert run.returncode == 130
    results = load_results(tmp_path / "conformance-report")
    assert "interrupted" in results.problems[0]
    assert {cell.outcome for cell in results.cells} == {"pass"}
    assert not processes_in(tmp_path)
