"""A cell that kills or stalls its process takes nothing else with it."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import pytest
from driving import judging, outcomes, python, torchconform
from planted.faults import HANG, KILLS_A_RANK, SEGFAULT, STALLS_A_RANK

from torchconform.plan.options import Isolation
from torchconform.reports.storage import load_results

PYTEST = ["pytest", "-p", "torchconform.plugin", "--pyargs", "torchconform.cases"]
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
    with judging(tmp_path, Isolation(timeout=10), cell=[KILLS_A_RANK.cell, STALLS_A_RANK.cell, sound]) as judge:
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
@pytest.mark.parametrize(
    ("command", "stop", "status"),
    [
        (["torchconform", "run", "-n1"], signal.SIGINT, 130),
        (["torchconform", "run", "-n2"], signal.SIGTERM, 143),
        ([*PYTEST, "-n0"], signal.SIGTERM, 2),
        ([*PYTEST, "-n2"], signal.SIGTERM, 2),
        ([*PYTEST, "-n2"], signal.SIGINT, 2),
    ],
)
def test_a_signal_leaves_a_report_and_nothing_else(tmp_path, command, stop, status):
    HANG._replace(new=HANG.new.replace("__import__", "open('hanging', 'w'); __import__")).write(tmp_path)
    command = [sys.executable, "-m", *command, f"--subject={HANG.subject}", *SOME_CELLS]
    with (
        # A longer path would not hold a socket.
        tempfile.TemporaryDirectory() as temporary,
        subprocess.Popen(
            command,
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": temporary},
            stdout=subprocess.PIPE,
            start_new_session=True,
            # A shell ignores Ctrl-C for the jobs that it runs in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as run,
    ):
        while not (tmp_path / "hanging").exists():
            assert run.poll() is None
            time.sleep(0.1)
        assert os.listdir(temporary)
        time.sleep(1)  # For the result of the cell before it to arrive.
        # A terminal signals the whole group, and a CI runner only the process that it started.
        (os.killpg if stop == signal.SIGINT else os.kill)(run.pid, stop)
        run.communicate(timeout=60)
        assert [name for name in os.listdir(temporary) if not name.startswith("pytest-of-")] == []
    assert run.returncode == status
    results = load_results(tmp_path / "conformance-report")
    assert "interrupted" in results.problems[0]
    assert {cell.outcome for cell in results.cells} == {"pass"}
    assert not processes_in(tmp_path)


def test_the_cells_after_pytest_timeout_has_fired_still_work(tmp_path):
    HANG.write(tmp_path)
    done = python("-m", *PYTEST, f"--subject={HANG.subject}", *SOME_CELLS, "--timeout=4", cwd=tmp_path)
    assert "1 failed, 2 passed" in done.stdout
    assert list(outcomes(tmp_path).values()) == ["pass", "timeout", "pass"]
