import re
import shlex

import pytest
from sample_runs import cell, hostile_cell, run

from torchconform.reports.format.results import STAGES, CompilerEvent
from torchconform.reports.render.terminal import describe, summary


def test_one_defect_reads_as_one_finding_shown_by_its_simplest_cell():
    failure = {
        "cause": "no bias",
        "rule": "F.linear adds its bias.",
        "message": "8 differ.",
        "hint": "Add it.",
    }
    cells = [
        cell("wrong", case, mode=mode, dtype=dtype, stage="eager", **failure)
        for case in ("module.linear", "linear.bias")
        for mode in reversed(STAGES)
        for dtype in ("float16", "float32")
    ]
    assert summary(run(cell(), *cells)) == (
        "WRONG nf4/linear.bias/float32/cpu/eager\n"
        "  Cause: no bias\n"
        "  Rule:  F.linear adds its bias.\n"
        "  Found: 8 differ.\n"
        "  Already wrong in eager, so the compiler is not the cause.\n"
        "  Hint:  Add it.\n"
        "  Cells: 16, in linear.bias, module.linear\n"
        "  Repro: torchconform repro nf4/linear.bias/float32/cpu/eager\n"
        "\n"
        "subject  mode       pass  wrong\n"
        "nf4      eager         1      4\n"
        "         dynamo        -      4\n"
        "         aot_eager     -      4\n"
        "         inductor      -      4\n"
        "\n"
        "FAILED: 1 finding in 16 cells."
    )


def test_subjects_and_cases_without_a_cause_stay_apart():
    cells = [cell("wrong", "a.a", cause="x"), cell("wrong", "a.a", cause="x", subject="other")]
    assert "4 findings in 4 cells" in summary(run(*cells, cell("error", "a.b"), cell("error", "a.c")))


@pytest.mark.parametrize(
    ("results", "ending"),
    [
        (run(cell(), cell("unsupported", "a.b")), "PASSED: 1 of 2 cells passed, none failed."),
        (run(cell(), cell("wrong", "a.b", expected=True)), "PASSED: 1 of 2 cells passed, 1 known failure."),
        (run(cell(), shard="1/3"), "PASSED (shard 1/3): 1 of 1 cell passed, none failed."),
        (run(cell(expected=True)), "FAILED: 1 stale expectation."),
        (run(cell("unsupported")), "FAILED: no cell passed."),
        (run(cell(), problems=["interrupted"]), "FAILED: 1 problem with the run."),
        (run(), "FAILED: no cell ran."),
    ],
)
def test_the_verdict_is_the_last_line(results, ending):
    assert summary(results).splitlines()[-1] == ending


def test_what_qualifies_the_verdict_is_said():
    cells = [
        cell(case="a.a", note="pinning was emulated"),
        cell(case="a.b", expected=True),
        cell(case="a.c", flaky=True),
        cell("not_run", "a.d", message="no CUDA device"),
        cell("wrong", "a.e", expected=True, reason="fixed upstream"),
    ]
    text = summary(run(*cells, problems=["the canary failed"]))
    assert "NOTE pinning was emulated (1 cell)" in text
    assert "STALE nf4/a.b/float32/cpu/eager" in text
    assert "FLAKY nf4/a.c/float32/cpu/eager" in text
    assert "NOTE not run: no CUDA device (1 cell)" in text
    assert "KNOWN nf4, 1 cell: fixed upstream" in text
    assert "PROBLEM the canary failed" in text


def test_many_findings_are_capped_and_counted():
    text = summary(run(*(cell("error", f"a.{index}", message="line\n" * 100) for index in range(25))))
    assert text.count("ERROR") == 10
    assert "and 15 more findings" in text
    assert "and 94 more lines" in text


def test_findings_are_ranked_by_harm_and_not_by_their_cells():
    harms = ["lenient", "other", "cost", "use", "crash", "values"]
    cells = [
        cell("error", f"a.{harm}{copy}", cause=harm, **({"essential_to": "ddp"} if harm == "use" else {"harm": harm}))
        for place, harm in enumerate(harms)
        for copy in range(10 - place)
    ]
    assert re.findall("Cause: (.*)", summary(run(*cells))) == harms[::-1]
    assert "and 4 more findings: --findings all" in summary(run(*cells), 2)


def test_describe_gives_the_stage_the_events_and_the_traceback():
    events = [CompilerEvent("Tensor.item()", "mine.py:3")]
    text = describe(cell("error", mode="inductor", stage="aot_eager", graph_breaks=events, traceback="Boom"))
    assert "First fails in aot_eager, the mode that adds AOTAutograd." in text
    assert "Break: Tensor.item() (mine.py:3)" in text
    assert text.endswith("\n\nBoom")


def test_an_unknown_stage_is_not_guessed():
    assert "First fails" not in describe(cell("wrong", mode="inductor"))


def test_a_cell_with_a_script_shows_it_in_place_of_the_command():
    text = summary(run(cell("wrong", script="import torch\nassert False\n")))
    assert "Repro: import torch\n         assert False" in text
    assert "torchconform repro" not in text


def test_the_repro_command_is_quoted():
    failure = cell("wrong", subject="it's $(mine)")
    assert shlex.split(describe(failure).split("Repro: ")[1]) == ["torchconform", "repro", str(failure.id)]


def test_control_codes_do_not_reach_the_terminal():
    failure = hostile_cell(text="\x1b[2J\ud800")
    for text in (describe(failure), summary(run(failure))):
        assert b"\x1b" not in text.encode()
        assert r"\x1b[2J\ud800" in text


def test_pytorchs_limits_are_shown_by_cause_with_wrong_values_first():
    raised = [cell("torch_limit", "a.a", mode=mode, check="raised RuntimeError", cause="x") for mode in STAGES]
    wrong = cell("torch_limit", "a.b", check="values of the result", cause="y", message="8 differ")
    headings = [line for line in summary(run(*raised, wrong)).splitlines() if line.startswith("PYTORCH")]
    assert headings == [f"PYTORCH'S LIMIT, SILENTLY WRONG {wrong.id}", f"PYTORCH'S LIMIT {raised[0].id}"]


@pytest.mark.parametrize(
    ("other", "is_green"),
    [
        (cell("torch_limit", mode="inductor"), False),
        (cell("wrong", mode="inductor", expected=True), False),
        (cell("unsupported", subject="other"), False),
        (cell("not_run", subject="other", check="does not apply"), False),
        (cell("not_run", subject="other"), True),
    ],
)
def test_each_subject_and_mode_that_ran_must_have_computed_something(other, is_green):
    assert run(cell(), other).ok == is_green
    assert ("nothing was computed right for" in summary(run(cell(), other))) != is_green
    assert run(other, shard="1/2").ok
