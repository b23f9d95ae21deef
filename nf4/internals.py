"""The calls into PyTorch that have no public spelling."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "TRACING_TYPES",
    "Op",
    "dense_order",
    "hide_from_dynamo",
    "inference_like",
    "is_graph_epilogue",
    "is_traced",
    "repair_strides",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map_only",
]


Op = torch._ops.OpOverload
TRACING_TYPES = (FakeTensor, FunctionalTensor)
_MIXES_UP_STRIDES = torch.__version__ < "2.13"


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether this plain tensor only stands for values, so that they can be neither read nor looped over."""
    return torch.compiler.is_dynamo_compiling() or isinstance(tensor, TRACING_TYPES) or tensor.is_meta


def is_graph_epilogue(target: torch.Tensor) -> bool:
    """Whether AOTAutograd is writing a changed input back: the one write that it does not functionalize."""
    functionalizing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
    return functionalizing and not isinstance(target, FunctionalTensor)


def inference_like(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """A context whose new tensors are inference tensors if, and only if, `tensor` is one."""
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(tensor.is_inference())


def dense_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from innermost to outermost, where they are needed to repair the strides.

    AOTAutograd in torch 2.11 gives a subclass that a graph returns its sizes in place of its symbolic strides.
    """
    if not _MIXES_UP_STRIDES or tensor.numel() == 0:
        return ()
    order = tuple(sorted((dim for dim, size in enumerate(tensor.shape) if size != 1), key=tensor.stride))
    return order if repair_strides(order, tensor.shape, tensor.stride()) == tensor.stride() else ()


def repair_strides(order: Sequence[int], size: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    repaired, step = list(stride), 1
    for dim in order:
        repaired[dim], step = step, step * size[dim]
    return tuple(repaired)


def hide_from_dynamo[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Keep Dynamo from compiling `function`, and all that it calls, as frames of their own.

    After a graph break Dynamo tries every Python frame that starts, even one that the dispatcher calls
    (pytorch/ao#544). `torch.compiler.disable` does the same job, but costs eager users a second to import.
    """

    def hidden(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(hidden.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return functools.wraps(function)(hidden)
