"""Letting plain operands meet a subclass that takes none, such as DTensor. Repro scripts quote this."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


class Joining(torch.overrides.TorchFunctionMode):
    """In each call that is given the subclass, the other tensors go through the subject's `join` first."""

    def __init__(self, join: Callable[[torch.Tensor, Any], torch.Tensor], kind: type) -> None:
        super().__init__()
        self.join, self.kind = join, kind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if met := [part for part in tree_leaves((args, kwargs)) if isinstance(part, self.kind)]:

            def joined(given: Any) -> Any:
                return tree_map_only(
                    torch.Tensor, lambda t: t if isinstance(t, self.kind) else self.join(t, met[0]), given
                )

            # The tensors that it differentiates by must stay the very ones.
            args, kwargs = (args, joined(kwargs)) if func is torch.autograd.grad else joined((args, kwargs))
        return func(*args, **kwargs)
