"""Take each upstream fix out of a copy of the reference, and see the case that cites it fail."""

from pathlib import Path

import pytest
from driving import judging, torch_is_at_least, write

import torchconform.nf4

SOURCE = Path(torchconform.nf4.__file__).parent
WEIGHT_ON_CTX = """
import torch

class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight, None

def torch_function(cls, func, types, args=(), kwargs=None):
    with torch._C.DisableTorchFunctionSubclass():
        return Linear.apply(*args) if func is torch.nn.functional.linear else func(*args, **(kwargs or {}))

NF4Tensor.__torch_function__ = classmethod(torch_function)
"""
DYNAMO_IN_DISPATCH = "NF4Tensor.__torch_dispatch__ = classmethod(NF4Tensor.__torch_dispatch__.__wrapped__)"
DYNAMO_IN_NEW = "NF4Tensor.__new__ = staticmethod(NF4Tensor.__new__.__wrapped__)"
EMPTY_LIKE_STAYS = """
import torch
from .tensor import HANDLERS

def stay(op, tensor, device=None, pin_memory=None, handler=HANDLERS[torch.ops.aten.empty_like.default], **options):
    return handler(op, tensor, **options)

HANDLERS[torch.ops.aten.empty_like.default] = stay
"""
SHARED_DEQUANTIZATION = "from .fast import matmul\nmatmul._tied_to = lambda other, packed: packed"
BACKWARD_SKIPS_TRANSPOSE = """
import torch
from .tensor import HANDLERS

def t(op, tensor, handler=HANDLERS.get(torch.ops.aten.t.default, HANDLERS[None])):
    return handler(op if tensor.is_contiguous() else torch.ops.aten.alias.default, tensor)

HANDLERS[torch.ops.aten.t.default] = t
"""

# The change that a case cites, its cell, and either code to append or text to replace.
LESSONS = {
    "hooks": ("pytorch/ao#323", "backward.saves_through_hooks/float32/cpu/eager", WEIGHT_ON_CTX),
    "version": ("pytorch/ao#323", "backward.write_before_backward/float32/cpu/eager", WEIGHT_ON_CTX),
    "dispatch": ("pytorch/ao#544", "dispatch.under_a_skipped_frame/float32/cpu/dynamo", DYNAMO_IN_DISPATCH),
    "new": ("pytorch/ao#544", "dispatch.built_under_a_skipped_frame/float32/cpu/dynamo", DYNAMO_IN_NEW),
    "frozen": (
        "pytorch/ao#799",
        "flatten.metadata_hashes/float32/cpu/eager",
        ("@dataclass(frozen=True)\nclass Metadata", "@dataclass\nclass Metadata"),
    ),
    "device": ("pytorch/ao#881", "empty_like.device/float32/cpu/eager", EMPTY_LIKE_STAYS),
    "offload": ("pytorch/ao#881", "offload.hooks/float32/cpu/eager", EMPTY_LIKE_STAYS),
    "transpose": (
        "thunder#1489",
        "unroll.transpose_gradient/float32/cpu/aot_eager",
        BACKWARD_SKIPS_TRANSPOSE,
    ),
    "split": ("thunder#1489", "backward.saved_bytes/float32/cpu/inductor", SHARED_DEQUANTIZATION),
}
# From these releases on, PyTorch itself keeps the reference from the harm.
HARMLESS_FROM = {"dispatch": "2.15", "split": "2.14"}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lessons")
    for name, (_, _, edit) in LESSONS.items():
        package = folder / f"without_{name}"
        for file in SOURCE.rglob("*.py"):
            source = file.read_text().replace("torchconform.nf4", package.name)
            if isinstance(edit, tuple):
                source = source.replace(*edit)
            elif file == SOURCE / "__init__.py":
                source += f"\n{edit}\n"
            write(package / file.relative_to(SOURCE), source)
    cells = [f"{who}/{cell}" for name, (_, cell, _) in LESSONS.items() for who in ("nf4", f"without_{name}:to_nf4")]
    with judging(folder, cell=cells) as judged:
        yield judged


@pytest.mark.parametrize("name", LESSONS)
def test_the_case_fails_without_the_fix(judge, name):
    change, cell, _ = LESSONS[name]
    assert judge(f"nf4/{cell}").outcome == "pass"
    result = judge(f"without_{name}:to_nf4/{cell}")
    assert change in result.rule
    is_harmless = name in HARMLESS_FROM and torch_is_at_least(HARMLESS_FROM[name])
    assert result.outcome == "pass" if is_harmless else result.failed
