"""Running a function through torch.export, and on through AOTInductor. Repro scripts quote this."""

import tempfile
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torchconform.checks import is_plain


class Holder(torch.nn.Module):
    """A call as users export one: the subclasses are the module's state, and the plain tensors its inputs."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        leaves, self.layout = tree_flatten(arguments)
        self.function, self.count = function, len(leaves)
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.places = [i for i, leaf in enumerate(leaves) if is_plain(leaf)]
        for index in set(range(self.count)) - {*self.constants, *self.places}:
            self.register_buffer(f"held_{index}", leaves[index])

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = self.constants | dict(zip(self.places, inputs, strict=True))
        leaves = [given[i] if i in given else getattr(self, f"held_{i}") for i in range(self.count)]
        arguments, keywords = tree_unflatten(leaves, self.layout)
        return self.function(*arguments, **keywords)


def exported(function: Callable[..., Any], ahead_of_time: bool) -> Callable[..., Any]:
    """Each call exports the function anew, and runs the program."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        inputs = tuple(filter(is_plain, tree_leaves((arguments, keywords))))
        program = torch.export.export(Holder(function, (arguments, keywords)), inputs)
        return (packaged(program) if ahead_of_time else program.module())(*inputs)

    return call


def packaged(program: torch.export.ExportedProgram) -> Callable[..., Any]:
    """The program, compiled by AOTInductor and loaded again."""

    def any_is_subclass(nodes: Any) -> bool:
        return any(hasattr(getattr(node, "meta", {}).get("val"), "__tensor_flatten__") for node in tree_leaves(nodes))

    for node in program.graph.nodes:
        if node.op == "output" and any_is_subclass(node.args):
            raise SkipTest("AOTInductor cannot return a subclass")
        writes = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        if writes and any_is_subclass((node.args[:1], node.kwargs.get("out"))):
            raise SkipTest("AOTInductor has its own copy of a weight, so a write to that cannot be seen")
    with tempfile.TemporaryDirectory() as folder:
        return torch._inductor.aoti_load_package(
            torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/program.pt2")
        )
