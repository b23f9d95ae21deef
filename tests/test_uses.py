"""Promising uses, and the modes that export."""

import re
import shlex
from pathlib import Path

import pytest
from driving import judging, python, torchconform, write
from planted.faults import DECLARES_A_TOLERANCE, NO_TORCH_FUNCTION, ON_DENSE, ROUNDS_IN_LINEAR, float24

from torchconform import Subject
from torchconform.plan.catalog import topic_of
from torchconform.reports.format.results import STAGES
from torchconform.reports.format.uses import USES
from torchconform.reports.storage import load_results

ROOT = Path(__file__).parent.parent
NO_CAT = float24(
    "no_cat", "", ON_DENSE, f"    if op is aten.cat.default:\n        raise NotImplementedError\n{ON_DENSE}"
)
# It raises for any op that runs in a backward pass.
WITHOUT_GRADIENTS = float24(
    "without_gradients",
    "",
    ON_DENSE,
    f"    assert torch._C._current_graph_task_id() < 0, 'no gradient'\n{ON_DENSE}",
)
ROUNDS = float24("rounds", "", NO_TORCH_FUNCTION, ROUNDS_IN_LINEAR)
EAGER = ["--mode=eager", "--dtype=float32", "--device=cpu"]


def statuses(folder):
    return {use.use: (use.status, use.because) for use in load_results(folder / "conformance-report").uses}


def test_each_use_has_essential_cases_in_its_own_topic_and_in_each_mode(tmp_path):
    with judging(tmp_path) as judged:
        essential = [(cell, case) for cell, case in judged.cases.values() if case.settings.essential]
    assert all(topic_of(case.path) == case.settings.uses[0] for _, case in essential)
    covered = {(case.settings.uses[0], cell.mode) for cell, case in essential}
    assert covered == {(use, mode) for use in USES for mode in STAGES}


@pytest.mark.parametrize(("promise", "status"), [([], 0), (["--use=ddp"], 1)])
def test_a_blocked_use_fails_the_run_only_if_it_is_promised(tmp_path, promise, status):
    NO_CAT.write(tmp_path)
    cases = ["--case=ddp.construction", "--case=linear.plain"]
    done = torchconform("run", f"--subject={NO_CAT.subject}", *cases, *EAGER, *promise, cwd=tmp_path)
    assert done.returncode == status
    assert statuses(tmp_path)["ddp"] == ("blocked", "aten.cat is refused")
    assert ("the use ddp is promised, but aten.cat is refused" in done.stdout) == bool(promise)
    for command in re.findall(r"Repro: torchconform (.*)", done.stdout):
        printed = torchconform(*shlex.split(command), cwd=tmp_path)
        assert (printed.stderr, "aten.cat is refused" in printed.stdout) == ("", True)


