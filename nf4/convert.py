"""From dense tensors and modules to NF4."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from torchconform.nf4.storage import Grid, Packed
from torchconform.nf4.tensor import NF4Tensor, describe

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_BLOCK_SIZE = 2**20


def to_nf4(tensor: Tensor, block_size: int = 64, scaler_block_size: int = 256) -> NF4Tensor:
    """Quantize `tensor`. The result is contiguous, has the same dtype, and does not require grad.

    Each `block_size` values share a scale, and each `scaler_block_size` of those scales share another.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_nf4 takes a tensor, not {type(tensor).__name__}.")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"to_nf4 takes float16, bfloat16, float32 or float64, not {tensor.dtype}.")
    if not isinstance(block_size, int) or block_size < 2 or block_size % 2:
        raise ValueError(f"block_size must be a positive even integer, not {block_size!r}.")
    if not isinstance(scaler_block_size, int) or scaler_block_size < 1:
        raise ValueError(f"scaler_block_size must be a positive integer, not {scaler_block_size!r}.")
    if max(block_size, scaler_block_size) > MAX_BLOCK_SIZE:  # Partial blocks and groups are padded.
        raise ValueError(f"block_size and scaler_block_size must be at most {MAX_BLOCK_SIZE}.")
    values = tensor.detach()
    if isinstance(values, NF4Tensor):
        values = values.dequantize()
    packed = Packed.quantize(values.reshape(-1), Grid(block_size, scaler_block_size))
    stride = torch.empty(tensor.shape, device="meta").stride()
    return NF4Tensor(*packed.tensors, describe(packed, tensor.dtype, 0), tensor.shape, stride)


def quantize_linears(
    module: nn.Module, *, skip: Collection[str] = (), block_size: int = 64, scaler_block_size: int = 256
) -> nn.Module:
    """Give every `nn.Linear` in `module` a frozen NF4 weight, in place, and return `module`.

    `skip` names linears to leave dense, as `named_modules` does. A weight that is tied to another kind
    of layer, such as an embedding, stays dense too. Linears that share a weight go on sharing it.
    """
    layers = dict(module.named_modules(remove_duplicate=False))
    linears = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Linear)}
    if unknown := sorted(set(skip) - linears.keys()):
        raise ValueError(f"skip names {unknown[0]!r}, which is no nn.Linear of this module.")
    stay_dense = {
        id(parameter)
        for name, layer in layers.items()
        if name in skip or name not in linears
        for parameter in layer.parameters(recurse=False)
    }
    sharing: dict[int, list[nn.Linear]] = {}
    for linear in linears.values():
        if id(linear.weight) not in stay_dense and not isinstance(linear.weight, NF4Tensor):
            sharing.setdefault(id(linear.weight), []).append(linear)
    for owners in sharing.values():
        weight = nn.Parameter(to_nf4(owners[0].weight, block_size, scaler_block_size), requires_grad=False)
        for linear in owners:
            linear.weight = weight
    return module
