"""Living with Dynamo and with other subclasses."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from torchconform import Cell, eager_only, part_of, settings
from torchconform.checks import assert_resembles, flattened

COMPILE_IN_ONE_DTYPE = True


class Stranger(torch.Tensor):
    """A subclass that the subject has never heard of. It answers any op, and with plain tensors."""

    values_held: torch.Tensor

    @staticmethod
    def __new__(cls: Any, values: torch.Tensor) -> Stranger:
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=values.device)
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


@settings(modes=("eager",), dtypes=("float32",))
def test_negative_bit(cell: Cell) -> None:
    """A lazily negated input computes with its negated values (pytorch/pytorch#162964)."""
    values = cell.dense(8, 128, dtype=torch.float32)
    x = torch.complex(values, values).conj().imag
    cell.assert_matches_dense(F.linear, x, cell.subclass(256, 128))


@eager_only
def test_conjugate_bit(cell: Cell) -> None:
    """A real weight is its own conjugate (pytorch/pytorch#162964)."""
    cell.assert_matches_dense(lambda w: (w.conj(), w.resolve_conj(), w.resolve_neg()), cell.subclass(256, 128))


@settings(may_break=True)
@part_of("gradients")
def test_across_a_graph_break(cell: Cell) -> None:
    """A view of the weight can leave one graph and enter the next."""

    def step(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        view = w.detach()
        torch._dynamo.graph_break()
        return F.linear(x, view)

    cell.assert_matches_dense(step, cell.dense(8, 128, requires_grad=True), cell.subclass(256, 128))


@settings(counts_only=True)
def test_under_a_skipped_frame(cell: Cell) -> None:
    """Using a weight below a frame that Dynamo skips costs no more graphs than a minimal wrapper (pytorch/ao#544).

    After nested graph breaks Dynamo compiles every frame that starts, even one that the dispatcher calls.
    Put torch.compiler.disable on __torch_dispatch__.
    """
    x, weight = cell.dense(8, 128), cell.subclass(256, 128)
    cell.assert_matches_dense(lambda x, w: F.linear(x, _clone_uncompiled(w)), x, weight)


@torch.compiler.disable(recursive=False)
def _clone_uncompiled(weight: torch.Tensor) -> torch.Tensor:
    return weight.clone()


@settings(counts_only=True)
def test_built_under_a_skipped_frame(cell: Cell) -> None:
    """A weight can be constructed below a frame that Dynamo skips (pytorch/ao#544).

    Put torch.compiler.disable on __new__, so that Dynamo does not compile it as a frame of its own.
    """
    x = cell.dense(8, 128)
    weight: Any = cell.subclass(256, 128)
    parts: tuple[Any, ...] = (weight,)
    rebuild = _clone_uncompiled
    if not cell.is_twin:
        names, metadata = flattened(weight)
        rebuild = _uncompiled(type(weight).__tensor_unflatten__)
        parts = ({name: getattr(weight, name) for name in names}, metadata, weight.shape, weight.stride())
    cell.assert_matches_dense(lambda x, parts: F.linear(x, rebuild(*parts)), x, parts)


@functools.cache
def _uncompiled(function: Any) -> Any:
    return torch.compiler.disable(function, recursive=False)
