"""Sending a weight, or what backward needs, to the host and back."""

from unittest import SkipTest

import torch
import torch.nn.functional as F

from torchconform import Cell, eager_only, part_of, settings
from torchconform.cases._models import frozen_layer, weight_layer
from torchconform.checks import assert_on_device, assert_pinned, visible_inner_tensors
from torchconform.trial.pinning import allow_pinning

COMPILE_IN_ONE_DTYPE = True
USES = ("offload",)


@settings(essential=True, only_for="layers")
def test_layer(cell: Cell) -> None:
    """A converted layer computes after its tensors have been pinned, and each of them can leave its device whole."""
    allow_pinning()
    layer = frozen_layer(cell).to("cpu")
    for tensor in (*layer.parameters(), *layer.buffers()):
        tensor.data = tensor.data.pin_memory()
        # A wrapper may ignore the assignment, and would then compute right without ever having moved.
        assert_pinned(tensor.data)
    cell.assert_agrees(cell.run(layer.to(cell.device), cell.dense(8, 128)), "the output")
    for tensor in (*layer.parameters(), *layer.buffers()):
        assert_on_device(tensor.to("meta"), "meta")


@settings(essential=True, only_for="weights")
def test_module(cell: Cell) -> None:
    """A layer can leave its device between calls, and come back from a pinned copy, as offload hooks have it do."""
    allow_pinning()
    layer = weight_layer(cell).to("cpu")
    host = {name: tensor.pin_memory() for name, tensor in layer.state_dict().items()}
    assert_pinned(host["weight"])
    for _ in range(2):
        assert_on_device(layer.to("meta").weight, "meta")
        layer.load_state_dict({name: tensor.to(cell.device, copy=True) for name, tensor in host.items()}, assign=True)
        state = dict(layer.state_dict())
        cell.assert_agrees(
            cell.run(lambda x, s: F.linear(x, s["weight"], s["bias"]), cell.dense(8, 128), state), "the output"
        )


@settings(essential=True, only_for="weights", harm="values")
def test_data(cell: Cell) -> None:
    """After weight.data = other, the layer computes with the other tensor (huggingface/diffusers#12610).

    That swaps the wrapper's C++ tensor, and leaves its attributes. Override the setter of `data`, and move them too.
    """
    layer, other = weight_layer(cell), cell.subclass(256, 128, std=0.3)
    forward = cell.compile(layer)
    forward(cell.dense(8, 128))
    before = cell.read(layer.weight)
    layer.weight.data = other.to("cpu")
    assert_on_device(layer.weight, "cpu")
    layer.weight.data = layer.weight.data.to(cell.device)
    assert not torch.equal(cell.read(layer.weight), before), "an assignment to .data leaves the old values in place"
    cell.assert_agrees(layer.weight, "the weight, after an assignment to its .data", exact=True)
    cell.assert_agrees(forward(cell.dense(8, 128)), "the output, after an assignment to the weight's .data")


@eager_only
def test_swap_tensors(cell: Cell) -> None:
    """torch.utils.swap_tensors exchanges two weights.

    Keep no weak reference to the wrapper, and no state outside its attributes.
    """
    first, second, x = cell.subclass(256, 128), cell.subclass(128, 128, std=3), cell.dense(8, 128)
    F.linear(x, first)
    torch.utils.swap_tensors(first, second)
    cell.assert_agrees([first, second], "a swapped weight", exact=True)
    cell.assert_agrees([F.linear(x, first), F.linear(x, second)], "a product with a swapped weight")


@part_of("gradients")
def test_hooks(cell: Cell) -> None:
    """Saved tensors can be copied into empty_like(pin_memory=True) and brought back (pytorch/ao#881).

    empty_like must take device and pin_memory, and copy_ must work across devices.
    """
    allow_pinning()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        assert_pinned(host)
        return host

    _check_offloading(cell, torch.autograd.graph.saved_tensors_hooks(pack, lambda host: host.to(cell.device)))


@settings(essential=True, only_for="weights")
@part_of("gradients")
def test_pin_memory(cell: Cell) -> None:
    """Saved tensors can be moved with to("cpu") and pin_memory(), and brought back."""
    allow_pinning()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        host = tensor.detach().to("cpu").pin_memory()
        assert_pinned(host)
        return host

    _check_offloading(cell, torch.autograd.graph.saved_tensors_hooks(pack, lambda host: host.to(cell.device)))


@part_of("gradients")
def test_save_on_cpu(cell: Cell) -> None:
    """save_on_cpu(pin_memory=True) gives the same gradients.

    It copies each saved tensor into a plain one, so a plain tensor's copy_ must accept the subclass.
    """
    _check_offloading(cell, torch.autograd.graph.save_on_cpu(pin_memory=True))


def _check_offloading(cell: Cell, hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    sizes = []

    def pack(tensor: torch.Tensor) -> object:
        sizes.append(tensor.numel())
        return hooks.pack_hook(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, hooks.unpack_hook):
        output = cell.run(lambda x, w: F.linear(x, w), x, weight)
    # With the original wiped, the gradient can be right only if it comes from a real copy.
    for inner in visible_inner_tensors(weight).values():
        if inner.numel() >= weight.shape[0]:
            inner.data.zero_()
    (output * cell.dense(8, 256)).sum().backward()
    cell.assert_agrees(x.grad, "the gradient, computed from the offloaded copy")
    if max(sizes, default=0) <= x.numel():
        # backward.saves_through_hooks blames the subject for that.
        raise SkipTest("the weight is not saved where hooks see it, so nothing of it was offloaded")
