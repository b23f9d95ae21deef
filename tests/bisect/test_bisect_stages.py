from bisect_fixtures import CELL, FAULTY, SOUND, torchconform, write

PLANTED = """
from torch._inductor.lowering import lowerings

lowerings[torch.ops.aten.tanh.default] = lowerings[torch.ops.aten.sigmoid.default]
"""
CASE = """
    import torch.nn.functional as F

    def test_chain(cell):
        "Elementwise ops follow a linear."
        x, weight = cell.dense(8, 128, std=0.1), cell.subclass(256, 128)
        cell.assert_matches_dense(lambda x, w: F.linear(x, w).sin().tanh().cos(), x, weight)
"""


def test_a_fault_planted_in_one_lowering_is_named(shared_kernels):
    write("tiny.py", SOUND + PLANTED)
    write("own.py", CASE)
    done = torchconform("bisect", CELL._replace(case="own.chain", mode="inductor"), "--stages", "--cases=own.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "First bad stage: `Inductor`, in the lowering of `tanh`"
    assert "- `aot_eager` gives `pass`" in done.stdout
    assert all(line.startswith(("Running", "Confirming", "Trying")) for line in done.stderr.strip().splitlines())


def test_a_fault_in_eager_mode_is_not_laid_on_the_compiler():
    write("tiny.py", FAULTY)
    done = torchconform("bisect", CELL._replace(mode="dynamo"), "--stages")
    assert done.stdout.splitlines()[-1] == "First bad stage: `eager`, so the compiler is not the cause"
