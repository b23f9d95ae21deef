"""The matrix itself, on subjects whose verdicts are known."""

import re
from pathlib import Path

import pytest
from driving import python, torchconform

from torchconform.reports.storage import load_results

ROOT = Path(__file__).parent.parent
BELOW_DYNAMO = {"aot_eager", "inductor"}
# The only cells that may be torch_limit, so that a broken case cannot hide there. docs/rules.md says why.
PLAIN_LIMITS = {"pin_memory.inner_tensors": {"dynamo", *BELOW_DYNAMO}}
SUBCLASS_LIMITS = PLAIN_LIMITS | {
    "alias.inputs_that_alias": BELOW_DYNAMO,
    "backward.write_before_backward": BELOW_DYNAMO,
    "view.slice_of_sliced_input": BELOW_DYNAMO,
}
# What the reference refuses. docs/writing-a-subclass.md says why.
REFUSALS = re.compile(
    r"backward.optimizer_step|write.(in_place-.*|update-(?!fill).*|scale_a_part-.*|random|transpose_in_place)"
    r"|write.(through-rows|through-columns|zero_a_part-columns)"
)


def unexplained(folder, limits, refusals=None):
    return [
        f"{cell.id}: {cell.outcome}: {cell.message}"
        for cell in load_results(folder).cells
        if cell.outcome != "pass"
        and not (cell.outcome == "torch_limit" and cell.mode in limits.get(cell.case, ()))
        and not (cell.outcome == "unsupported" and refusals and refusals.fullmatch(cell.case))
    ]


def test_the_reference_passes(tmp_path):
    done = python("-m", "pytest", "-n", "auto", "cases/", "--device=cpu", f"--report={tmp_path}", cwd=ROOT)
    assert unexplained(tmp_path, SUBCLASS_LIMITS, REFUSALS) == []
    assert done.returncode == 0
    cells = load_results(tmp_path).cells
    assert all(cell.outcome == "unsupported" for cell in cells if REFUSALS.fullmatch(cell.case))
    assert all(cell.graphs for cell in cells if cell.outcome == "pass" and cell.mode != "eager")


def test_a_plain_tensor_passes(tmp_path):
    done = torchconform(
        "run", "--subject=dense", "--device=cpu", "--mode=eager", "--mode=aot_eager", "--dtype=bfloat16", cwd=tmp_path
    )
    assert unexplained(tmp_path / "conformance-report", PLAIN_LIMITS) == []
    assert done.returncode == 0


def test_the_wrapper_controls_excuse_only_these_in_eager_mode(tmp_path):
    """Whatever a control fails, no subject can be blamed for."""
    (tmp_path / "c.py").write_text("from torchconform.control import CONTROLS\n_, plain, function = CONTROLS.values()")
    torchconform("run", "--subject=c:plain", "--subject=c:function", "--mode=eager", "--dtype=float32", cwd=tmp_path)
    cells = load_results(tmp_path / "conformance-report").cells
    excused = {cell.case for cell in cells if cell.outcome not in ("pass", "unsupported")}
    assert excused <= {"context.export", "context.op_in_inference_mode-t", "serialize.view-rows"}


@pytest.mark.parametrize("subject", ["rowwise:make", "affine:make"])
def test_a_small_sound_subclass_is_not_blamed(tmp_path, subject):
    options = ["--device=cpu", "--mode=eager", "--dtype=float16", f"--report={tmp_path}"]
    done = torchconform("run", f"--subject={subject}", *options, cwd=ROOT / "tests" / "planted")
    assert done.returncode == 0, done.stdout
