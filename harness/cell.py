"""What a case is given: a source of tensors, the mode's compiler, and the comparison with the dense twin."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from torchconform.checks import assert_close, rounding
from torchconform.subjects import Subject

Function = TypeVar("Function", bound=Callable[..., Any])


class Mismatch(NamedTuple):
    step: int
    check: str
    message: str


class Snapshot(NamedTuple):
    """A tensor as it was when it was looked at."""

    metadata: dict[str, Any]
    values: torch.Tensor | None
    is_subclass: bool


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]


class Cell:
    """One pass over a case.

    A case runs twice. On the first pass it is the dense twin: `subclass` hands out plain tensors with the
    subject's own values, nothing is compiled, and the assertions record what they see. On the second pass
    it gets the subclass, and the assertions compare. So a case must make the same calls each time.
    """

    def __init__(
        self,
        subject: Subject,
        dtype: torch.dtype,
        device: str,
        seed: int,
        twin: "Cell | None" = None,
        compiler: Callable[..., Any] | None = None,
    ) -> None:
        self.subject, self.dtype, self.device = subject, dtype, device
        self.is_twin, self.is_compiled = twin is None, compiler is not None
        self.mismatches: list[Mismatch] = []
        self.used_subject = False
        self._twin, self._compiler = twin, compiler
        self._seeds = itertools.count(seed)
        self._inputs: list[torch.Tensor] = []
        self._seen: list[list[Any]] = []
        torch.manual_seed(seed)

    def dense(
        self, *shape: int, dtype: torch.dtype | None = None, std: float = 1, requires_grad: bool = False
    ) -> torch.Tensor:
        """A plain Gaussian tensor."""
        self._inputs.append(self._random(shape, dtype, std).requires_grad_(requires_grad))
        return self._inputs[-1]

    def subclass(
        self, *shape: int, dtype: torch.dtype | None = None, std: float = 1, requires_grad: bool = False
    ) -> torch.Tensor:
        """The subject, built from a Gaussian tensor."""
        if requires_grad and not self._trains():
            raise NotImplementedError("the subject does not receive gradients")
        tensor = self.build(self._random(shape, dtype, std))
        self._inputs.append(tensor.requires_grad_() if requires_grad else tensor)
        return tensor

    def build(self, source: torch.Tensor) -> torch.Tensor:
        """The subject, built from `source`."""
        self.used_subject = True
        tensor = self._build(source)
        return self.read(tensor) if self.is_twin else tensor

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of a plain tensor or of the subject, as a fresh plain tensor."""
        with torch.no_grad():
            values = tensor if is_plain(tensor) else self.subject.read(tensor)
            assert is_plain(values), f"reading the value back gave a {type(values).__name__}"
            return values.detach().to(tensor.dtype, memory_format=torch.contiguous_format, copy=True)

    def compile(self, function: Function, **options: Any) -> Function:
        """The function or module as the cell's mode runs it. The options are `torch.compile`'s."""
        return self._compiler(function, **options) if self._compiler else function

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.compile(function)(*arguments)

    def assert_matches_dense(self, function: Callable[..., Any], *arguments: Any, **tolerance: Any) -> Any:
        """Run the function, and compare its result, its gradients and its inputs afterwards with the twin's.

        The keywords are those of `assert_agrees`. Returns the result.
        """
        result = self.run(function, *arguments)
        self.assert_agrees(result, "the result", **tolerance)
        inputs = list(self._inputs)
        outputs = [leaf for leaf in leaves(result) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        if outputs:
            # The weights go through the result's own ops, so that the gradient has the type it would have in use.
            losses = [(output * self._random(output.shape, output.dtype)).sum() for output in outputs]
            torch.autograd.backward(losses)
        gradients = [tensor.grad for tensor in inputs if tensor.requires_grad and tensor.is_leaf]
        self.assert_agrees(gradients, "the gradient", **{**tolerance, "exact": False})
        self.assert_agrees(inputs, "an input after the call", exact=True)
        return result

    def assert_agrees(
        self,
        value: Any,
        what: str,
        *,
        exact: bool = False,
        through: torch.dtype | None = None,
        depth: float = 1,
    ) -> None:
        """Compare a value, or a nest of values, with what the twin had at this point.

        Args:
            exact: No arithmetic was done, so a result that is still the subclass must not differ at all.
            through: A coarser dtype that the values went through.
            depth: How many products of matrices they went through, each of which rounds.
        """
        seen = [self._snapshot(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves(value)]
        step = len(self._seen)
        self._seen.append(seen if self.is_twin else [])
        if self._twin is None:
            return
        expected = self._twin._seen[step]
        if len(seen) != len(expected):
            message = f"{what} has {len(seen)} parts, and the dense twin's has {len(expected)}"
            self.mismatches.append(Mismatch(step, f"number of parts in {what}", message))
            return
        for ours, theirs in zip(seen, expected, strict=True):
            if difference := self._difference(ours, theirs, what, exact, through, depth):
                self.mismatches.append(Mismatch(step, *difference))
                return

    def _difference(
        self, ours: Any, theirs: Any, what: str, exact: bool, through: torch.dtype | None, depth: float
    ) -> tuple[str, str] | None:
        if not (isinstance(ours, Snapshot) and isinstance(theirs, Snapshot)):
            ours, theirs = ("a tensor" if isinstance(side, Snapshot) else repr(side) for side in (ours, theirs))
            return None if ours == theirs else (what, f"{what} is {ours}, and the dense twin's is {theirs}")
        for name, actual in ours.metadata.items():
            if actual != (expected := theirs.metadata[name]):
                return f"{name} of {what}", f"{what} has {name} {actual}, and the dense twin's has {expected}"
        if ours.values is None or theirs.values is None:
            return None
        tolerance = depth * (rounding(self.dtype, through, theirs.values.dtype) + self.subject.tolerance)
        try:
            assert_close(ours.values, theirs.values, 0.0 if exact and ours.is_subclass else tolerance, what)
        except AssertionError as error:
            return f"values of {what}", str(error).replace(" differ,", " differ from the dense twin's,")
        return None

    def _snapshot(self, tensor: torch.Tensor) -> Snapshot:
        metadata = {
            "shape": list(tensor.shape),
            "dtype": tensor.dtype,
            "device": tensor.device.type,
            "requires_grad": tensor.requires_grad,
        }
        return Snapshot(metadata, None if tensor.is_meta else self.read(tensor), not is_plain(tensor))

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype | None = None, std: float = 1) -> torch.Tensor:
        # Seeding each draw keeps the two passes in step, whatever random numbers the subject uses.
        torch.default_generator.manual_seed(next(self._seeds))
        return (torch.randn(shape) * std).to(self.device, dtype or self.dtype)

    def _build(self, source: torch.Tensor) -> torch.Tensor:
        if self.subject.dtypes is not None and source.dtype not in self.subject.dtypes:
            raise NotImplementedError(f"the subject does not take {source.dtype}")
        if self.subject.shapes is not None and not self.subject.shapes(source.shape):
            raise NotImplementedError(f"the subject does not take the shape {list(source.shape)}")
        try:
            tensor = self.subject.build(source)
        except Exception as error:
            raise NotImplementedError(f"it declines this input: {type(error).__name__}: {error}") from error
        for name in ("shape", "dtype", "device"):
            given, got = getattr(source, name), getattr(tensor, name)
            assert got == given, f"built from a tensor of {name} {given}, the subject has {name} {got}"
        return tensor

    def _trains(self) -> bool:
        if self.subject.trainable is not None:
            return self.subject.trainable
        ones = torch.ones(128, 128, dtype=self.dtype, device=self.device)
        # One that keeps its source's requires_grad promises a gradient, and is held to that.
        if self._build(ones.tril().requires_grad_()).requires_grad:
            return True
        weight = self._build(ones.tril())
        try:
            F.linear(ones, weight.requires_grad_()).sum().backward()
        except Exception:
            return False
        return weight.grad is not None
