"""Trying the graphs that Inductor gets by themselves. They hold only plain tensors, so no subject is needed."""

import textwrap
from dataclasses import replace
from typing import Any

import torch

from torchconform.trial.modes import Compiler, graph_recorder
from torchconform.trial.run import Attempt
from torchconform.verdict.records import Problem, Trial, without_details

# make_tensor takes neither.
_MADE_FROM_BYTES = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
_SCRIPT = '''\
# Inductor gets this graph wrong, on torch {version}. No tensor subclass takes part.
import math
import operator
from math import inf, nan
from types import SimpleNamespace

import torch
from torch import device
from torch.testing import make_tensor

torch.set_num_threads({threads})


{code}


def inputs():
    torch.manual_seed(0)
    return [
        SimpleNamespace({constants}),
{inputs}
    ]


def run(function):
    """The results, and the inputs, which the graph may write to."""
    arguments = inputs()
    return [t.double() for t in (*function(*arguments), *arguments) if isinstance(t, torch.Tensor) and not t.is_meta]


def assert_alike(results, references):
    for actual, expected in zip(results, references):
        actual, expected = actual.nan_to_num(1e9, 1e9, -1e9), expected.nan_to_num(1e9, 1e9, -1e9)
        # Fusing ops changes how they round, but by far less than this.
        count = int(((actual - expected).abs() > 0.05 * expected.abs()).sum())
        assert (actual - expected).norm() <= 0.05 * expected.norm(), f"{{count}} of {{actual.numel()}} values differ"


if __name__ == "__main__":
    assert_alike(run(torch.compile(forward)), run(forward))
'''


def capture_graphs(attempt: Attempt) -> Trial:
    scripts: dict[str, None] = {}

    def keep(graph: torch.fx.GraphModule, inputs: list[Any]) -> None:
        # Inductor draws other random numbers than eager mode does.
        tags = [tag for node in graph.graph.nodes for tag in getattr(node.target, "tags", ())]
        if torch.Tag.nondeterministic_seeded not in tags:
            scripts[_script(graph, inputs)] = None

    trial = replace(attempt, compiler=Compiler(graph_recorder(keep)), rounds=1).run()
    return Trial(finished=trial.finished, scripts=list(scripts))


def try_graphs(attempt: Attempt, captured: Trial) -> Trial:
    """Run the scripts until one fails under Inductor."""
    for script in captured.scripts:
        names: dict[str, Any] = {"__name__": "graph"}
        try:
            exec(script, names)
            run, forward, assert_alike = names["run"], names["forward"], names["assert_alike"]
            assert_alike(run(forward), _without_stale_memory(run, forward))
        except Exception:
            continue  # It needs the subject's own ops or its real inputs, or it returns uninitialised memory.
        try:
            compiled = run(torch.compile(forward))
        except Exception as error:
            problem = attempt.classify(error)
            message = f"Inductor cannot compile one of its graphs: {problem.message}"
            cause = f"Inductor cannot compile a graph, and raises {without_details(problem.message)}"
            return Trial([replace(problem, message=message, cause=cause)], scripts=[script])
        try:
            assert_alike(compiled, run(forward))
        except AssertionError as error:
            cause = "Inductor computes a graph wrongly"
            return Trial(
                [Problem("wrong", "graph", f"{cause}: {error} from eager mode's.", cause=cause)], scripts=[script]
            )
    return Trial(finished=True)


def _without_stale_memory(run: Any, forward: Any) -> Any:
    # Deterministic mode fills each new empty tensor with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return run(forward)
    finally:
        torch.use_deterministic_algorithms(False)


def _script(graph: torch.fx.GraphModule, inputs: list[Any]) -> str:
    constants = [f"{name}={_constant(tensor)}" for name, tensor in graph.named_buffers()]
    return _SCRIPT.format(
        version=torch.__version__,
        threads=torch.get_num_threads(),
        code="\n".join(line.partition(";  ")[0] for line in graph.code.strip().splitlines()),
        constants=", ".join(constants),
        inputs=textwrap.indent("\n".join(f"{_like(value)}," for value in inputs), " " * 8),
    )


def _constant(tensor: torch.Tensor) -> str:
    if tensor.numel() > 256:
        return _like(tensor)
    return f"torch.tensor({tensor.tolist()}, dtype={tensor.dtype}, device='{tensor.device}')"


def _like(value: Any) -> str:
    """Source text for random values in the range and with the layout of this input."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if value.dtype in _MADE_FROM_BYTES:
        return f"{_like(value.view(torch.uint8))}.view({value.dtype})"
    options = f"dtype={value.dtype}, device='{value.device}'"
    if value.numel() and not value.is_meta and value.dtype != torch.bool:
        low, high = (float(end) for end in value.detach().double().nan_to_num(0, 0, 0).aminmax())
        options += (
            f", low={low:.6g}, high={high:.6g}"
            if value.is_floating_point()
            else f", low={low:.0f}, high={high + 1:.0f}"
        )
    if value.is_contiguous() and not value.storage_offset():
        return f"make_tensor({tuple(value.shape)}, {options})"
    storage = value.untyped_storage().nbytes() // value.element_size()
    layout = f"{tuple(value.shape)}, {value.stride()}, {value.storage_offset()}"
    return f"make_tensor({storage}, {options}).as_strided({layout})"
