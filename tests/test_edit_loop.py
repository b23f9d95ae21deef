"""The tools for working on a subclass: debug, --last-failed, -x, --watch, coverage and check_subclass."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import pytest
from driving import ONE_CELL, outcomes, python, torchconform, write
from planted.faults import APPLY, FAULTS, rowwise

from torchconform.reports.storage import load_results

DROPS_THE_BIAS = FAULTS[0]
THREE_CELLS = [f"--subject={DROPS_THE_BIAS.subject}", *ONE_CELL, "--case=linear.keyword_bias", "--case=linear.bias"]
STOPS = rowwise("stops", "linear.plain", APPLY, f"    print('rows:', len(input))\n    breakpoint()\n{APPLY}")


def test_in_a_run_a_breakpoint_fails_at_once_and_what_was_printed_is_kept(tmp_path):
    STOPS.write(tmp_path)
    assert torchconform("run", f"--cell={STOPS.cell}", cwd=tmp_path).returncode == 1
    (cell,) = load_results(tmp_path / "conformance-report").cells
    assert (cell.outcome, "torchconform debug" in cell.message) == ("error", True)
    assert "rows: 8" in cell.output


def test_debug_stops_at_a_breakpoint(tmp_path):
    STOPS.write(tmp_path)
    command = [sys.executable, "-m", "torchconform", "debug", STOPS.cell]
    done = subprocess.run(command, cwd=tmp_path, input="p weight\nc\nc\n", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert re.search(r"(?s)rows: 8.*Rowwise\(\(128, 128\)\).*The rule held", done.stdout)


def test_debug_shows_what_goes_wrong_on_another_rank(tmp_path):
    fault = rowwise(
        "by_rank", "fsdp2.forward_of_shard-split_group", APPLY, f"{APPLY} * (1 + torch.distributed.get_rank())"
    )
    fault.write(tmp_path)
    assert "WRONG: on rank 1, the output" in torchconform("debug", fault.cell, cwd=tmp_path).stdout


def test_exitfirst_and_last_failed(tmp_path):
    DROPS_THE_BIAS.write(tmp_path)
    done = torchconform("run", *THREE_CELLS, "-x", "-n1", cwd=tmp_path)
    assert list(outcomes(tmp_path).values()) == ["pass", "wrong"]
    assert done.stdout.startswith(f"Found in {DROPS_THE_BIAS.cell}: F.linear ignores its argument bias")
    DROPS_THE_BIAS.write(tmp_path, planted=False)
    assert torchconform("run", "--last-failed", cwd=tmp_path).returncode == 0
    assert outcomes(tmp_path) == {DROPS_THE_BIAS.cell: "pass"}


def test_last_failed_keeps_the_promise_and_takes_a_refusal_for_a_fix(tmp_path):
    DROPS_THE_BIAS.write(tmp_path)
    torchconform("run", *THREE_CELLS, "--use=inference", cwd=tmp_path)
    assert {tuple(cell.options) for cell in load_results(tmp_path / "conformance-report").cells} == {
        ("--use=inference",)
    }
    refusal = "            if kwargs:\n                raise NotImplementedError\n            return linear("
    DROPS_THE_BIAS._replace(also=("            return linear(", refusal)).write(tmp_path)
    assert torchconform("run", "--last-failed", cwd=tmp_path).returncode == 0
    assert sorted(outcomes(tmp_path).values()) == ["pass", "unsupported"]


def test_exclude_and_the_first_dtype(tmp_path):
    imports = "import torch\nfrom torchconform import Subject\nfrom torchconform.nf4 import to_nf4"
    write(tmp_path / "mine.py", f"{imports}\nit = Subject(to_nf4, dtypes=[torch.float16, torch.bfloat16])")
    write(tmp_path / "profile.py", "raise SystemExit('the profile of the user was run')")
    options = ["--subject=mine:it", "--case=to.*_dtype", "--case=to.dtype", "--exclude=*device*", "--dtype=first"]
    assert torchconform("run", *options, "--mode=dynamo", "--device=cpu", cwd=tmp_path).returncode == 0
    assert outcomes(tmp_path) == {"mine:it/to.dtype/bfloat16/cpu/dynamo": "pass"}


@contextlib.contextmanager
def watching(folder, *options):
    """Gives a function that waits for the end of a pass, and returns what that printed."""
    command = [sys.executable, "-m", "torchconform", "run", "--watch", *options]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield lambda: "".join(iter(process.stdout.readline, "Watching for a save. Ctrl-C ends it.\n"))
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 143


@pytest.mark.timeout(600)
def test_watch_judges_each_save_afresh(tmp_path):
    """The helper's edits keep its size, and come within a second of each other."""
    fault = rowwise(
        "watched", "", APPLY, f"{APPLY} * factor", "", ("import torch\n", "import torch\nfrom helper import factor\n")
    )
    fault.write(tmp_path)
    write(tmp_path / "helper" / "__init__.py", "factor = (")
    with watching(tmp_path, f"--subject={fault.subject}", *ONE_CELL, "--mode=aot_eager") as next_pass:
        assert "SyntaxError" in next_pass()
        for text, says in [("1", "PASSED"), ("2", "FAILED: 1 finding"), ("1", "PASSED")]:
            write(tmp_path / "helper" / "__init__.py", f"factor = {text}")
            assert says in next_pass()
    assert list(outcomes(tmp_path).values()) == ["pass", "pass"]


