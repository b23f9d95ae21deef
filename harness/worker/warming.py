"""First compiles: one that warms a process up, and one that shows that a mode works."""

import contextlib
import importlib

import torch
import torch.nn.functional as F

from torchconform.trial.controls import Wrapper
from torchconform.trial.loading import describe_error
from torchconform.trial.modes import compiler_for

# What Inductor imports on the way to its first kernel.
_INDUCTORS_IMPORTS = (
    "torch._inductor.compile_fx",
    "torch._inductor.codegen.cpp",
    "torch._inductor.fx_passes.mkldnn_fusion",
    "torch.utils.cpp_extension",
    "sympy.physics.units",
)


def import_dtensor() -> None:
    """PyTorch imports it in the first op on any subclass, which would cost each fresh worker half a second."""
    if torch.distributed.is_available():
        importlib.import_module("torch.distributed.tensor")


def import_inductor() -> None:
    """It takes a second, which a process can spend while another builds Inductor's header."""
    for name in _INDUCTORS_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # The key of generated code holds a hash of torch's source, which each worker would compute again.
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("torch._inductor.codecache").torch_key()


def compile_a_product(mode: str, device: str) -> None:
    """It needs no kernel, and so no C++ compiler. A mode that does not work is for `why_broken` to report."""
    with contextlib.suppress(Exception):
        if compiler := compiler_for(mode):
            # In a build for an accelerator, backward starts threads that a fork would lose, even with no device.
            x = torch.ones(8, 32, device=device, requires_grad=torch.accelerator.current_accelerator() is None)
            product = compiler(lambda x, w: F.linear(x, w))(x, Wrapper.wrap(torch.ones(4, 32, device=device)))
            if x.requires_grad:
                product.sum().backward()


def why_broken(mode: str, device: str) -> str:
    """Nothing, if the mode gets the simplest function of a plain tensor right."""
    try:
        if compiler := compiler_for(mode):
            x = torch.ones(64, device=device)
            assert torch.allclose(compiler(lambda x: x.exp())(x), x.exp()), "it computes exp wrongly"
    except Exception as error:
        # The C++ compiler's reason comes after its long command line.
        reason = next((line for line in str(error).splitlines() if " error:" in line), "")
        return f"the C++ compiler cannot build a kernel: {reason.strip()[-300:]}" if reason else describe_error(error)
    return ""
