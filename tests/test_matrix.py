"""The matrix itself, on subjects whose verdicts are known."""

import re
from pathlib import Path

import pytest
from driving import judging, python, torchconform, write

from torchconform.reports.format.uses import USES
from torchconform.reports.storage import load_results

ROOT = Path(__file__).parent.parent
# test_opinfo.py runs the sweep.
OWN_CASES = ["--device=cpu", "--exclude=opinfo"]
BELOW_DYNAMO = {"aot_eager", "inductor"}
# The only cells that may be torch_limit, so that a broken case cannot hide there. docs/rules.md says why.
PLAIN_LIMITS = {"pin_memory.inner_tensors": {"dynamo", *BELOW_DYNAMO}}
SUBCLASS_LIMITS = PLAIN_LIMITS | {
    "alias.inputs_that_alias": BELOW_DYNAMO,
    "backward.write_before_backward": BELOW_DYNAMO,
    "view.slice_of_sliced_input": BELOW_DYNAMO,
    "checkpoint.safetensors_whole": {"eager"},
    "compose.cond": {"dynamo", *BELOW_DYNAMO},
}
# What the reference refuses. docs/reference-nf4.md says why.
REFUSALS = re.compile(
    r"backward.optimizer_step|write.(in_place-.*|update-(?!fill|assign$).*|scale_a_part-.*|random|transpose_in_place)"
    r"|write.(through-rows|through-columns|zero_a_part-columns|load_in_parts-columns)"
    r"|training.(?!gradient_through).*|adapters.merge|ddp.(all_gather|collective-(?!broadcast).*)"
)


# A plain tensor has no __tensor_flatten__.
NOT_FOR_PLAIN = re.compile(
    r"flatten.(round_trip-.*|lists_every_tensor|metadata_.*)|dispatch.built_under_a_skipped_frame"
)


def unexplained(folder, limits, outcome, cases):
    return [
        f"{cell.id}: {cell.outcome}: {cell.message}"
        for cell in load_results(folder).cells
        if cell.outcome != "pass"
        and not (cell.outcome == "torch_limit" and cell.mode in limits.get(cell.case, ()))
        and not (cell.outcome == outcome and cases.fullmatch(cell.case))
    ]


def essential_cases():
    with judging(ROOT, mode=["inductor"], dtype=["float32"], exclude=["opinfo"]) as judged:
        return sorted({f"--case={case.name}" for _, case in judged.cases.values() if case.settings.essential})


def run_the_reference(folder, *options):
    """The cells that no test runs take ten minutes more. The test workflow's `matrix` job runs those."""
    done = python("-m", "pytest", "-n", "auto", "cases/", *options, *OWN_CASES, f"--report={folder}", cwd=ROOT)
    assert unexplained(folder, SUBCLASS_LIMITS, "unsupported", REFUSALS) == []
    assert done.returncode == 0
    results = load_results(folder)
    assert all(cell.outcome == "unsupported" for cell in results.cells if REFUSALS.fullmatch(cell.case))
    assert all(cell.graphs for cell in results.cells if cell.outcome == "pass" and cell.mode != "eager")
    return results


@pytest.mark.parametrize("mode", ["eager", "inductor"])
def test_the_reference_works_for_every_use_but_training(tmp_path, mode):
    more = ["--dtype=bfloat16"] if mode == "eager" else essential_cases()
    results = run_the_reference(tmp_path, f"--mode={mode}", "--dtype=float32", *more)
    uses = {(use.use, use.status) for use in results.uses}
    assert uses == {(use, "blocked" if use == "training" else "works") for use in USES}


def test_the_reference_passes_a_share_of_the_other_compiled_cells(tmp_path):
    assert len(run_the_reference(tmp_path, "--mode=aot_eager", "--dtype=float32", "--shard=1/4").cells) > 50


@pytest.mark.parametrize("part", ["--mode=eager", "--mode=aot_eager --shard=1/4"])
def test_a_plain_tensor_passes(tmp_path, part):
    done = torchconform("run", "--subject=dense", *OWN_CASES, *part.split(), "--dtype=bfloat16", cwd=tmp_path)
    assert unexplained(tmp_path / "conformance-report", PLAIN_LIMITS, "not_run", NOT_FOR_PLAIN) == []
    assert done.returncode == 0


def test_the_wrapper_controls_pass_in_eager_mode(tmp_path):
    """Whatever a control fails, no subject can be blamed for."""
    write(
        tmp_path / "c.py", "from torchconform.trial.controls import CONTROLS\n_, plain, function, _ = CONTROLS.values()"
    )
    torchconform(
        "run", "--subject=c:plain", "--subject=c:function", *OWN_CASES, "--mode=eager", "--dtype=float32", cwd=tmp_path
    )
    others = {
        (cell.case, cell.outcome)
        for cell in load_results(tmp_path / "conformance-report").cells
        if cell.outcome != "pass"
    }
    shares = ("share", "share_under-cpu_offload", "share_under-mixed_precision")
    without_hooks = {
        (f"fsdp2.{name}", "not_run") for name in ("checkpoint", "checkpoint_for_serving", "full_state_dict", *shares)
    }
    # An exported program cannot return a subclass once that is unrolled, and no wrapper has memory of its own.
    exports = ("context.export", "export.dynamic_batch-strict", "export.dynamic_batch-non_strict")
    limits = {(name, "torch_limit") for name in (*exports, "checkpoint.safetensors_whole", "compose.derivative-jvp")}
    assert others - limits == without_hooks


@pytest.mark.parametrize("subject", ["rowwise:make", "affine:make", "packed:make"])
def test_a_small_sound_subclass_is_not_blamed(tmp_path, subject):
    options = [*OWN_CASES, "--mode=eager", "--dtype=float16", f"--report={tmp_path}"]
    done = torchconform("run", f"--subject={subject}", *options, cwd=ROOT / "tests" / "planted")
    assert done.returncode == 0, done.stdout
