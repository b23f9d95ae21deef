"""Drawing valid programs with hypothesis. Plain tensors of zeros tell which calls are valid, and their shapes."""

import copy
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hypothesis
import torch
import torch.nn.functional as F
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir

from torchconform.explore.ops import OPS
from torchconform.explore.program import Program, Step

MAX_STEPS = 6
# Mostly shapes that block quantizers take.
SHAPES = ((128, 128), (256, 128), (128, 256), (128, 128), (256, 128), (2, 64, 128), (37, 51))


class NothingFits(Exception):
    pass


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return self.name


class Picker:
    """What an op chooses its arguments with."""

    def __init__(self, draw: Any) -> None:
        self._draw = draw
        self.inputs: dict[str, str] = {}
        self._values: dict[str, torch.Tensor] = {}
        self._pool: list[Variable] = []

    def one[T](self, *choices: T) -> T:
        if not choices:
            raise NothingFits
        return choices[self._draw(strategies.sampled_from(range(len(choices))))]

    def tensor(self, dims: int | None = None) -> Variable:
        """The subclass, or something made from it. Recent ones are preferred, which makes chains."""
        fitting = [t for t in reversed(self._pool) if dims in (None, len(t.shape))]
        return self.one(*fitting[:1], *fitting)

    def dim(self, tensor: Variable) -> int:
        return self.one(*range(len(tensor.shape)))

    def dense(self, shape: Sequence[int], dtype: torch.dtype, may_train: bool = False) -> Variable:
        trains = ", requires_grad=True" if may_train and self.one(False, True) else ""
        return self._input("x", "dense", shape, dtype, trains)

    def subclass(self, shape: Sequence[int], dtype: torch.dtype) -> Variable:
        self._pool.append(self._input("t", "subclass", shape, dtype))
        return self._pool[-1]

    def source_for(self, target: Variable) -> Variable:
        """Something to copy into the target. A copy between overlapping tensors has no defined result."""
        kind = self.one("subclass", "dense", "pool")
        if kind == "pool":
            return self.one(*(t for t in self._pool if t.shape == target.shape and not self._overlap(t, target)))
        return self.dense(target.shape, target.dtype) if kind == "dense" else self.subclass(target.shape, target.dtype)

    def step(self, op: str) -> Step | None:
        known = len(self._pool)
        try:
            expression = OPS[op].source(self)
            names = {
                "torch": torch,
                "F": F,
                "copy": copy,
                "unpickled": copy.deepcopy,
                "reloaded": copy.deepcopy,
            }
            value = eval(expression, names, self._values)
            if not value.numel():
                raise NothingFits
        except NothingFits, RuntimeError, IndexError:
            del self._pool[known:]
            return None
        result = self._name("t", value)
        if OPS[op].kind != "product":
            self._pool.append(result)
        return Step(op, result.name, expression)

    def _input(self, prefix: str, maker: str, shape: Sequence[int], dtype: torch.dtype, more: str = "") -> Variable:
        variable = self._name(prefix, torch.zeros(tuple(shape), dtype=dtype))
        self.inputs[variable.name] = f"cell.{maker}({''.join(f'{size}, ' for size in shape)}dtype={dtype}{more})"
        return variable

    def _name(self, prefix: str, value: torch.Tensor) -> Variable:
        name = f"{prefix}{len(self._values)}"
        self._values[name] = value
        return Variable(name, tuple(value.shape), value.dtype)

    def _overlap(self, first: Variable, second: Variable) -> bool:
        return len({self._values[t.name].untyped_storage().data_ptr() for t in (first, second)}) == 1


@strategies.composite
def _programs(draw: Any, dtypes: Sequence[str], compiled: bool) -> Program:
    pick = Picker(draw)
    dtype = pick.one(*dtypes)
    pick.subclass(pick.one(*SHAPES), getattr(torch, dtype))
    steps: list[Step] = []
    for _ in range(pick.one(*range(2, MAX_STEPS + 1))):
        # What the steps before it share, only a write can show. So a later step is often one.
        writes = ["copy"] * 6 if steps else []
        if step := pick.step(pick.one(*writes, *OPS)):
            steps.append(Step(step.op, step.result, step.expression, fused=compiled and pick.one(True, False)))
    hypothesis.assume(any(OPS[step.op].compiled for step in steps))
    return Program(dtype, tuple(pick.inputs.items()), tuple(steps))


# Every subject gets the same programs, and drawing them takes as long as running them.
@functools.lru_cache(maxsize=8)
def generate(count: int, seed: str, dtypes: tuple[str, ...], compiled: bool) -> list[Program]:
    programs: list[Program] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(_programs(dtypes, compiled))
    def collect(program: Program) -> None:
        programs.append(program)

    # Hypothesis would leave its notes in the user's folder.
    with tempfile.TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)
        collect()
    return sorted(programs, key=lambda program: len(program.steps))
