"""Living with Dynamo and with other subclasses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from torchconform import Cell, eager_only, settings
from torchconform.checks import assert_is_linear, assert_resembles


class Stranger(torch.Tensor):
    """A subclass that the subject has never heard of. It answers any op, and with plain tensors."""

    values_held: torch.Tensor

    @staticmethod
    def __new__(cls: Any, values: torch.Tensor) -> "Stranger":
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )
        self.values_held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda t: t.values_held, (args, kwargs or {}))
        return func(*args, **kwargs)


@eager_only
def test_unknown_subclass(cell: Cell) -> None:
    """An op with an unknown subclass gives the right answer (pytorch/pytorch#162964).

    Return NotImplemented when `types` holds a class that you do not know, so that it gets its turn.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(F.linear, Stranger(x), weight)


@eager_only
def test_unknown_subclass_as_source(cell: Cell) -> None:
    """copy_ from an unknown subclass stores its values.

    Being a subclass does not make the source one of yours.
    """
    weight, source = cell.subclass(256, 128), cell.dense(256, 128, std=3)
    weight.copy_(Stranger(source))
    assert_resembles(cell, cell.read(weight), source, "the target")


@eager_only
def test_negative_bit(cell: Cell) -> None:
    """A lazily negated weight computes with negated values (pytorch/pytorch#162964).

    The bit must be on the wrapper or in its values, and not on both or neither.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, torch._neg_view(w)), x, weight)


@eager_only
def test_conjugate_bit(cell: Cell) -> None:
    """A real weight is its own conjugate (pytorch/pytorch#162964)."""
    cell.assert_matches_dense(
        lambda w: (w.conj(), w.resolve_conj(), w.resolve_neg()), cell.subclass(256, 128)
    )


@settings(may_break=True)
def test_across_a_graph_break(cell: Cell) -> None:
    """A view of the weight can leave one graph and enter the next."""

    def step(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        view = w.detach()
        torch._dynamo.graph_break()
        return F.linear(x, view)

    cell.assert_matches_dense(step, cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128))


@settings(may_break=True)
def test_under_a_skipped_frame(cell: Cell) -> None:
    """Dynamo stays out of __torch_dispatch__ when it skips the frame that uses a weight (pytorch/ao#544).

    Nested graph breaks leave it watching every call below. Put torch.compiler.disable on __torch_dispatch__.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, _detach_uncompiled(w)), x, weight)


@settings(may_break=True)
def test_built_under_a_skipped_frame(cell: Cell) -> None:
    """A weight can be built while Dynamo watches the calls below a skipped frame (pytorch/ao#544).

    Put torch.compiler.disable on __new__: Dynamo cannot trace _make_wrapper_subclass.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    output, rebuilt = cell.run(lambda x, w: (F.linear(x, w := _rebuild_uncompiled(w)), w), x, weight)
    assert_is_linear(cell, output, x, rebuilt, "the result")


@torch.compiler.disable(recursive=False)
def _detach_uncompiled(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach()


@torch.compiler.disable(recursive=False)
def _rebuild_uncompiled(weight: Any) -> torch.Tensor:
    if not hasattr(weight, "__tensor_flatten__"):
        return weight
    names, metadata = weight.__tensor_flatten__()
    inner = {}
    for name in names:
        inner[name] = getattr(weight, name)
    return weight.__tensor_unflatten__(inner, metadata, weight.shape, weight.stride())
