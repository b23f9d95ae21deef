"""Skipping work of PyTorch's that has no effect on what is compiled. Where a name is gone, it only gets slower."""

import functools
import importlib
from pathlib import Path
from typing import Any

from filelock import FileLock


def skip_guard_timing() -> None:
    """After each compile, Dynamo flushes the CPU's caches in order to time its guards, for a log line."""
    guards: Any = importlib.import_module("torch._dynamo.guards")
    guards.profile_guard_manager = lambda *arguments: 0.0


def skip_cpp_warnings() -> None:
    """With AVX2, g++ prints thousands of warnings about PyTorch's headers for each kernel, and no one reads them."""
    builder: Any = importlib.import_module("torch._inductor.cpp_builder")
    builder._get_warning_all_cflag = lambda *arguments, **options: ["w"]


def share_generated_code(folder: Path | None) -> None:
    """Let Inductor reuse the code that it has generated for the very same graph, or with None, stop it.

    By then Dynamo and AOTAutograd have run the subject's code, and the graph holds only plain tensors. The folder
    must still be one subject's and one run's, since a subject may register lowerings and ops of its own.
    """
    from torch._inductor import codecache, config

    cache: Any = codecache.FxGraphCache
    config.fx_graph_cache = folder is not None and hasattr(cache, "_get_tmp_dir")
    if config.fx_graph_cache:
        cache._get_tmp_dir = staticmethod(lambda: str(folder))


def generate_code_in_turns(lock: Path | None) -> None:
    """Ranks meet each graph at the same moment. If one waits for the other, it finds the code in the shared folder."""
    module: Any = importlib.import_module("torch._inductor.compile_fx")
    if generate := _shipped(module, "_compile_fx_inner"):

        def in_turn(*arguments: Any, **options: Any) -> Any:
            with FileLock(str(lock), is_singleton=True):
                return generate(*arguments, **options)

        module._compile_fx_inner = functools.wraps(generate)(in_turn) if lock else generate


@functools.cache
def _shipped(module: Any, name: str) -> Any:
    return getattr(module, name, None)


def build_dtype_rules_once() -> None:
    """Inductor rebuilds its one table of dtype rules for every op that it generates code for."""
    from torch._inductor import dtype_propagation, utils

    handler: Any = getattr(dtype_propagation, "DtypePropagationOpsHandler", None)
    rules = getattr(utils, "op_dtype_propagation_rules", None)
    if handler is None or rules is None:
        return
    build = handler.__init__

    def build_if_changed(self: Any) -> None:
        if vars(self).get("_built_from") != rules:
            build(self)
            self._built_from = dict(rules)

    handler.__init__ = build_if_changed
