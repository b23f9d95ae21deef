"""The evidence for a pass: that the case really used its subject, and checked something about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchconform.checks import is_plain


class StandInWatch(TorchFunctionMode):
    """Sees what the dense twin does with the plain tensors that stand in for the subject.

    The twin is watched, and not the subject, because watching would change what Dynamo compiles.
    """

    def __init__(self) -> None:
        super().__init__()
        # By storage, since a parameter is made without a call that shows here. Holding a storage keeps its id.
        self._stand_ins: dict[int, torch.UntypedStorage] = {}
        # The twin looked at one of them, if only at its shape; read its values; ran an op on it.
        self.looked = self.read = self.computed = False

    def add(self, stand_in: torch.Tensor) -> None:
        self._stand_ins[id(stand_in.untyped_storage())] = stand_in.untyped_storage()

    @property
    def used_values(self) -> bool:
        return self.read or self.computed

    def note_read(self, value: Any) -> None:
        if self._stand_ins and not self.read:
            with self.paused():
                self.read = any(map(self._is_stand_in, tree_leaves(value)))

    def _is_stand_in(self, part: Any) -> bool:
        return is_plain(part) and torch._C._has_storage(part) and id(part.untyped_storage()) in self._stand_ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [] if self.computed else list(filter(self._is_stand_in, tree_leaves((args, kwargs))))
        self.looked = self.looked or bool(given)
        result = func(*args, **(kwargs or {}))
        if given:
            name = getattr(func, "__name__", "")
            writes = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
            made = [part for part in tree_leaves(result) if isinstance(part, torch.Tensor) and part is not given[0]]
            self.computed = writes or bool(made)
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the subject's own code, and for the harness's."""
        modes = torch.overrides._get_current_function_mode_stack()
        _set_modes([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            _set_modes(modes)


def _set_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch.overrides._pop_mode()
    for mode in modes:
        torch.overrides._push_mode(mode)
