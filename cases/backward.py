"""Gradients, and what is kept in memory to compute them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torchconform import Cell, eager_only, part_of, settings
from torchconform.checks import assert_close, assert_updated, overwrite, rounding, visible_inner_tensors

USES = ("gradients",)


def test_input_grad(cell: Cell) -> None:
    """The gradient of F.linear reaches its input.

    The input's gradient is grad @ weight, with no transpose.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(128, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)


def test_bias_grad(cell: Cell) -> None:
    """The gradient of F.linear reaches its bias, also when the input needs none."""
    x, weight, bias = cell.dense(8, 128), cell.subclass(256, 128), cell.dense(256, requires_grad=True)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, bias)


def test_batched(cell: Cell) -> None:
    """Gradients are right for a batched input: the bias's is summed over every leading dimension."""
    x, weight = cell.dense(2, 4, 128, requires_grad=True), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, cell.dense(256, requires_grad=True))


def test_strided_gradient(cell: Cell) -> None:
    """Gradients are right when the output's gradient is not contiguous.

    Use reshape on it, and not view.
    """
    x, weight = cell.dense(2, 4, 128, requires_grad=True), cell.subclass(256, 128)
    bias = cell.dense(256, requires_grad=True)
    output = cell.run(lambda x, w, b: F.linear(x, w, b), x, weight, bias)
    (output.transpose(0, 1) * cell.dense(4, 2, 256)).sum().backward()
    cell.assert_agrees([x.grad, bias.grad], "the gradient")


def test_vector(cell: Cell) -> None:
    """Gradients are right for an input with no batch dimension."""
    x, weight = cell.dense(128, requires_grad=True), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w, b: F.linear(x, w, b), x, weight, cell.dense(256, requires_grad=True))


def test_matmul(cell: Cell) -> None:
    """The gradient of a product with the weight reaches the other factor."""
    x, weight = cell.dense(8, 256, requires_grad=True), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: x @ w, x, weight)


def test_weight_used_twice(cell: Cell) -> None:
    """Gradients are right when one weight is used twice in a row."""
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(128, 128, std=0.1)
    cell.assert_matches_dense(lambda x, w: F.linear(F.linear(x, w), w), x, weight, depth=2)


@part_of("training")
def test_weight_grad(cell: Cell) -> None:
    """A weight that trains gets the dense weight's gradient."""
    x, weight = cell.dense(2, 4, 128, requires_grad=True), cell.subclass(128, 128, requires_grad=True)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)


@part_of("training")
def test_accumulates(cell: Cell) -> None:
    """A weight's gradients add up over two backward passes."""
    weight, linear = cell.subclass(256, 128, requires_grad=True), cell.compile(lambda x, w: F.linear(x, w))
    for _ in range(2):
        (linear(cell.dense(8, 128), weight) * cell.dense(8, 256)).sum().backward()
    cell.assert_agrees(weight.grad, "the gradient", depth=2)


@part_of("training")
def test_optimizer_step(cell: Cell) -> None:
    """A step of SGD moves a weight that trains."""
    weight = torch.nn.Parameter(cell.subclass(256, 128, requires_grad=True).detach())
    output = cell.run(lambda x, w: F.linear(x, w), cell.dense(8, 128), weight)
    (output * cell.dense(8, 256)).sum().backward()
    assert weight.grad is not None, "the weight got no gradient"
    before = cell.read(weight)
    expected = before - 0.5 * cell.read(weight.grad)
    torch.optim.SGD([weight], lr=0.5).step()
    assert_updated(cell, cell.read(weight), before, expected, "the weight after the step")


@settings(cannot_join=True)
def test_checkpoint(cell: Cell) -> None:
    """Gradients are right under activation checkpointing."""
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128, std=0.1)
    cell.assert_matches_dense(lambda x, w: checkpoint(_layer, x, w, use_reentrant=False), x, weight, depth=3)


def _layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.linear(x, weight).square()


