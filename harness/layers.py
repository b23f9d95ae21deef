"""Converting the linear layers of a model, and reading their weights back. Repro scripts quote this."""

from collections.abc import Callable
from typing import Any

import torch


def converted(convert: Callable[..., Any], model: torch.nn.Module) -> Any:
    return result if isinstance(result := convert(model), torch.nn.Module) else model


def converted_weight(convert: Callable[..., Any], dense: torch.Tensor) -> torch.Tensor:
    model = torch.nn.Sequential(torch.nn.Linear(dense.shape[-1], len(dense), bias=False, device="meta"))
    model[0].weight = torch.nn.Parameter(dense.detach().clone())
    return converted(convert, model).get_submodule("0").weight.detach()


def linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}


@torch.no_grad()
def weight_from_outputs(layer: Any, features: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    """What a layer multiplies by, however it stores that."""
    # Adding a bias and taking it away again would round the values.
    no_bias = {name: torch.zeros_like(tensor) for name, tensor in layer.named_parameters() if name == "bias"}
    columns, at_zero = [], None
    for places in torch.arange(features, device=device).split(512):
        x = (places[:, None] == torch.arange(features, device=device)).to(dtype)
        at_zero = torch.func.functional_call(layer, no_bias, x * 0)[0] if at_zero is None else at_zero
        columns.append((torch.func.functional_call(layer, no_bias, x) - at_zero).t().to(dtype))
    return torch.cat(columns, dim=1)


class PackedLinear(torch.nn.Module):
    """The layer that a parameter of packed bytes is tried in, if it brings none of its own."""

    def __init__(self, weight: torch.Tensor, bias: Any, read: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, torch.nn.Parameter) else torch.nn.Parameter(weight, False)
        self.bias, self.read = bias, read

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.read(self.weight).to(x.dtype), self.bias)

    def __getstate__(self) -> dict[str, Any]:
        # A lambda cannot be pickled, and that is no fault of the parameter's.
        _READERS[id(self.read)] = self.read
        return vars(self) | {"read": id(self.read)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"read": _READERS[state["read"]]})


_READERS: dict[int, Callable[[Any], torch.Tensor]] = {}


def pack_layers(build: Callable[..., Any], read: Callable[..., Any], model: torch.nn.Module) -> None:
    weights = {layer: build(layer.weight.detach()) for layer in linear_layers(model).values()}
    # Returning a plain tensor declines a layer.
    packed = {
        layer: PackedLinear(w, layer.bias, read)
        for layer, w in weights.items()
        if type(w) not in (torch.Tensor, torch.nn.Parameter)
    }
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer in packed:
            model.set_submodule(name, packed[layer])
