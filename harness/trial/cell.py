"""What a case is given: a source of tensors, the mode's compiler, and the comparison with the dense twin."""

import itertools
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from torchconform.checks import is_plain, rounding
from torchconform.layers import linear_layers
from torchconform.plan.catalog import covers
from torchconform.subjects import Subject
from torchconform.trial import building
from torchconform.trial.compare import Difference, Snapshot, can_differ, difference, sketch, snapshots
from torchconform.trial.evidence import StandInWatch
from torchconform.trial.exceptions import path_through_cases
from torchconform.trial.modes import Compiler
from torchconform.trial.owners import Owners
from torchconform.verdict.records import Events, Problem, Sample, without_details


class Setting(NamedTuple):
    """What the two passes over a case share."""

    subject: Subject
    dtype: torch.dtype
    device: str
    seed: int
    folder: Path
    owners: Owners
    events: Events
    # The uses that the subject promises.
    promise: tuple[str, ...] = ()
    # For a case that makes many calls, the `Sample.key` of the only one to make.
    only_sample: str = ""
    # Where such a case notes each call before it makes it, since the process may not survive the call.
    sample_file: Path | None = None


class Built(NamedTuple):
    """A subject that the twin read its values from."""

    source: torch.Tensor
    # None for the weight of a converted model.
    tensor: Any
    values: torch.Tensor