@eager_only
def test_twice(cell: Cell) -> None:
    """A graph that is retained gives the same gradient again."""
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    output, grad = F.linear(x, weight), cell.dense(8, 256)
    for _ in range(2):
        cell.assert_agrees(torch.autograd.grad(output, x, grad, retain_graph=True), "the gradient")


@eager_only
@settings(cannot_join=True)
def test_second_order(cell: Cell) -> None:
    """The gradient can be differentiated again.

    Write the backward with differentiable ops.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128, std=0.1)
    (grad,) = torch.autograd.grad(_layer(x, weight).sum(), x, create_graph=True)
    cell.assert_agrees(torch.autograd.grad((grad * cell.dense(8, 128)).sum(), x), "the gradient", depth=3)


@settings(harm="cost")
def test_saved_bytes(cell: Cell) -> None:
    """Backward keeps the weight as it is stored, and no dense copy (Lightning-AI/lightning-thunder#1489).

    Dequantize again in the backward. Under compile the partitioner may still choose to save the dense
    value, unless that dequantization depends on the incoming gradient.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    output, saved = _run_and_watch(cell, x, weight)
    held = saved + _attributes(output.grad_fn)
    assert held, "nothing was seen to be kept for backward, though the gradient needs the weight"
    extra = sum(size for address, size in _storages(held).items() if address not in _storages([x, weight]))
    stored, dense = sum(_storages([weight]).values()), weight.numel() * weight.dtype.itemsize
    # A subclass that does not compress has no saving to lose.
    allowed = dense - 1 if stored < dense else stored
    assert extra <= allowed, f"{extra:,} bytes are kept for backward, beside a weight that is stored in {stored:,}"
    (output * cell.dense(8, 256)).sum().backward()
    cell.assert_agrees(x.grad, "the gradient")


@settings(harm="cost")
def test_saves_through_hooks(cell: Cell) -> None:
    """What backward needs is saved where saved_tensors_hooks see it (pytorch/ao#323).

    Use ctx.save_for_backward, and not an attribute of ctx.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    _, saved = _run_and_watch(cell, x, weight)
    assert _storages(saved).keys() - _storages([x]).keys(), "the hooks saw nothing of the weight"


@settings(harm="values")
def test_write_before_backward(cell: Cell) -> None:
    """A write to the weight between forward and backward raises, or leaves the gradient right (pytorch/ao#323).

    Use ctx.save_for_backward, which checks the weight's version.
    """
    x, weight, grad = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128), cell.dense(8, 256)
    loss = (cell.run(lambda x, w: F.linear(x, w), x, weight) * grad).sum()
    right = grad @ cell.read(weight)
    overwrite(cell, weight)
    try:
        loss.backward()
    except RuntimeError as error:
        if "modified" not in str(error):
            raise
        assert x.grad is None, "backward raised, but stored a gradient first"
    else:
        assert x.grad is not None, "the input got no gradient"
        found, stale = cell.read(x.grad), grad @ cell.read(weight)
        assert (found - stale).norm() > right.norm() / 4, (
            "the gradient comes from the new values, and nothing was raised"
        )
        assert_close(found, right, rounding(cell.dtype) + cell.subject.tolerance, "the gradient")


def _run_and_watch(cell: Cell, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    saved = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return cell.run(lambda x, w: F.linear(x, w), x, weight), saved


def _attributes(node: Any) -> list[torch.Tensor]:
    """The tensors that custom autograd functions keep on their ctx, out of the hooks' sight."""
    own = [value for value in getattr(node, "__dict__", {}).values() if isinstance(value, torch.Tensor)]
    return own + [tensor for parent, _ in getattr(node, "next_functions", ()) for tensor in _attributes(parent)]


def _storages(tensors: list[torch.Tensor]) -> dict[int, int]:
    storages = [inner.untyped_storage() for tensor in tensors for inner in visible_inner_tensors(tensor).values()]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