def test_coverage_shows_the_lines_that_no_case_reaches(tmp_path):
    DROPS_THE_BIAS.write(tmp_path)
    options = ["-p", "torchconform.plugin", "--pyargs", "torchconform.cases", f"--subject={DROPS_THE_BIAS.subject}"]
    done = python("-m", "pytest", *options, *ONE_CELL, "--cov=.", "--cov-report=json", "-n2", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    (measured,) = json.loads((tmp_path / "coverage.json").read_text())["files"].values()
    lines = DROPS_THE_BIAS.sound_source.splitlines()
    assert lines.index(APPLY) + 1 in measured["executed_lines"]
    assert lines.index("        (weight,) = ctx.saved_tensors") + 1 in measured["missing_lines"]


def test_check_subclass_takes_a_class_from_main(tmp_path):
    DROPS_THE_BIAS.write(tmp_path)
    check = """
from torchconform import check_subclass

@__import__("dataclasses").dataclass
class Config:
    source: OnlyForTypeCheckers

def annotated(dense: OnlyForTypeCheckers):
    return make(Config(dense).source)

filters = {"modes": ["eager", "aot_eager"], "dtypes": [torch.float32], "devices": "cpu"}
results = check_subclass(annotated, cases=["linear.plain", "serialize.weights_only"], **filters)
print([cell.outcome for cell in results.cells], results._repr_html_()[:7])
check_subclass(make, cases="linear.keyword_bias", **filters)
"""
    script = tmp_path / "planted_keyword_bias.py"
    done = python(write(script, script.read_text() + check), cwd=tmp_path)
    assert done.stdout == "['pass', 'pass', 'pass'] <iframe\n", done.stderr
    assert "AssertionError: __main__:make does not conform" in done.stderr
    assert "F.linear ignores its argument bias, at planted_keyword_bias.py:" in done.stderr
    assert "torchconform repro" not in done.stderr
    assert not (tmp_path / "conformance-report").exists()


def test_check_subclass_refuses_a_handler_that_its_workers_would_not_see(tmp_path):
    script = """
        from torchconform import check_subclass
        from torchconform.nf4 import tensor, to_nf4

        @tensor.implements(__import__("torch").ops.aten.neg_.default)
        def negate(op, weight):
            return weight

        check_subclass(to_nf4, cases=["write"], modes=["eager"])
    """
    assert (
        "negate was added to NF4Tensor from __main__" in python(write(tmp_path / "s.py", script), cwd=tmp_path).stderr
    )


def test_a_file_of_cases_with_a_space_in_its_name_can_be_accepted(tmp_path):
    case = "def test_it(cell):\n    assert type(cell.subclass(128, 128)).__name__ == 'Tensor'\n"
    write(tmp_path / "my cases.py", f"{case}{case.replace('it(', 'holds(').replace('== ', '> ').replace('Tensor', '')}")
    run = ["run", "--cases=my cases.py", "--case=my cases", "--mode=eager", "--dtype=float32", "--expect=known.toml"]
    assert [torchconform(*run, *more, cwd=tmp_path).returncode for more in (["--accept"], [])] == [0, 0]
    assert sorted(outcomes(tmp_path).values()) == ["pass", "wrong"]
