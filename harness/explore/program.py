"""A program, its text as a case, and its shorter forms."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchconform.explore.ops import OPS

IMPORTS = """\
import copy

import torch
import torch.nn.functional as F

from torchconform.cases.serialize import reloaded
from torchconform.cases.serialize import unpickled
from torchconform.explore.pool import Pool
"""
RULE = "After each step, every tensor agrees with its dense twin."
_VARIABLE = re.compile(r"\b[tx]\d+\b")


@dataclass(frozen=True)
class Step:
    op: str
    result: str
    expression: str
    # No graph break comes between this step and the next.
    fused: bool = False

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(_VARIABLE.findall(self.expression)))


@dataclass(frozen=True)
class Program:
    dtype: str
    # The names and the source of the tensors that it starts with.
    inputs: tuple[tuple[str, str], ...]
    steps: tuple[Step, ...]

    def segments(self) -> Iterator[list[Step]]:
        """The steps between graph breaks. One that loses precision ends a segment, so that it can be modelled."""
        segment: list[Step] = []
        for step, following in zip(self.steps, [*self.steps[1:], None], strict=True):
            segment.append(step)
            op = OPS[step.op]
            if not (step.fused and op.kind == "exact" and op.compiled and following and OPS[following.op].compiled):
                yield segment
                segment = []

    def source(self) -> str:
        used = {name for step in self.steps for name in step.operands}
        inputs = "".join(f"        {name}={source},\n" for name, source in self.inputs if name in used)
        lines = [
            f'{IMPORTS}\n\ndef test_program(cell):\n    """{RULE}"""\n    pool = Pool(\n        cell,\n{inputs}    )'
        ]
        for segment in self.segments():
            made = [step.result for step in segment]
            operands = dict.fromkeys(name for step in segment for name in step.operands if name not in made)
            results = [f'"{step.result}": ({step.result} := {step.expression})' for step in segment[:-1]]
            results.append(f'"{made[-1]}": {segment[-1].expression}')
            op = OPS[segment[-1].op]
            options = f'"{op.kind}"' + ("" if op.compiled else ", compiled=False")
            lines.append(f"    pool.assert_step(lambda {', '.join(operands)}: {{{', '.join(results)}}}, {options})")
        return "\n".join(lines) + "\n"

    def unfused(self) -> Program:
        return replace(self, steps=tuple(replace(step, fused=False) for step in self.steps))

    def without_line(self, line: int) -> Program:
        """Drop the step on that line of the unfused source, and the steps that need its result."""
        index = len(self.steps) - 1 - (self.unfused().source().count("\n") - line)
        gone = {self.steps[index].result} if index >= 0 else set()
        for step in self.steps:
            if gone.intersection(step.operands):
                gone.add(step.result)
        return replace(self, steps=tuple(step for step in self.steps if step.result not in gone))

    def shorter(self) -> Iterator[Program]:
        """The program without one or two of its steps, or with a graph break more. Some of these are invalid."""
        for index in reversed(range(len(self.steps))):
            yield from self._without(index)
        for index in reversed(range(1, len(self.steps))):
            yield from (twice for once in self._without(index) for twice in once._without(index - 1))
        for index, step in enumerate(self.steps):
            if step.fused:
                yield replace(self, steps=(*self.steps[:index], replace(step, fused=False), *self.steps[index + 1 :]))

    def _without(self, index: int) -> Iterator[Program]:
        """Later steps use the removed step's first operand in place of its result."""
        gone = self.steps[index]
        pattern = re.compile(rf"\b{gone.result}\b")
        later = [replace(s, expression=pattern.sub(gone.operands[0], s.expression)) for s in self.steps[index + 1 :]]
        if len(self.steps) > 1:
            yield replace(self, steps=(*self.steps[:index], *later))
