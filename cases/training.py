"""Training the subclass itself. Storing a step rounds it, so each step is held to a dense one from the same values."""

import io
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from torchconform import Cell, each, eager_only, part_of, settings
from torchconform.cases._models import TRAINING_DTYPES, frozen_layer, linear_with
from torchconform.cases._ranks import shard, whole_values
from torchconform.checks import assert_close, assert_updated, rounding

COMPILE_IN_ONE_DTYPE = True
USES = ("training",)
essential = settings(essential=True, dtypes=TRAINING_DTYPES)

# The steps are large, so that they show in a coarse format too.
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.2, momentum=0.9),
    "adamw": lambda weights: torch.optim.AdamW(weights, lr=0.5, weight_decay=0.2, foreach=False),
}
ON_THE_WAY = {
    "contiguous": lambda w: w.t().contiguous().t(),
    "clone": lambda w: w.clone(),
    "to": lambda w: w.to(w.dtype, copy=True),
    "rows": lambda w: w[128:],
}


def _layer(cell: Cell) -> nn.Linear:
    if not cell.subject.is_layer:
        return linear_with(cell.subclass(256, 128, requires_grad=True).detach()).requires_grad_()
    layer = frozen_layer(cell, std=1, bias=False)
    weight: Any = getattr(layer, "weight", None)
    if not isinstance(weight, nn.Parameter) or (weight.shape, weight.dtype) != ((256, 128), cell.dtype):
        raise SkipTest("the layer has no parameter of the dense shape and dtype to train")
    weight.requires_grad_()
    return layer


class Training:
    """A layer and its optimizer, beside a dense weight with the same optimizer."""

    def __init__(self, cell: Cell, layer: nn.Linear, make_optimizer: Callable[..., Any], forward: Any = None) -> None:
        self.cell, self.layer, self.forward = cell, layer, cell.compile(layer) if forward is None else forward
        self.dense = nn.Parameter(self.values())
        self.optimizer, self.dense_optimizer = make_optimizer([layer.weight]), make_optimizer([self.dense])
        self.tolerance = 2 * (rounding(cell.dtype) + cell.subject.tolerance)

    def values(self) -> torch.Tensor:
        cell = self.cell
        if not cell.subject.is_layer:
            return whole_values(cell, self.layer.weight)
        if not isinstance(self.forward, FSDPModule):
            return cell.read_layer(self.layer, 128)
        # A layer is read by running it, which needs the whole weight. The optimizer needs the shard back.
        self.forward.unshard()
        values = cell.read_layer(self.layer, 128)
        self.forward.reshard()
        return values

    def backward(self) -> None:
        x, gradient = self.cell.dense(8, 128), self.cell.dense(8, 256)
        output, expected = self.forward(x), F.linear(x, self.dense)
        assert_close(self.cell.read(output), expected.detach(), self.tolerance, "the output", depth=2)
        for result in (output, expected):
            (result * gradient).sum().backward()

    def step(self, take_step: Callable[[], object] | None = None) -> None:
        cell, weight, dense = self.cell, self.layer.weight, self.dense
        assert weight.grad is not None, "the weight got no gradient"
        assert dense.grad is not None
        gradient, before = whole_values(cell, weight.grad), dense.detach().clone()
        assert_close(gradient, dense.grad, self.tolerance, "the gradient", depth=2)
        # AdamW's first step is the gradient's sign, which rounding can flip.
        dense.grad = gradient
        (take_step or self.optimizer.step)()
        self.dense_optimizer.step()
        after = self.values()
        assert_updated(cell, after, before, dense.detach(), "the weight after the step", writes=2)
        dense.data, dense.grad = after, None
        self.optimizer.zero_grad()

    def run(self, steps: int = 2, take_step: Callable[[], object] | None = None) -> None:
        for _ in range(steps):
            self.backward()
            self.step(take_step)


@essential
@each(OPTIMIZERS)
def test_step(cell: Cell, optimizer: Callable[..., Any]) -> None:
    """An optimizer moves the weight as it moves a dense one.

    It writes with add_, mul_, lerp_ and addcdiv_. Its state comes from zeros_like, and must not be stored coarsely.
    """
    Training(cell, _layer(cell), optimizer).run()


@essential
def test_accumulates_and_clips(cell: Cell) -> None:
    """Gradients of several batches add up, and clip_grad_norm_ scales them, before the step."""
    training = Training(cell, _layer(cell), OPTIMIZERS["sgd"])
    for _ in range(3):
        training.backward()
    norm, expected = (nn.utils.clip_grad_norm_([w], 400) for w in (training.layer.weight, training.dense))
    assert_close(cell.read(norm), expected, training.tolerance, "the gradient's norm", depth=2)
    training.step()


@settings(modes=("eager",), dtypes=TRAINING_DTYPES)
def test_foreach(cell: Cell) -> None:
    """AdamW with foreach moves the weight as it moves a dense one.

    The _foreach ops write to lists of tensors. A check of the first argument alone misses that.
    """
    Training(cell, _layer(cell), lambda weights: torch.optim.AdamW(weights, lr=0.5, foreach=True)).run()


@settings(dtypes=TRAINING_DTYPES, may_break=True, runs_once=True)
def test_compiled_step(cell: Cell) -> None:
    """A compiled step of AdamW moves the weight as an eager one moves a dense weight."""
    layer = _layer(cell)
    training = Training(cell, layer, OPTIMIZERS["adamw"], forward=layer)
    training.run(take_step=cell.compile(lambda: training.optimizer.step()))


@settings(modes=("eager",), dtypes=TRAINING_DTYPES)
@part_of("checkpoint")
def test_resumes(cell: Cell) -> None:
    """An optimizer that was saved and loaded goes on as if it had not stopped."""
    training = Training(cell, _layer(cell), OPTIMIZERS["adamw"])
    training.run(steps=1)
    torch.save(training.optimizer.state_dict(), file := io.BytesIO())
    training.optimizer = OPTIMIZERS["adamw"]([training.layer.weight])
    training.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    training.run(steps=1)


@eager_only
@each(ON_THE_WAY)
def test_gradient_through(cell: Cell, op: Callable[..., Any]) -> None:
    """The gradient comes back to the weight through a copy or a view of it.

    A method that is overridden, or handled in __torch_function__, runs above autograd, and can cut the graph.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128, requires_grad=True)
    cell.assert_matches_dense(lambda x, w: F.linear(x, op(w)), x, weight)


@settings(ranks=2, dtypes=TRAINING_DTYPES)
@part_of("ddp")
def test_under_ddp(cell: Cell) -> None:
    """Under DistributedDataParallel, AdamW moves the weight as it moves a dense one."""
    layer = _layer(cell)
    Training(cell, layer, OPTIMIZERS["adamw"], DistributedDataParallel(cell.compile(layer))).run()


@settings(ranks=2, dtypes=TRAINING_DTYPES, may_break=True)
@part_of("fsdp2")
def test_under_fsdp2(cell: Cell) -> None:
    """Under fully_shard, AdamW moves each shard, and the next all-gather has the new values."""
    layer = _layer(cell)
    Training(cell, layer, OPTIMIZERS["adamw"], shard(cell, cell.compile(layer))).run()
