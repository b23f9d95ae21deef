"""The reference tensor subclass: a weight in QLoRA's 4-bit NormalFloat format.

Read it in this order. `codec` turns values into codes and back, `storage` keeps the codes, and `tensor`
wraps them in a `torch.Tensor`. `ops`, `writes` and `matmul` give the operators their meaning.
"""

from torchconform.nf4 import collectives, matmul, ops, writes  # noqa: F401  (importing them registers their operators)
from torchconform.nf4.convert import quantize_linears, to_nf4
from torchconform.nf4.tensor import NF4Tensor

__all__ = ["NF4Tensor", "quantize_linears", "to_nf4"]
