"""One call with the subject in some of its places, against the same call on the subject's dense values."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from torchconform.checks import is_plain, overwrite, quantization_error, relative_error, rounding
from torchconform.opinfo.samples import SEED, Call
from torchconform.trial import building
from torchconform.trial.cell import Built, Cell
from torchconform.trial.compare import Difference, Snapshot, can_differ, difference, snapshots

# An op such as a solve or a norm rounds more often than one product of matrices does.
DEPTH = 4


class NoTest(Exception):
    """The subject cannot be built from this sample, or its dense values give no answer to compare with."""


class Mismatch(Exception):
    def __init__(self, found: Difference, after_a_write: bool = False) -> None:
        self.found, self.after_a_write = found, after_a_write


class Seen(NamedTuple):
    """Snapshots of all that a call gave and did."""

    result: list[Any]
    gradients: list[Any]
    inputs: list[Any]


class Comparison:
    def __init__(self, cell: Cell, call: Call, places: list[str], with_gradient: list[str], is_undefined: bool) -> None:
        self.cell, self.call, self.places, self.with_gradient = cell, call, places, with_gradient
        self._is_undefined = is_undefined
        self.built: list[Built] = []
        self._function = call.function(cell.dtype, cell.device)

    def run(self) -> None:
        """Raises `NoTest`, `Mismatch`, or what the subject raises."""
        inputs = self.call.inputs(self.cell.dtype, self.cell.device)
        try:
            sources = {name: inputs[name].clone() for name in self.places}
            inputs |= {name: self.cell.build(inputs[name]) for name in self.places}
            self._values = {name: self._read(tensor, as_real=False) for name, tensor in inputs.items()}
            self.built = [Built(sources[name], inputs[name], self._values[name]) for name in self.places]
            expected, dense_result, dense_inputs = self._on_dense()
        except Exception as error:
            # The topic `build` judges the builder.
            raise NoTest from error
        if not any(map(_has_values, expected.result + expected.inputs * (dense_result is None))):
            raise NoTest
        try:
            # Otherwise an earlier sample would make this one's sizes symbolic, and its repro would not.
            result, gradients = self._evaluate(self.cell.compile(self._function, dynamic=False), inputs)
        except NotImplementedError:
            if not all(building.is_same(self._read(inputs[name]), self._values[name]) for name in self.places):
                damage = Difference("damaged inputs", "it refused the call, but changed an input first")
                raise Mismatch(damage) from None
            raise
        if self._compare(self._look_at(result, gradients, inputs), expected) and self.call.variant == "function":
            self._compare_sharing(result, inputs, dense_result, dense_inputs)

    def _evaluate(self, function: Any, inputs: dict[str, torch.Tensor], seed: int = SEED) -> tuple[Any, Any]:
        building.seed_generators(seed, self.cell.device)
        wanted = [inputs[name].requires_grad_() for name in self.with_gradient]
        result = function(**inputs)
        if result is NotImplemented:
            raise TypeError("unsupported operand type(s)")  # As Python does when a reflected operator returns that.
        return result, gradients_of(result, wanted)

    def _on_dense(
        self, seed: int = SEED, noise: float = 0, in_float64: bool = False
    ) -> tuple[Seen, Any, dict[str, torch.Tensor]]:
        building.seed_generators(seed, self.cell.device)
        inputs = {name: values.clone() for name, values in self._values.items()}
        for name in self.call.floating if noise else ():
            inputs[name] *= 1 + noise * torch.randn_like(inputs[name])
        inputs |= {name: inputs[name].double() for name in self.call.floating if in_float64}
        result, gradients = self._evaluate(self._function, inputs, seed)
        return self._look_at(result, gradients, inputs), result, inputs

    def _look_at(self, result: Any, gradients: Any, inputs: dict[str, torch.Tensor]) -> Seen:
        return Seen(*(snapshots(part, self._read) for part in (result, gradients, list(inputs.values()))))

    def _read(self, tensor: torch.Tensor, as_real: bool = True) -> torch.Tensor:
        values = building.read(self.cell.subject, tensor if tensor.layout == torch.strided else tensor.to_dense())
        return torch.view_as_real(values) if as_real and values.is_complex() else values

    def _compare(self, ours: Seen, expected: Seen) -> bool:
        """Returns whether the values could be compared, and not only their shapes and dtypes."""
        if not (found := self._mismatch(ours, expected, 0)):
            return True
        # Only now is the twin asked whether this sample has one right answer.
        again = self._on_dense(seed=SEED + 1)[0]
        if self._is_undefined or self._mismatch(again, expected, 0):
            blind = [Seen(*([_without_values(part) for part in parts] for parts in seen)) for seen in (ours, expected)]
            if found := self._mismatch(*blind, 0):  # type: ignore[call-arg, arg-type]
                raise found
            return False
        if self._mismatch(ours, expected, self._sensitivity(expected)) and not self._is_chance(ours, expected):
            raise found
        raise NoTest

    def _is_chance(self, ours: Seen, expected: Seen) -> bool:
        """Whether the subject rounds at random, and is about as far from itself. Outliers make its steps that large."""
        # A rank that ran the call again would be out of step with one that found nothing wrong.
        can_repeat = not self.cell.is_compiled and self.cell.subject.ranks == 1
        if not can_repeat or not any(getattr(part, "is_subclass", False) for part in ours.result):
            return False
        with contextlib.suppress(Exception):
            inputs = self.call.inputs(self.cell.dtype, self.cell.device)
            inputs |= {name: self.cell.build(inputs[name]) for name in self.places}
            again = snapshots(self._evaluate(self._function, inputs, SEED + 1)[0], self._read)
            scatter, error = (_largest_change(ours.result, other) for other in (again, expected.result))
            # Uninitialised memory differs from itself too, but by far more.
            is_rounding = error <= 2 * scatter <= 20 * quantization_error(self.cell)
            return is_rounding and bool(self._difference(again, ours.result, "it", 0))
        return False

    def _sensitivity(self, expected: Seen) -> float:
        """How far other rounding can move the result: far, at a tie, in a long sum or an ill-conditioned problem."""
        try:
            others = [self._on_dense(seed, noise=torch.finfo(self.cell.dtype).eps * 2)[0] for seed in range(1, 5)]
            with contextlib.suppress(RuntimeError, TypeError):  # Not every call takes float64.
                others += [self._on_dense(in_float64=True)[0]] * (self.cell.dtype == torch.float32)
            right = expected.result + expected.gradients
            change = max(_largest_change(other.result + other.gradients, right) for other in others)
        except Exception as error:
            raise NoTest from error
        if change > 0.05:
            raise NoTest
        return 4 * change

    def _mismatch(self, ours: Seen, expected: Seen, slack: float) -> Mismatch | None:
        if found := self._difference(ours.result, expected.result, "the result", slack):
            return Mismatch(found)
        if found := self._difference(ours.gradients, expected.gradients, "the gradient", slack):
            return Mismatch(found)
        for (name, before), part, twin in zip(self._values.items(), ours.inputs, expected.inputs, strict=True):
            what = f"{name}, after the call"
            if twin.values is not None and twin.values.shape == before.shape and building.is_same(twin.values, before):
                if found := difference([part], [twin], what, 0, exact=True):
                    return Mismatch(found)
            elif found := self._difference([part], [twin], what, slack):
                return Mismatch(found)
        return None

    def _difference(self, ours: list[Any], theirs: list[Any], what: str, slack: float) -> Difference | None:
        least, extra = rounding(self.cell.dtype), self.cell.subject.tolerance + slack / DEPTH
        if len(ours) != len(theirs):
            return difference(ours, theirs, what, least)
        for part, twin in zip(ours, theirs, strict=True):
            found = difference([part], [twin], what, least, extra, DEPTH)
            if found and found.wrong and part.is_subclass:
                if not twin.values.isfinite().all():
                    continue  # A format need not be able to store these.
                found = difference([part], [twin], what, least, extra + self._loss(twin.values) / DEPTH, DEPTH)
            if found:
                return found
        return None

    def _loss(self, values: torch.Tensor) -> float:
        """What storing these values in the subject may lose."""
        try:
            own = relative_error(self.cell.read(self.cell.build(values.clone())), values) if values.any() else 0
        except Exception:
            own = 0
        return 2 * max(quantization_error(self.cell), own)

    def _compare_sharing(
        self, result: Any, inputs: dict[str, torch.Tensor], dense_result: Any, dense_inputs: dict[str, torch.Tensor]
    ) -> None:
        """Overwrite the subject, and see that the result follows if the dense one is a view, and only then."""
        subject, dense = inputs[self.places[0]], dense_inputs[self.places[0]]
        tensors = [part for part in tree_leaves(dense_result) if isinstance(part, torch.Tensor)]
        is_view = any(t.layout == torch.strided and t.untyped_storage() is dense.untyped_storage() for t in tensors)
        may_share = is_view or not all(is_plain(part) for part in tree_leaves(result) if isinstance(part, torch.Tensor))
        if not may_share or subject.shape != dense.shape or self._is_undefined:
            return
        before = snapshots(result, self._read)
        try:
            overwrite(self.cell, subject)
        except Exception:
            return  # The topic `write` judges that.
        dense.copy_(self._read(subject))
        expected = snapshots(dense_result, self._read) if is_view else before
        if found := self._difference(
            snapshots(result, self._read), expected, "the result, after a write to its input", 0
        ):
            raise Mismatch(found, after_a_write=True)


def gradients_of(result: Any, inputs: list[torch.Tensor]) -> Any:
    """Of a loss whose weights differ from place to place, so that a gradient in the wrong order shows."""
    outputs = [t for t in tree_leaves(result) if getattr(t, "requires_grad", False) and t.is_floating_point()]
    losses = [(t * torch.linspace(0.5, 1.5, t.numel()).to(t.device, t.dtype).view(t.shape)).sum() for t in outputs]
    return torch.autograd.grad(losses, inputs, allow_unused=True) if losses else ()


def _largest_change(parts: list[Any], references: list[Any]) -> float:
    changes = [
        relative_error(part.values.nan_to_num(), reference.values.nan_to_num())
        for part, reference in zip(parts, references, strict=True)
        if isinstance(reference, Snapshot) and reference.values is not None and reference.values.any()
    ]
    return max(changes, default=0)


def _without_values(part: Any) -> Any:
    return part._replace(values=None) if isinstance(part, Snapshot) else part


def _has_values(part: Any) -> bool:
    """An empty result is evidence of no more than its shape."""
    return can_differ(part) and not (isinstance(part, Snapshot) and (part.values is None or not part.values.numel()))
