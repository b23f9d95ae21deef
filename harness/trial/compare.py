"""The one comparison of what the subject gave with what its dense twin gave. Repro scripts quote it."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from torchconform.checks import WrongValues, assert_close, is_plain, rounding
from torchconform.verdict.records import Sketch

_PROJECTIONS = 32


class Snapshot(NamedTuple):
    """A tensor as it was when it was looked at."""

    metadata: dict[str, Any]
    values: torch.Tensor | None
    is_subclass: bool


class Difference(NamedTuple):
    check: str
    message: str
    # Set when it is the values that differ.
    wrong: WrongValues | None = None


def snapshots(value: Any, read: Callable[[torch.Tensor], torch.Tensor | None]) -> list[Any]:
    """The parts of a nest of values, with each tensor replaced by its snapshot."""

    def snapshot(t: torch.Tensor) -> Snapshot:
        metadata = {"shape": list(t.shape), "dtype": t.dtype, "device": t.device.type, "requires_grad": t.requires_grad}
        return Snapshot(metadata, None if t.is_meta else read(t), not is_plain(t))

    parts: list[Any] = []
    for part in tree_leaves(value):
        if is_dataclass(part) and not isinstance(part, type):
            parts += snapshots([getattr(part, field.name) for field in fields(part)], read)
        elif isinstance(part, float) or type(part).__module__ == "numpy":
            parts.append(snapshot(torch.tensor(part, dtype=torch.float64)))
        else:
            parts.append(snapshot(part) if isinstance(part, torch.Tensor) else part)
    return parts


def can_differ(part: Any) -> bool:
    """NaN agrees with NaN, and None with None, whatever the subject did."""
    if isinstance(part, Snapshot):
        return part.values is None or not part.values.numel() or not part.values.isnan().all()
    return part is not None


def difference(
    ours: list[Any], theirs: list[Any], what: str, least: float, extra: float = 0, depth: float = 1, exact: bool = False
) -> Difference | None:
    """The first way in which our snapshots differ from the twin's.

    Args:
        least: The rounding that is allowed even in a part whose own dtype is finer.
        extra: The subject's own tolerance.
        depth: How many products of matrices the values went through, each of which rounds.
        exact: No arithmetic was done, so a part that is still the subclass must not differ at all.
    """
    if len(ours) != len(theirs):
        return Difference(
            f"number of parts in {what}", f"{what} has {len(ours)} parts, and the dense twin's has {len(theirs)}"
        )
    for part, twin in zip(ours, theirs, strict=True):
        if not (isinstance(part, Snapshot) and isinstance(twin, Snapshot)):
            part, twin = ("a tensor" if isinstance(side, Snapshot) else repr(side) for side in (part, twin))
            if "tensor(" in twin:
                raise TypeError(f"{what} holds tensors in an object that cannot be looked into: pass the tensors")
            if part != twin:
                return Difference(what, f"{what} is {part}, and the dense twin's is {twin}")
            continue
        for name, actual in part.metadata.items():
            if actual != (expected := twin.metadata[name]):
                return Difference(
                    f"{name} of {what}", f"{what} has {name} {actual}, and the dense twin's has {expected}"
                )
        if part.values is not None and twin.values is not None:
            tolerance = depth * (max(least, rounding(twin.values.dtype)) + extra)
            try:
                bound = 0.0 if exact and part.is_subclass else tolerance
                assert_close(part.values, twin.values, bound, what, depth=0 if exact else depth)
            except WrongValues as wrong:
                message = str(wrong).replace(" differ,", " differ from the dense twin's,")
                return Difference(f"values of {what}", message, wrong)
    return None


def sketch(wrong: WrongValues) -> Sketch:
    """Each value goes into one of the projections, with a random sign."""
    generator = torch.Generator().manual_seed(0)
    flat = wrong.values.detach().cpu().double().flatten()
    signs, places = (torch.randint(high, flat.shape, generator=generator) for high in (2, _PROJECTIONS))
    projections = flat.new_zeros(_PROJECTIONS).index_add_(0, places, flat * (2 * signs - 1))
    size = float(wrong.right.detach().double().nan_to_num(0, 0, 0).square().mean().sqrt())
    return Sketch(projections.tolist(), max(wrong.tolerance, rounding(wrong.values.dtype)), size, wrong.tolerance)
