"""Doing once what Inductor would do again in every process: probing the CPU and precompiling its header.

Neither changes what is compiled, or with which flags. The hooks are private, so where a PyTorch lacks
them Inductor simply does the work itself.
"""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from torchconform.cache import cache_folder
from torchconform.reports.errors import UsageError


@functools.cache
def cpp_compiler() -> str:
    """The version of the compiler that Inductor will use on the CPU."""
    name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    done = subprocess.run([name, "--version"], capture_output=True, text=True) if shutil.which(name) else None
    if done is None or done.returncode or not done.stdout:
        raise UsageError(
            f"the inductor mode needs a C++ compiler, and {name!r} does not run: "
            "install it, set CXX, or choose other modes with --mode"
        )
    return done.stdout.splitlines()[0]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def use_kernel_cache() -> None:
    """Kernels are keyed by their source and flags. The folder adds the PyTorch whose headers they include."""
    folder = cache_folder() / "kernels" / f"{torch.__version__}-{torch.version.git_version[:12]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot use the cache {folder}: {error.strerror}. Set TORCHCONFORM_CACHE") from error
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _remembered(key: tuple[object, ...], compute: Callable[[], Any], still_good: Callable[[Any], bool]) -> Any:
    # The time stamp changes when PyTorch is installed or built again.
    installation = (torch.__file__, os.stat(torch._C.__file__).st_mtime_ns, cpp_compiler())
    path = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "remembered", _digest(installation, key))
    with FileLock(path.with_suffix(".lock")):
        if path.exists() and (text := path.read_text()).endswith("\n") and still_good(known := json.loads(text)):
            return known
        answer = compute()
        path.write_text(json.dumps(answer) + "\n")
        return answer


@functools.cache
def share_setup() -> None:
    from torch._inductor import codecache, cpu_vec_isa

    if probe := getattr(cpu_vec_isa.VecISA, "check_build", None):

        def check_build(isa: Any, code: str) -> bool:
            key = (str(isa), isa.build_arch_flags(), code)
            return _remembered(key, lambda: probe(isa, code), lambda answer: True)

        cpu_vec_isa.VecISA.check_build = check_build  # type: ignore[assignment]

    if precompile := getattr(codecache, "_precompile_header", None):

        def precompile_header(*arguments: Any, **options: Any) -> str:
            build = functools.partial(precompile, *arguments, **options)
            return _remembered(
                arguments, build, lambda header: any(Path(header).parent.glob(f"{Path(header).name}.?ch"))
            )

        # Inductor keeps its headers in a folder that it shares between all installations.
        codecache._HEADER_DIR = os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], "headers")
        codecache._precompile_header = precompile_header  # type: ignore[assignment]


def build_header() -> None:
    """Compile one kernel, which needs the probes and the header."""
    torch.compile(lambda x: x.sin())(torch.ones(64))
