"""Real defects of published subclasses show as failing cells. docs/findings.md lists them."""

from importlib.metadata import version

import pytest
from driving import judging
from packaging.version import Version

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
    "quanto-int8/write.copy_from_subclass/float32/cpu/eager": "the target",
}
SAVED_BYTES = "torchao-nf4/backward.saved_bytes/float32/cpu/inductor"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    with judging(tmp_path_factory.mktemp("published"), cell=[*DEFECTS, SAVED_BYTES]) as judged:
        yield judged


@pytest.mark.parametrize("cell", DEFECTS)
def test_shows_the_defect(judge, cell):
    result = judge(cell)
    assert result.failed
    assert DEFECTS[cell] in result.message


def test_the_dense_weight_is_saved_until_the_partitioner_changed(judge):
    assert judge(SAVED_BYTES).outcome == ("wrong" if Version(version("torch")).release < (2, 14) else "pass")
