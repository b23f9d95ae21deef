"""The reference tensor subclass: a weight in QLoRA's 4-bit NormalFloat format.

Read it in this order. `tensor` is the wrapper, and `ops` and `writes` give the operators their meaning. `storage`
keeps the codes, and `codec` turns values into codes and back. `fast` and `distributed` can wait.
"""

# Importing these registers their operators.
from torchconform.nf4 import ops, writes  # noqa: F401
from torchconform.nf4.convert import quantize_linears, to_nf4
from torchconform.nf4.distributed import collectives  # noqa: F401
from torchconform.nf4.fast import matmul  # noqa: F401
from torchconform.nf4.tensor import NF4Tensor

__all__ = ["NF4Tensor", "quantize_linears", "to_nf4"]
