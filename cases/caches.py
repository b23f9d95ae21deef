"""The compile caches on disk, which users have on, and which every other topic runs without."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from torchconform import Cell, each, settings
from torchconform.trial.compile_caches import cache_lookups, empty_caches, start_again

COMPILE_IN_ONE_DTYPE = True
with_inductor = settings(modes=("inductor",), runs_once=True)

# Two weights of one shape that a careless key would confuse.
LOOKALIKES = {
    "scale": lambda cell: (cell.subclass(128, 128), cell.subclass(128, 128, std=5)),
    "transposed": lambda cell: (cell.subclass(128, 128), cell.subclass(128, 128).t()),
    "offset": lambda cell: cell.subclass(256, 128).chunk(2),
}


def _run_afresh(cell: Cell, weight: Any) -> None:
    start_again()
    cell.assert_agrees(cell.run(lambda x, w: F.linear(x, w), cell.dense(8, 128), weight), "the result")


@with_inductor
@settings(harm="cost")
def test_is_hit(cell: Cell) -> None:
    """A second run finds the first one's graph in the cache.

    Whatever goes into the key must be the same for an equivalent weight: no id, and no repr with an address.
    """
    with empty_caches():
        for weight in (cell.subclass(256, 128), cell.subclass(256, 128)):
            _run_afresh(cell, weight)
            # AOTAutograd swallows what this raises, and does without its cache.
            key = getattr(weight, "_stable_hash_for_caching", str)()
            assert isinstance(key, str), f"_stable_hash_for_caching gives a {type(key).__name__}, not a str"
    if cell.mode == "inductor":
        assert not cache_lookups("miss"), "an equivalent weight misses the warm compile cache"
        assert cache_lookups("hit"), "the compile caches are bypassed"


@with_inductor
@each(LOOKALIKES)
def test_lookalike(cell: Cell, weights: Callable[..., Any]) -> None:
    """A warm cache never serves a graph that is right only for another weight.

    _stable_hash_for_caching must cover the sizes, the strides, the metadata and the layout of each inner tensor.
    """
    with empty_caches():
        for weight in weights(cell):
            _run_afresh(cell, weight)
