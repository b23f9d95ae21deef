"""The sweep of PyTorch's OpInfo database. Faults that it must catch are among the planted ones."""

from collections import Counter
from pathlib import Path

import pytest
from driving import judging, torchconform, write
from planted.faults import ON_DENSE, float24

from torchconform.reports.storage import load_results

BACKEND = """
import torch

def backend(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.sin):
        node.target = torch.cos
    graph.recompile()
    return graph
"""


def cells(subject, *ops, mode="eager"):
    return [f"{subject}/opinfo.op-{op}/float32/cpu/{mode}" for op in ops]


def test_the_guides_example_is_right_or_refuses(tmp_path):
    options = ["--subject=float24:make", "--case=opinfo", "--shard=1/3", "--device=cpu", f"--report={tmp_path}"]
    done = torchconform("run", *options, cwd=Path(__file__).parents[1] / "examples")
    assert done.returncode == 0, done.stdout


def test_the_reference_is_right_or_refuses(tmp_path):
    done = torchconform("run", "--case=opinfo", "--device=cpu", cwd=tmp_path)
    swept = load_results(tmp_path / "conformance-report").cells
    assert done.returncode == 0, done.stdout
    assert {(cell.mode, cell.dtype) for cell in swept} == {("eager", "float32")}
    outcomes = Counter(cell.outcome for cell in swept)
    assert outcomes["pass"] >= 590
    assert set(outcomes) == {"pass", "unsupported", "not_run"}
    by_op = {cell.case.removeprefix("opinfo.op-"): cell for cell in swept}
    assert (by_op["sin"].outcome, by_op["sin"].refused_op) == ("pass", "aten.sin_")
    assert (by_op["add"].outcome, by_op["add"].refused_op) == ("pass", "aten.add.out")
    assert (by_op["uniform"].outcome, by_op["uniform"].refused_op) == ("unsupported", "aten.uniform_")
    assert by_op["arange"].outcome == "not_run"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    quanto = cells("quanto-int8", "abs", "cos", "t", "unsqueeze", "nn.functional.embedding")
    with judging(tmp_path_factory.mktemp("sweep"), cell=[*quanto, *cells("torchao-nf4", "mm", "cos")]) as judged:
        yield judged


def test_ops_that_fail_through_one_fallback_share_a_cause(judge):
    results = [judge(cell) for cell in judge.cases if cell.startswith("quanto")]
    assert {(result.outcome, result.cause.partition(", at optimum/")[0]) for result in results} == {
        ("wrong", "A call leaves its target unchanged")
    }
    calls = {result.title.split()[0] for result in results}
    assert calls == {"aten.abs_", "aten.cos_", "aten.t_", "aten.unsqueeze_", "aten.embedding_renorm_"}


def test_a_block_format_gets_samples_that_it_takes(judge):
    wrong, refused = map(judge, cells("torchao-nf4", "mm", "cos"))
    assert "the subject [128, 128]" in wrong.message
    assert (refused.outcome, refused.refused_op) == ("unsupported", "aten.cos")


def test_a_subject_that_takes_no_sample_of_an_op_does_not_pass_it(tmp_path):
    imports = "from torchconform import Subject\nfrom torchconform.nf4 import to_nf4"
    write(tmp_path / "mine.py", f"{imports}\nit = Subject(to_nf4, shapes=lambda shape: shape == (256, 128))")
    with judging(tmp_path, cell=(ids := cells("mine:it", "cos"))) as judged:
        assert (judged(ids[0]).outcome, "takes none of its samples" in judged(ids[0]).message) == ("not_run", True)


def test_the_sample_that_crashes_has_a_repro(tmp_path):
    crash = "    if op is aten.cos_.default:\n        __import__('os').abort()\n"
    (fault := float24("aborts", "", ON_DENSE, crash + ON_DENSE)).write(tmp_path)
    with judging(tmp_path, cell=(ids := cells(fault.subject, "cos"))) as judged:
        result = judged(ids[0])
        repro = judged.engine.repro(judged.cases[ids[0]][1], result)
    assert (result.outcome, repro.fails, "t0.cos_()" in repro.script) == ("crash", True, True)


def test_plain_tensors_do_not_excuse_a_backend(tmp_path):
    write(tmp_path / "lib" / "swaps.py", BACKEND)
    write(tmp_path / "lib" / "swaps-1.dist-info" / "METADATA", "Name: swaps\nVersion: 1\n")
    write(
        tmp_path / "lib" / "swaps-1.dist-info" / "entry_points.txt", "[torch_dynamo_backends]\nswaps = swaps:backend\n"
    )
    with judging(tmp_path / "lib", cell=(ids := cells("dense", "sin", "tanh", mode="swaps"))) as judged:
        assert [(result.outcome, result.stage) for result in map(judged, ids)] == [("wrong", "swaps"), ("pass", "")]


def test_a_sample_that_rounding_decides_blames_no_compiler_and_a_break_has_a_repro(tmp_path):
    ids = cells("dense", "masked.prod", "narrow", mode="aot_eager") + cells("nf4", "norm", mode="inductor")
    with judging(tmp_path, cell=ids) as judged:
        overflows, breaks, long_sum = map(judged, ids)
        assert (overflows.outcome, long_sum.outcome, breaks.check) == ("pass", "pass", "graph break")
        assert judged.engine.repro(judged.cases[ids[1]][1], breaks).fails
