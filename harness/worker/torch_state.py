"""Putting PyTorch's global state back as it was shipped, whatever a module or an earlier trial did to it."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._config_module import ConfigModule

from torchconform.trial import pinning
from torchconform.trial.building import keep_full_precision

Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
_UNSET = object()


def _attribute(owner: Any, name: str) -> Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _switches() -> list[Switch]:
    """Each is a way to read a global, and a way to set it."""
    future, backends = torch.__future__, torch.backends
    switches: list[Switch] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (torch.is_warn_always_enabled, torch.set_warn_always),
        (torch._C._is_multithreading_enabled, torch._C._set_multithreading_enabled),
        (future.get_swap_module_params_on_conversion, future.set_swap_module_params_on_conversion),
        (future.get_overwrite_module_params_on_conversion, future.set_overwrite_module_params_on_conversion),
        (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
        (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
        (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
        (sys.getrecursionlimit, sys.setrecursionlimit),
        (os.getcwd, os.chdir),
    ]
    for device in ("cpu", "cuda"):
        switches.append((partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device)))
        switches.append((partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)))
    for owner, names in {
        backends: ["fp32_precision"],
        backends.mkldnn: ["enabled"],
        backends.mkldnn.conv: ["fp32_precision"],  # type: ignore[attr-defined]
        backends.cudnn: ["enabled", "benchmark", "deterministic"],
    }.items():
        switches += [_attribute(owner, name) for name in names]
    return switches


class TorchState:
    """Made just after torch is imported, when all is still as shipped."""

    def __init__(self) -> None:
        self._switches = [(read, write, read()) for read, write in _switches()]
        self._warning_filters = list(warnings.filters)
        # The value of each setting of Dynamo, Inductor and the like, for the modules that are imported so far.
        self._settings: dict[Any, dict[str, Any]] = {}
        self._module_count = 0
        self._guards: list[Any] = []
        self.restore()

    def restore(self) -> None:
        self._leave_modes()
        for read, write, shipped in self._switches:
            if read() != shipped:
                write(shipped)
        torch.set_num_threads(1)
        torch.set_flush_denormal(False)
        keep_full_precision()
        pinning.end_emulation()
        if warnings.filters != self._warning_filters:
            warnings.resetwarnings()
            warnings.filters.extend(self._warning_filters)  # type: ignore[attr-defined]
        self._adopt_new_settings()
        for module, values in self._settings.items():
            for name, value in values.items():
                if getattr(module, name, _UNSET) != value:
                    setattr(module, name, _own_copy(value))
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("default")
            torch._dynamo.utils._set_error_on_graph_break(False)
            torch.compiler.reset()

    def _adopt_new_settings(self) -> None:
        """Take in the modules of settings that were imported since the last call, with their shipped values."""
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        for module in list(sys.modules.values()):
            # isinstance would wake a lazy module.
            if issubclass(type(module), ConfigModule) and module not in self._settings:
                entries = module._config.items()
                usable = {name: e for name, e in entries if not (e.alias or getattr(e, "deprecated", False))}
                self._settings[module] = {name: _shipped(entry) for name, entry in usable.items()}

    @contextmanager
    def keeping_settings(self) -> Iterator[list[str]]:
        """The compiler's settings that change in here stay changed. They are added to the list, as `name = value`."""
        self.restore()
        changes: list[str] = []
        yield changes
        self._adopt_new_settings()
        for module, values in self._settings.items():
            for name, value in values.items():
                if (now := getattr(module, name)) != value:
                    values[name] = _own_copy(now)
                    changes.append(f"{module.__name__}.{name} = {now!r}")
        self.restore()

    def _leave_modes(self) -> None:
        """Leave the contexts that were entered and never left."""
        if torch._C._len_torch_function_stack():
            torch.set_default_device(None)
        while torch._C._len_torch_function_stack():
            torch._C._pop_torch_function_stack()
        while torch._C._len_torch_dispatch_stack():
            mode = torch.utils._python_dispatch._get_current_dispatch_mode()
            torch._C._pop_torch_dispatch_stack(getattr(mode, "_mode_key", None))
        while torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        if torch.is_inference_mode_enabled():
            # Only the object that entered it can leave it, so another is put on top.
            self._guards.append(guard := torch.inference_mode(False))
            guard.__enter__()


def _shipped(entry: Any) -> Any:
    """What a setting is when no code has touched it. An environment variable may have."""
    unset = torch.utils._config_module._UNSET_SENTINEL
    return _own_copy(next(v for v in (entry.env_value_force, entry.env_value_default, entry.default) if v is not unset))


def _own_copy(value: Any) -> Any:
    """A list of settings is often changed in place."""
    return copy.copy(value) if isinstance(value, list | set | dict) else value
