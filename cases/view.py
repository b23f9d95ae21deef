"""Views have the right shape and values. What they share is the topic `alias`."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from torchconform import Cell, each, eager_only
from torchconform.cases._views import VIEWS

OTHER_VIEWS = {
    "same_dimension": lambda w: (w.transpose(1, 1), w.transpose(1, -1)),
    "reshape": lambda w: w.reshape(128, 256),
    "higher_rank": lambda w: w.view(4, 64, 128).transpose(0, 1),
    "squeeze": lambda w: w[:1].unsqueeze(0).squeeze(0),
    "narrow": lambda w: w.narrow(0, 128, 128),
    "negative_bounds": lambda w: (w[-64:], w[:-64], w[200:999]),
    "narrow_from_the_end": lambda w: w.narrow(-2, 128, 64),
    "chunk_from_the_end": lambda w: w.chunk(2, dim=-2)[1],
    "column": lambda w: w[:, -3],
    "column_step": lambda w: w[:, ::2],
    "split": lambda w: w.split([100, 156]),
    "split_columns": lambda w: w.split(64, dim=1),
    "unbind": lambda w: w.view(2, 128, 128).unbind(),
    "diagonal": lambda w: w.diagonal(1),
    "as_strided": lambda w: w.as_strided((64, 128), (256, 1), 128),
    "nothing": lambda w: w[7:7],
}

RECUTS = {
    "shorter": lambda w: w.view(512, 64),
    "shifted": lambda w: w.as_strided((64, 128), (128, 1), 32),
    "overlapping": lambda w: w.as_strided((64, 128), (64, 1)),
    "flat_shifted": lambda w: w.as_strided((256,), (1,), 32),
}

CHAINS = {
    "t_twice": lambda w: w.t().t(),
    "slice_twice": lambda w: w[32:][16:80],
    "slice_of_t": lambda w: w.t()[8:72],
    "t_of_slice": lambda w: w[64:].t(),
    "reshape_of_t": lambda w: w.t().reshape(-1),
    "contiguous_t": lambda w: w.t().contiguous().view(-1),
    "as_strided_of_slice": lambda w: w[128:].as_strided((64, 128), (128, 1)),
    "flat_slice": lambda w: w[128:].view(-1),
}


def test_flatten(cell: Cell) -> None:
    """view(-1) gives the values in row-major order."""
    cell.assert_matches_dense(lambda w: w.view(-1), cell.subclass(128, 128), exact=True)


@each(VIEWS | OTHER_VIEWS)
def test_op(cell: Cell, view: Callable[..., Any]) -> None:
    """A view has the dense view's shape and values.

    The wrapper's sizes, strides and offset must describe the result, and scales must follow their values.
    Raise NotImplementedError for a view that the layout cannot express.
    """
    cell.assert_matches_dense(view, cell.subclass(256, 128), exact=True)


@eager_only
@each(RECUTS)
def test_recut(cell: Cell, view: Callable[..., Any]) -> None:
    """A view whose rows are not the weight's rows has the right values, or is refused."""
    cell.assert_matches_dense(view, cell.subclass(256, 128), exact=True)


@each({name: VIEWS[name] for name in ("t", "permute", "rows", "columns", "select")})
def test_square(cell: Cell, view: Callable[..., Any]) -> None:
    """A view of a square weight has the right values, though a mix-up of its axes breaks no shape."""
    cell.assert_matches_dense(view, cell.subclass(128, 128), exact=True)


@eager_only
@each({name: VIEWS[name] for name in ("t", "rows", "columns", "select", "chunk")} | {"flat": lambda w: w.view(-1)})
def test_uneven(cell: Cell, view: Callable[..., Any]) -> None:
    """A view has the right values where the sizes are odd, so that blocks and shards come out uneven."""
    cell.assert_matches_dense(view, cell.subclass(129, 131), exact=True)


@eager_only
@each({"t": VIEWS["t"], "flat": lambda w: w.view(-1), "as_strided": lambda w: w.as_strided((w.numel(),), (1,))})
def test_one_row(cell: Cell, view: Callable[..., Any]) -> None:
    """A view of a weight of one row has the right values, though its scale per row looks like one for the whole."""
    cell.assert_matches_dense(view, cell.subclass(1, 128), exact=True)


@each(CHAINS)
def test_chain(cell: Cell, view: Callable[..., Any]) -> None:
    """A view of a view has the right shape and values.

    Offsets add up, and after a transpose the scales lie along the other axis.
    """
    cell.assert_matches_dense(view, cell.subclass(256, 128), exact=True)


@each({name: VIEWS[name] for name in ("t", "view", "rows", "columns")})
def test_as_input(cell: Cell, view: Callable[..., Any]) -> None:
    """A view made outside compiled code keeps its values inside it.

    __tensor_unflatten__ is given sizes and strides but no offset. Keep that in the metadata or an inner tensor.
    """
    weight = view(cell.subclass(256, 128))
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, weight.shape[1]), weight)


def test_square_input(cell: Cell) -> None:
    """A transposed square weight stays transposed inside compiled code.

    Its sizes do not tell __tensor_unflatten__ which way it lies.
    """
    cell.assert_matches_dense(lambda x, w: F.linear(x, w), cell.dense(8, 128), cell.subclass(128, 128).t())


# Dynamo reads a returned attribute outside the graph, so there is nothing to compile here.
@eager_only
def test_attributes(cell: Cell) -> None:
    """T, mT and data have the dense tensor's shape and values."""
    cell.assert_matches_dense(lambda w: (w.data, w.T, w.mT), cell.subclass(256, 128), exact=True)


def test_slice_of_sliced_input(cell: Cell) -> None:
    """Slicing an input that is itself a slice applies each offset once."""
    cell.assert_matches_dense(lambda w: w[16:48], cell.subclass(256, 128)[32:160], exact=True)


def test_used_in_the_graph(cell: Cell) -> None:
    """Views that are made and used inside one function compute with the right values."""
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: [F.linear(x, part) for part in w.chunk(2)], x, weight)
