"""How each mode runs a function."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from torchconform.reports.format.results import STAGES
from torchconform.trial.exporting import exported


class Compiler:
    """`torch.compile` with a backend or its name, counting the graphs that reach it."""

    def __init__(self, mode: Any) -> None:
        self.mode, self.regions, self._graphs = mode, 0, 0
        backend = torch._dynamo.lookup_backend("eager" if mode == "dynamo" else mode)

        def counting(graph: torch.fx.GraphModule, inputs: list[torch.Tensor], **options: Any) -> Any:
            compiled = backend(graph, inputs, **_options_for(mode, options))
            # Only now, since Dynamo can be told to swallow the backend's exception and run uncompiled.
            self._graphs += 1
            return compiled

        # Dynamo names the backend in its messages.
        counting.__name__ = str(mode)
        self._backend = counting

    @property
    def graphs(self) -> int:
        return self._graphs

    def __call__(self, function: Any, **options: Any) -> Any:
        self.regions += 1
        return torch.compile(function, backend=self._backend, **options)


def _options_for(mode: Any, given: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile` passes its `mode` and `options` to a backend that is a function. They are Inductor's settings."""
    if mode == "inductor" and given:
        own = {name.replace("-", "_"): value for name, value in given.get("options", {}).items()}
        return {"config_patches": torch._inductor.list_mode_options(given.get("mode", "default")) | own}
    return given if isinstance(mode, str) and mode not in STAGES else {}


class Thunder(Compiler):
    """`thunder.jit`, which traces by itself and takes none of `torch.compile`'s options."""

    def __init__(self, mode: str) -> None:
        self.mode, self.regions = mode, 0
        self._thunder = importlib.import_module("thunder")
        self._jitted: dict[Any, Any] = {}

    @property
    def graphs(self) -> int:
        return sum(self._thunder.cache_misses(jitted) for jitted in self._jitted.values())

    def __call__(self, function: Any, **options: Any) -> Any:
        self.regions += 1
        # Dynamo keeps its graphs with the code, and Thunder with the wrapper: share one wherever that is safe.
        shareable = getattr(function, "__closure__", True) is None and not hasattr(function, "__self__")
        key = function.__code__ if shareable else function
        if key not in self._jitted:
            self._jitted[key] = self._thunder.jit(function)
        return self._jitted[key]


class Exporter(Compiler):
    """`torch.export`, alone or with AOTInductor. It takes none of `torch.compile`'s options."""

    def __init__(self, mode: str) -> None:
        self.mode, self.regions, self._graphs = mode, 0, 0

    def __call__(self, function: Any, **options: Any) -> Any:
        self.regions += 1

        def call(*arguments: Any, **keywords: Any) -> Any:
            result = exported(function, ahead_of_time=self.mode == "aoti")(*arguments, **keywords)
            self._graphs += 1
            return result

        return call


# How to run each of `plan.modes.OTHER_MODES`.
OTHER_COMPILERS = {"export": Exporter, "aoti": Exporter, "thunder": Thunder}


def compiler_for(mode: str) -> Compiler | None:
    return None if mode == "eager" else OTHER_COMPILERS.get(mode, Compiler)(mode)


def never_start_at(function: Callable[..., Any]) -> None:
    """Dynamo still follows a call of it from compiled code, but makes no graph of it, or of what it calls, alone."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def is_known(mode: str) -> bool:
    return mode in STAGES or mode in OTHER_COMPILERS or mode in torch.compiler.list_backends(exclude_tags=())


def graph_recorder(keep: Callable[[torch.fx.GraphModule, list[Any]], None]) -> Any:
    """A backend that stops where Inductor would begin, and shows `keep` each graph with its real inputs."""
    from torch._dynamo.backends.common import aot_autograd

    def compiler(graph: torch.fx.GraphModule, examples: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            keep(graph, inputs)
            return graph(*inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