def test_without_gradients_in_its_promise_no_case_passes_one(tmp_path):
    WITHOUT_GRADIENTS.write(tmp_path)
    promise = [use for use in USES if use not in ("adapters", "training")]
    subject = f"Subject(planted_without_gradients.make, uses={promise})"
    write(tmp_path / "mine.py", f"import planted_without_gradients\nfrom torchconform import Subject\nit = {subject}")
    done = torchconform("run", "--subject=mine:it", *EAGER, "--exclude=opinfo", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert [use for use, (status, _) in statuses(tmp_path).items() if status == "works"] == promise
    # --use replaces that promise.
    done = torchconform("run", "--subject=mine:it", "--use=adapters", "--case=adapters", *EAGER, cwd=tmp_path)
    assert (done.returncode, statuses(tmp_path)["adapters"][0]) == (1, "broken")


def test_a_promise_holds_only_in_the_dtypes_that_the_subject_takes(tmp_path):
    subject = "Subject(to_nf4, dtypes=[torch.bfloat16], trainable=False, uses=['inference', 'training'])"
    imports = "import torch\nfrom torchconform import Subject\nfrom torchconform.nf4 import to_nf4"
    write(tmp_path / "mine.py", f"{imports}\nit = {subject}")
    with judging(tmp_path, subject=["mine:it"], mode=["eager"]) as judged:
        assert judged("mine:it/inference.module-no_grad/float32/cpu/eager").outcome == "unsupported"
        assert judged("mine:it/training.step-sgd/float32/cpu/eager").outcome == "unsupported"
        assert "is not trainable" in (result := judged("mine:it/training.step-sgd/bfloat16/cpu/eager")).message
        assert result.outcome == "error"
        assert not any("/ddp." in cell or "/adapters." in cell for cell in judged.cases)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--use=serving"], "unknown use 'serving'"),
        (["--use=inference", "--case=ddp"], "a use that is not promised"),
        (["--use=training", "--exclude=training", "--mode=eager"], "--use training cannot be checked"),
        (["--use=training", "--mode=export"], "--use training cannot be checked"),
    ],
)
def test_a_wrong_promise_gets_one_line(tmp_path, options, says):
    done = torchconform("list", *options, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert says in done.stderr


def test_a_promise_fails_if_its_cases_have_no_dtype_that_the_subject_takes(tmp_path):
    imports = "import torch\nfrom torchconform import Subject\nfrom torchconform.nf4 import to_nf4"
    write(tmp_path / "mine.py", f"{imports}\nit = Subject(to_nf4, dtypes=[torch.float16], uses=['training'])")
    with judging(tmp_path, cell=[cell := "mine:it/training.step-sgd/float32/cpu/eager"]) as judged:
        assert "the use training is promised" in judged(cell).message


def test_a_subject_may_round_its_inputs_at_random(tmp_path):
    noise = "    if op is aten.mm.default: dense_args = args[0] + torch.randn_like(args[0]) / 200, dense_args[1]\n"
    fault = float24("at_random", "", ON_DENSE, noise + ON_DENSE, "", DECLARES_A_TOLERANCE)
    fault.write(tmp_path)
    cases = ["linear.spellings_agree-matmul", "tensor_parallel.forward-rows"]
    with judging(tmp_path, cell=[f"{fault.subject}/{case}/float32/cpu/eager" for case in cases]) as judged:
        assert [judged(cell).outcome for cell in judged.cases] == ["pass", "pass"]


@pytest.mark.parametrize("uses", ["inference", ["serving"]])
def test_a_subject_takes_a_list_of_known_uses(uses):
    with pytest.raises(ValueError, match="uses must be a list of names from inference"):
        Subject(abs, uses=uses)


def test_a_failure_that_a_tolerance_would_explain_says_which(tmp_path):
    ROUNDS.write(tmp_path)
    with judging(tmp_path, cell=[cell := f"{ROUNDS.subject}/linear.bias/float32/cpu/eager"]) as judged:
        tolerance = re.search(r"A tolerance would explain this.* tolerance=([\d.]+)\)", judged(cell).message)[1]
    imports = "import planted_rounds\nfrom torchconform import Subject"
    write(tmp_path / "mine.py", f"{imports}\nit = Subject(planted_rounds.make, tolerance={tolerance})")
    # torchao drops this bias, and its clone quantizes again.
    names = ["mine:it/linear.bias", "torchao-nf4/linear.keyword_bias", "torchao-nf4/compose.under_other_defaults"]
    with judging(tmp_path, cell=(cells := [f"{name}/float32/cpu/eager" for name in names])) as judged:
        declared, *defects = map(judged, cells)
    assert declared.outcome == "pass"
    assert all(result.failed and "tolerance" not in result.message for result in defects)


@pytest.mark.parametrize("deep_case", ["adapters.lora", "ddp.adapters"])
def test_a_deep_case_suggests_no_more_tolerance_than_one_product_needs(tmp_path, deep_case):
    ROUNDS.write(tmp_path)
    cells = [f"{ROUNDS.subject}/{case}/float32/cpu/eager" for case in ("linear.bias", deep_case)]
    with judging(tmp_path, cell=cells) as judged:
        shallow, deep = (float(re.search(r" tolerance=([\d.]+)\)", judged(cell).message)[1]) for cell in cells)
    assert deep <= shallow
    imports = "import planted_rounds\nfrom torchconform import Subject"
    subjects = {"suggested": deep, "a_quarter": deep / 4}
    lines = [f"{name} = Subject(planted_rounds.make, tolerance={value})" for name, value in subjects.items()]
    write(tmp_path / "mine.py", "\n".join([imports, *lines]))
    cells = [f"mine:{name}/{deep_case}/float32/cpu/eager" for name in subjects]
    with judging(tmp_path, cell=cells) as judged:
        assert [judged(cell).outcome for cell in cells] == ["pass", "wrong"]


def test_the_guides_example_works_for_every_use(tmp_path):
    with judging(ROOT / "examples", subject=["float24:make"], dtype=["float32"], mode=["eager", "aot_eager"]) as judged:
        essential = [name for name, (_, case) in judged.cases.items() if case.settings.essential]
        assert [(name, result.message) for name in essential if (result := judged(name)).outcome != "pass"] == []


def test_the_export_modes_run_the_cases_that_suit_them(tmp_path):
    with judging(tmp_path, subject=["nf4", "torchao-nf4"], mode=["export", "aoti"], dtype=["float32"]) as judged:
        topics = {case.name.partition(".")[0] for _, case in judged.cases.values()}
        assert {"linear", "inference", "write"} <= topics
        assert not topics & {"backward", "fsdp2", "recompile", "training"}
        assert judged("nf4/write.copy_from_dense/float32/cpu/export").outcome == "pass"
        assert judged("nf4/export.program-strict/float32/cpu/export").outcome == "pass"
        assert judged("nf4/linear.bias/float32/cpu/aoti").outcome == "pass"
        assert "cannot return a subclass" in judged("nf4/view.op-t/float32/cpu/aoti").message
        assert "cannot be seen" in judged("nf4/write.zero/float32/cpu/aoti").message
        dropped = judged("torchao-nf4/linear.keyword_bias/float32/cpu/export")
        assert (dropped.outcome, dropped.stage) == ("wrong", "eager")
        write(tmp_path / "repro.py", judged.script(dropped))
    assert "not close" in python("repro.py", cwd=tmp_path).stderr
