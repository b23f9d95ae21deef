"""AOTAutograd unrolls subclasses into their inner tensors, and rebuilds them around the graphs."""

from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition

from torchconform import Cell, part_of, settings
from torchconform.checks import (
    assert_close,
    assert_is_linear,
    assert_resembles,
    assert_same_type,
    inner_tensors,
    rounding,
)

COMPILE_IN_ONE_DTYPE = True


@settings(modes=("aot_eager",))
@part_of("gradients")
def test_graphs(cell: Cell) -> None:
    """The forward and backward graphs take the inner tensors, and hold no subclass and no weight as a constant.

    Name every tensor in __tensor_flatten__.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)
    if not cell.is_compiled:
        return
    forward, backward = _graphs(F.linear, x, weight)
    # A graph may also take objects, such as a device mesh.
    taken = sum(isinstance(node.meta.get("val"), torch.Tensor) for node in forward.graph.find_nodes(op="placeholder"))
    given = 1 + len(inner_tensors(weight))
    assert taken == given, f"the forward graph takes {taken} tensors, and the input and the weight hold {given}"
    for name, graph in (("forward", forward), ("backward", backward)):
        wrapped = [node.name for node in graph.graph.nodes if hasattr(node.meta.get("val"), "__tensor_flatten__")]
        assert not wrapped, f"the {name} graph still holds subclasses: {', '.join(wrapped)}"
        # Tables of codes are constants too, but are far smaller.
        largest = max((constant.numel() for constant in graph.buffers()), default=0)
        assert largest < weight.numel() // 8, f"the {name} graph holds a constant of {largest} elements"


def _graphs(function: Callable[..., Any], *arguments: torch.Tensor) -> list[torch.fx.GraphModule]:
    graphs = []

    def keep(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        return make_boxed_func(graph)

    output = aot_function(function, keep, keep, min_cut_rematerialization_partition)(*arguments)
    torch.autograd.grad((output * 2).sum(), arguments[0])
    return graphs


@part_of("gradients")
def test_output(cell: Cell) -> None:
    """A subclass that leaves a graph is rebuilt with its type, strides and metadata.

    __tensor_unflatten__ must restore everything that __tensor_flatten__ took apart.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128)
    _, rebuilt = cell.assert_matches_dense(lambda x, w: (F.linear(x, w), w.clone()), x, weight)
    eager: Any = weight.clone()
    assert_same_type(rebuilt, eager, "the output")
    assert rebuilt.stride() == eager.stride(), f"it has strides {rebuilt.stride()}, and in eager {eager.stride()}"
    if hasattr(eager, "__tensor_flatten__"):
        ours, theirs = rebuilt.__tensor_flatten__(), eager.__tensor_flatten__()
        assert ours == theirs, f"it flattens to {ours}, and in eager to {theirs}"


def test_dynamic_output(cell: Cell) -> None:
    """A subclass that leaves a graph with symbolic sizes has the right values.

    __tensor_unflatten__ must use the sizes and strides that it is given.
    """
    clone = cell.compile(lambda w: w.clone(), dynamic=True)
    cell.assert_agrees(clone(cell.subclass(384, 128)), "the output", exact=True)


@part_of("training")
def test_gradient_type(cell: Cell) -> None:
    """The gradient of a weight that trains has the type that it has in eager mode."""
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128, requires_grad=True)
    (eager,) = torch.autograd.grad((F.linear(x, weight) * 2).sum(), weight)
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), x, weight)
    assert weight.grad is not None, "the weight got no gradient"
    assert_same_type(weight.grad, eager, "the gradient")


@part_of("gradients")
def test_transpose_gradient(cell: Cell) -> None:
    """Gradients are right through a transposed weight (Lightning-AI/lightning-thunder#1489).

    The backward must transpose what the forward used. A square weight hides the mistake from shape checks.
    """
    x, weight = cell.dense(8, 128, requires_grad=True), cell.subclass(128, 128)
    cell.assert_matches_dense(lambda x, w: torch.mm(x, w.t()), x, weight)


@part_of("training")
def test_trained_through_transpose(cell: Cell) -> None:
    """The gradient of a weight that trains comes back through its transpose."""
    x, weight = cell.dense(8, 128), cell.subclass(128, 128, requires_grad=True)
    cell.assert_matches_dense(lambda x, w: x @ w.t(), x, weight)


@part_of("training")
def test_built_in_the_graph(cell: Cell) -> None:
    """The subclass can be built inside a graph, and gradients through it are right (pytorch/ao#799).

    Build it without reading values in Python, and keep its metadata immutable.
    """
    if cell.subject.convert:
        raise SkipTest("the subject comes from converting a model, which no graph does")
    x, source, grad = cell.dense(8, 128, requires_grad=True), cell.dense(256, 128), cell.dense(8, 256)
    build = cell.build if cell.is_twin else cell.subject.build
    eager = cell.build(source)

    def step(x: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        weight = build(source)
        return F.linear(x, weight), weight

    # The compiler may round a value to the other neighbouring code, so the built weight is the yardstick.
    output, weight = cell.run(step, x, source)
    assert_same_type(weight, eager, "the built weight")
    assert_resembles(cell, cell.read(weight), source, "the built weight")
    assert_is_linear(cell, output, x, weight, "the result")
    (output * grad).sum().backward()
    assert x.grad is not None, "the input got no gradient"
    tolerance = rounding(cell.dtype) + cell.subject.tolerance
    assert_close(cell.read(x.grad), grad @ cell.read(weight), tolerance, "the gradient")


@settings(needs="torchao", dtypes=("float32",))
@part_of("gradients")
def test_beside_float8_training(cell: Cell) -> None:
    """The weight shares a graph with a float8 training linear, which makes subclasses of its own in both passes."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = torch.nn.Linear(128, 64, bias=False, device=cell.device)
    layer.weight.data = cell.dense(64, 128).clone()
    layer = convert_to_float8_training(layer, config=Float8LinearConfig(emulate=True))
    x, weight = cell.dense(16, 128, requires_grad=True), cell.subclass(256, 128)
    # Both see the same input, but a compiler may round a few values to the other neighbouring float8.
    cell.assert_matches_dense(lambda x, w, f8: (F.linear(x, w), f8(x)), x, weight, layer, through=torch.bfloat16)
    cell.assert_agrees(layer.weight.grad, "the float8 layer's gradient", through=torch.bfloat16)
