"""Turning on, for one case, the compile caches that workers run without. Repro scripts quote this."""

import contextlib
import tempfile
from collections.abc import Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def empty_caches() -> Iterator[None]:
    """AOTAutograd's and Inductor's caches are on in here, as they are for users. Built kernels are still shared."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    switch = torch._functorch.config._config["enable_autograd_cache"]  # type: ignore[attr-defined]
    with (
        tempfile.TemporaryDirectory() as folder,
        torch._inductor.config.patch(fx_graph_cache=True),
        mock.patch.object(switch, "env_value_force", True),
        mock.patch.object(AOTAutogradCache, "_get_tmp_dir", staticmethod(lambda: f"{folder}/autograd")),
        mock.patch.object(FxGraphCache, "_get_tmp_dir", staticmethod(lambda: f"{folder}/inductor")),
    ):
        yield


def start_again() -> None:
    """Forget all that a new process would not know."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def cache_lookups(kind: str) -> int:
    """How many lookups since `start_again` were a "hit", or a "miss"."""
    counters = torch._dynamo.utils.counters
    return counters["aot_autograd"][f"autograd_cache_{kind}"] + counters["inductor"][f"fxgraph_cache_{kind}"]
