"""Sending what backward needs to pinned host memory, and back."""

from unittest import SkipTest

import torch
import torch.nn.functional as F

from torchconform import Cell
from torchconform.checks import assert_pinned, visible_inner_tensors
from torchconform.trial.pinning import allow_pinning

COMPILE_IN_ONE_DTYPE = True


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


def test_pin_memory(cell: Cell) -> None:
    """Saved tensors can be moved with to("cpu") and pin_memory(), and brought back."""
    allow_pinning()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        host = tensor.detach().to("cpu").pin_memory()
        assert_pinned(host)
        return host

    _check_offloading(cell, torch.autograd.graph.saved_tensors_hooks(pack, lambda host: host.to(cell.device)))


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
