"""Every op of PyTorch's OpInfo database, read from the installed torch. docs/opinfo.md has the details."""

from torchconform import Cell, each, settings
from torchconform.opinfo.samples import Op, all_ops
from torchconform.opinfo.sweep import sweep


@settings(own_twin=True, runs_once=True)
@each(all_ops())
def test_op(cell: Cell, op: Op) -> None:
    """An op gives, and writes, what it does with the subject's dense values. Or it is refused.

    Pass every argument on to the op on the dequantized values, and store or refuse whatever it writes.
    """
    sweep(cell, op)