class Cell:
    """One pass over a case.

    A case runs twice. On the first pass it is the dense twin: `subclass` hands out plain tensors with the
    subject's own values, nothing is compiled, and the assertions record what they see. On the second pass
    it gets the subclass, and the assertions compare. So a case must make the same calls each time.
    """

    def __init__(self, setting: Setting, twin: Cell | None = None, compiler: Compiler | None = None) -> None:
        self.subject, self.dtype, self.device = setting.subject, setting.dtype, setting.device
        self.is_twin, self.is_compiled = twin is None, compiler is not None
        self.mode = compiler.mode if compiler else "eager"
        # The rest is the trial's, and no concern of a case.
        self.watch = StandInWatch()
        self.built: list[Built] = []
        self.seen: list[list[Any]] = []
        self.differences: list[Problem] = []
        self.got_subject = False
        # The kinds of thing that were compared and could have differed: "tensors", and "others" such as shapes.
        self.compared: set[str] = set()
        self.owners, self.events = setting.owners, setting.events
        # Set by a case that makes many calls: the one that it is about to fail on, and the first refused op.
        self.sample: Sample | None = None
        self.refused_op = ""
        self.only_sample, self.sample_file = setting.only_sample, setting.sample_file
        self._setting, self._twin, self._compiler = setting, twin, compiler
        self._unused = [earlier for earlier in twin.built if earlier.tensor is not None] if twin else []
        self._converted: list[torch.nn.Module] = list(twin._converted) if twin else []
        self._seeds = itertools.count(setting.seed)
        self._inputs: list[torch.Tensor] = []
        building.seed_generators(setting.seed, self.device)

    @property
    def folder(self) -> Path:
        """A temporary folder, which all ranks share."""
        self._setting.folder.mkdir(exist_ok=True)
        return self._setting.folder

    def wants(self, use: str) -> bool:
        """Whether this use, or "gradients", is to be tried on the subject."""
        return covers(self._setting.promise, use)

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
        with self.watch.paused():
            if requires_grad and self.is_twin:
                building.require_gradients(self.subject, self.dtype, self.device, self.owners)
            source = self._random(shape, dtype, std)
            earlier = self._built_by_twin(source)
            tensor = earlier.tensor if earlier else self.build(source)
            self._inputs.append(tensor.requires_grad_() if requires_grad else tensor)
        self.got_subject = True
        return tensor

    def build(self, source: torch.Tensor) -> torch.Tensor:
        """The subject, built from `source`."""
        with self.watch.paused():
            earlier, original = self._built_by_twin(source), source.detach().clone()
            tensor = building.build(self.subject, source, self.owners)
            self.got_subject = True
            if self.is_twin:
                # No user reads a weight that has no values yet, so a subject need not allow it.
                values = original.clone() if source.is_meta else building.read(self.subject, tensor)
                building.assert_informative(values, original)
                self.built.append(Built(original, tensor, values))
                # A rule may be about what building does to a tensor of the case's.
                self.watch.looked |= any(source is given for given in self._inputs)
                self.watch.add(stand_in := values.clone())
                return stand_in
            if not earlier or source.is_meta:
                return tensor
            # A builder may round at random. The case then gets the very tensor that the twin was read from.
            return tensor if building.is_same(self.read(tensor), earlier.values) else earlier.tensor

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of a plain tensor or of the subject, as a fresh plain tensor."""
        self.watch.note_read(tensor)
        with self.watch.paused():
            return building.read(self.subject, tensor)

    def convert(self, model: torch.nn.Module) -> Any:
        """A frozen model on the cell's device and in its dtype, with the subject in each nn.Linear that it takes."""
        self.got_subject = True
        if not self.is_twin:
            return self._converted.pop(0)
        with self.watch.paused():
            model = model.to(self.device, self.dtype)
            converted, weights = building.convert_and_read(self.subject, model, self.owners)
            self._converted.append(converted.requires_grad_(False))
            for layer, values in zip(linear_layers(model).values(), weights, strict=True):
                building.assert_informative(values, layer.weight)
                self.built.append(Built(layer.weight.detach(), None, values.clone()))
                self.watch.add(values)
                layer.weight = torch.nn.Parameter(values)
            return model.requires_grad_(False)

    def read_layer(self, layer: Any, features: int) -> torch.Tensor:
        """The weight that a layer with so many input features computes with, as a fresh plain tensor."""
        self.watch.note_read(getattr(layer, "weight", None))
        with self.watch.paused():
            return building.read_layer(self.subject, layer, features, self.dtype, self.device)

    def compile[Function: Callable[..., Any]](self, function: Function, **options: Any) -> Function:
        """The function or module as the cell's mode runs it. The options are `torch.compile`'s."""
        return self._compiler(function, **options) if self._compiler else function

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.compile(function)(*arguments)

    def assert_matches_dense(self, function: Callable[..., Any], *arguments: Any, **tolerance: Any) -> Any:
        """Run the function, and compare its result, its gradients and its inputs afterwards with the twin's.

        The keywords are those of `assert_agrees`. Returns the result.
        """
        versions = self._versions()
        result = self.run(function, *arguments)
        self.assert_agrees(result, "the result", **tolerance)
        if result is None and self._versions() != versions:
            self.compared.add("tensors")  # It is there for what it writes to its inputs.
        with self.watch.paused():
            inputs = list(self._inputs)
            outputs = [part for part in tree_leaves(result) if isinstance(part, torch.Tensor) and part.requires_grad]
            if outputs:
                # The weights go through the result's own ops, so that the gradient has the type it would have in use.
                losses = [(output * self._random(output.shape, output.dtype)).sum() for output in outputs]
                torch.autograd.backward(losses)
            gradients = [tensor.grad for tensor in inputs if tensor.requires_grad and tensor.is_leaf]
        self._compare(gradients, "the gradient", **{**tolerance, "exact": False})
        self._compare(inputs, "an input after the call", exact=True)
        return result

    def assert_agrees(
        self, value: Any, what: str, *, exact: bool = False, through: torch.dtype | None = None, depth: float = 1
    ) -> None:
        """Compare a value, or a nest of values, with what the twin had at this point.

        Args:
            exact: No arithmetic was done, so a result that is still the subclass must not differ at all.
            through: A coarser dtype that the values went through.
            depth: How many products of matrices they went through, each of which rounds.
        """
        self.watch.note_read(value)
        parts = self._compare(value, what, exact, through, depth)
        with self.watch.paused():
            for part in filter(can_differ, parts if self.is_twin else ()):
                self.compared.add("tensors" if isinstance(part, Snapshot) else "others")

    def _compare(
        self, value: Any, what: str, exact: bool = False, through: torch.dtype | None = None, depth: float = 1
    ) -> list[Any]:
        with self.watch.paused():
            parts = snapshots(value, lambda tensor: building.read(self.subject, tensor))
        step = len(self.seen)
        self.seen.append(parts if self.is_twin else [])
        if self._twin and step < len(self._twin.seen):
            tolerances = rounding(self.dtype, through), self.subject.tolerance, depth, exact
            if found := difference(parts, self._twin.seen[step], what, *tolerances):
                self.differences.append(_as_problem(found, step, value))
        return parts

    def _versions(self) -> list[int]:
        with self.watch.paused():
            return [tensor._version for tensor in self._inputs if self.is_twin and not tensor.is_inference()]

    def _built_by_twin(self, source: torch.Tensor) -> Built | None:
        for index, earlier in enumerate(self._unused):
            if building.is_same(earlier.source, source):
                return self._unused.pop(index)
        return None

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype | None = None, std: float = 1) -> torch.Tensor:
        # Seeding each draw keeps the two passes in step, whatever random numbers the subject uses.
        torch.default_generator.manual_seed(next(self._seeds))
        return (torch.randn(shape) * std).to(self.device, dtype or self.dtype)


def _as_problem(found: Difference, step: int, value: Any) -> Problem:
    check, message, wrong = found
    return Problem(
        "wrong",
        check,
        message,
        step,
        gist=message if wrong is None else without_details(message),
        sketch=None if wrong is None else sketch(wrong),
        explained_by=0 if wrong is None else wrong.explained_by,
        depth=1 if wrong is None else wrong.depth,
        path=path_through_cases(reversed(list(traceback.walk_stack(sys._getframe())))),
        form="plain" if is_plain(value) else "tensor" if isinstance(value, torch.Tensor) else "nest",
    )
