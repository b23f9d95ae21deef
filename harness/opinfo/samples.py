"""The samples of each op, as source text, and the file that keeps them."""

import functools
import os
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import msgspec
import torch
from filelock import FileLock

from torchconform.reports.errors import UsageError
from torchconform.reports.text import one_line
from torchconform.trial.building import seed_generators

# What a sample's text may use, besides its tensors, `dtype` and `device`.
IMPORTS = ("import operator", "from math import inf, nan", "import torch", "import torch.nn.functional as F")
SEED = 0
Variant = Literal["function", "method", "operator", "in place", "out", "gradient"]


@dataclass
class Call:
    variant: Variant
    expression: str
    # The source of each tensor that the expression names.
    tensors: dict[str, str]
    # Those that are floating point, and so can be the subject.
    floating: list[str]
    # For the variant "gradient", those that the result can be differentiated by.
    differentiable: list[str]

    def inputs(self, dtype: torch.dtype, device: str) -> dict[str, torch.Tensor]:
        seed_generators(SEED, device)
        return {name: evaluate(source, dtype, device) for name, source in self.tensors.items()}

    def function(self, dtype: torch.dtype, device: str) -> Any:
        return evaluate(f"lambda {', '.join(self.tensors)}: {self.expression}", dtype, device)


@dataclass
class Op:
    calls: list[Call]
    # OpInfo says that its result is uninitialised memory, or differs from run to run.
    is_undefined: bool = False


def evaluate(source: str, dtype: torch.dtype, device: str) -> Any:
    return eval(_parsed(source), _names(dtype, device))


@functools.lru_cache(256)
def _parsed(source: str) -> CodeType:
    return compile(source, "<sample>", "eval")


@functools.cache
def _names(dtype: torch.dtype, device: str) -> dict[str, Any]:
    exec("\n".join(IMPORTS), names := {"dtype": dtype, "device": device})
    return names


@functools.cache
def all_ops() -> dict[str, Op]:
    """By name. Extracting them takes a quarter of a minute, so they are kept beside this build's kernels."""
    sources = [Path(__file__).with_name(f"{name}.py") for name in ("samples", "spelling", "extract")]
    digest = zlib.crc32(b"".join(source.read_bytes() for source in sources))
    path = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], f"opinfo-{digest:x}.json")
    with FileLock(path.with_suffix(".lock")):
        try:
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Op])
        except OSError, msgspec.DecodeError:
            _extract_to(path)
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Op])


def _extract_to(path: Path) -> None:
    program = "import sys; sys.path[:] = sys.argv[2:]; from torchconform.opinfo.extract import main; main(sys.argv[1])"
    # A file in the current folder must not shadow what torch imports.
    folders = [folder for folder in sys.path if folder != os.getcwd()]
    done = subprocess.run([sys.executable, "-c", program, path, *folders], capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UsageError(f"cannot read PyTorch's OpInfo database: {one_line(reason)}")
