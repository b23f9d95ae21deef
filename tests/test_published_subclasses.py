"""Real defects of published subclasses show as failing cells. docs/findings.md lists them."""

from importlib.metadata import version

import pytest
from driving import judging
from packaging.version import Version

from torchconform.reports.analysis.findings import find, title

# A cell, and words of its message.
DEFECTS = {
    "torchao-nf4/linear.keyword_bias/float32/cpu/eager": "values differ",
    "torchao-nf4/linear.product-x_w/float32/cpu/eager": "values differ",
    "torchao-nf4/view.op-t/float32/cpu/eager": "shape [256, 128]",
    "torchao-nf4/view.op-reshape/float32/cpu/eager": "shape [256, 128]",
    "torchao-nf4/empty_like.own_memory/float32/cpu/eager": "the source, after a write",
    "torchao-nf4/empty_like.device/float32/cpu/eager": "scaler_mean, nf4",
    "torchao-nf4/alias.copy-clone/float32/cpu/eager": "values differ",
    "torchao-nf4/factory.zeros-new_zeros/float32/cpu/eager": "nan",
    "torchao-nf4/module.to_dtype/float32/cpu/eager": "reads back as torch.float32",
    "torchao-nf4/build.scaled-tiny/float16/cpu/eager": "relative error",
    "torchao-nf4/serialize.shape-small/float32/cpu/eager": "divisible",
    "torchao-nf4/unroll.built_in_the_graph/float32/cpu/aot_eager": "TypeError when making fake tensor call",
    "torchao-int8/linear.keyword_bias/float32/cpu/eager": "values differ",
    "torchao-float8/build.constant_rows-zero/float32/cpu/eager": "nan",
    "torchao-float8/to.spelling-methods/float32/cpu/eager": "dtype",
    "torchao-bitnet/offload.layer/float32/cpu/eager": "not pinned",
    "quanto-int8/write.copy_from_subclass/float32/cpu/eager": "the target",
}
# Cells that one could wrongly blame on the subject, with their outcomes.
NO_DEFECTS = {
    # Its scales are of a dtype that safetensors loads only from a file.
    "torchao-mx/checkpoint.safetensors/bfloat16/cpu/eager": "pass",
    # The layer is read by running it, which FSDP takes for a forward pass.
    "torchao-bitnet/training.under_fsdp2/float32/cpu/eager": "pass",
    # Nothing can be loaded into it once it has run.
    "bitsandbytes-int8/checkpoint.restored-load/float32/cpu/eager": "pass",
    "torchao-float8-training/training.under_fsdp2/float32/cpu/eager": "not_run",
    # Its graphs take a device mesh, its ops run on fake tensors first, and `join` is no graph of its own.
    "dtensor-rows/unroll.graphs/float32/cpu/aot_eager": "pass",
    "dtensor-rows/transfer.blocking-copy/float32/cpu/eager": "pass",
    "dtensor-rows/training.compiled_step/float32/cpu/aot_eager": "pass",
    "masked/opinfo.op-__rpow__/float32/cpu/eager": "unsupported",
}
# Cells that one defect fails, and words of their finding's title.
ONE_FINDING = {
    "cuts its result off": ("torchao-int8-dynamic", "eager", "backward.input_grad", "backward.batched"),
    "gives the wrong view": ("torchao-int8-training", "eager", "view.op-view", "view.op-as_strided"),
    "collective mismatch": ("torchao-float8-training", "eager", "fsdp2.shard-uneven", "fsdp2.uneven"),
    "no __tensor_flatten__": ("masked", "dynamo", "view.op-t", "ops.read-abs"),
    "differs from the dense call": ("masked", "eager", "opinfo.op-masked.std", "opinfo.op-masked.var"),
    "needs aten.as_strided": ("torchao-int8-dynamic", "aot_eager", "view.op-rows", "view.op-narrow"),
    "torch.load() raises": ("torchao-int8-training", "eager", "checkpoint.restored-load", "checkpoint.restored-meta"),
}
RANDOM_ROUNDING = "torchao-int8-training/opinfo.op-addcdiv/float32/cpu/eager"
TITLES = {
    "torchao-float8/opinfo.op-mm/float32/cpu/eager": "torch.mm ignores its argument out",
    "torchao-float8/alias.copy-contiguous_t/float32/cpu/eager": "Tensor.contiguous gives a result that shares memory",
    "torchao-intx/offload.data/float32/cpu/eager": "An assignment to .data leaves the old values",
    "torchao-intx/view.op-step/float32/cpu/eager": "assert step == 1",
}
SAVED_BYTES = "torchao-nf4/backward.saved_bytes/float32/cpu/inductor"


def cells_of(subject, mode, *cases):
    return [f"{subject}/{case}/float32/cpu/{mode}" for case in cases]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    cells = [*DEFECTS, *NO_DEFECTS, *TITLES, RANDOM_ROUNDING, SAVED_BYTES]
    cells += [cell for row in ONE_FINDING.values() for cell in cells_of(*row)]
    with judging(tmp_path_factory.mktemp("published"), cell=cells) as judged:
        yield judged


@pytest.mark.parametrize("cell", DEFECTS)
def test_shows_the_defect(judge, cell):
    result = judge(cell)
    assert result.failed
    assert DEFECTS[cell] in result.message


@pytest.mark.parametrize("cell", NO_DEFECTS)
def test_raises_no_false_alarm(judge, cell):
    result = judge(cell)
    assert result.outcome == NO_DEFECTS[cell], result.message


@pytest.mark.parametrize("words", ONE_FINDING)
def test_one_defect_is_one_finding(judge, words):
    (finding,) = find(map(judge, cells_of(*ONE_FINDING[words])))
    assert len(finding.cells) == 2
    assert words in title(finding.example)


@pytest.mark.parametrize("cell", TITLES)
def test_the_title_says_what_happened(judge, cell):
    assert TITLES[cell] in title(judge(cell))


def test_rounding_at_random_among_outliers_is_no_wrong_value(judge):
    # Its addcdiv_ stores sums well. What is left is that it recurses for ever on a plain target.
    assert judge(RANDOM_ROUNDING).check == "raised RecursionError"


def test_the_dense_weight_is_saved_until_the_partitioner_changed(judge):
    assert judge(SAVED_BYTES).outcome == ("wrong" if Version(version("torch")).release < (2, 14) else "pass")
