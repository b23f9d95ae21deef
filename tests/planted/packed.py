"""A sound converted layer, whose parameter is its int8 codes and not a tensor of the dense dtype."""

import torch
import torch.nn.functional as F
from torch import nn

from torchconform import Subject


class Codes(nn.Parameter):
    def __new__(cls, codes, bits):
        self = torch.Tensor._make_subclass(cls, codes, False)
        self.bits = bits
        return self

    def __deepcopy__(self, memo):
        return Codes(self.data.clone(), self.bits)

    def __reduce_ex__(self, protocol):
        return Codes, (self.data, self.bits)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func is torch.chunk:
            return tuple(Codes(part, args[0].bits) for part in result)
        return Codes(result, args[0].bits) if func is torch.Tensor.to else result


class CodesLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        values = layer.weight.detach().float()
        scale = values.abs().amax(dim=1, keepdim=True).clamp(min=1e-6) / 127
        self.codes, self.bias = Codes((values / scale).round().to(torch.int8), 8), layer.bias
        # As integers, so that a cast of the layer leaves them alone.
        self.register_buffer("scale", scale.view(torch.int32))

    def _load_from_state_dict(self, *arguments):
        # With assign=True, PyTorch puts a plain parameter in its place.
        super()._load_from_state_dict(*arguments)
        self.codes = Codes(self.codes.data, 8)

    def forward(self, x):
        weight = self.codes * self.scale.view(torch.float32)
        return F.linear(x, weight.to(x.dtype), self.bias)


def convert(model):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, CodesLinear(layer))


make = Subject.from_model(convert)
