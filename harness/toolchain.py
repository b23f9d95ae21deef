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
from torchconform.reports.files import write_atomically

# The builds of PyTorch whose kernels are kept. Each has a header of about 150 MB, and a nightly is a new build.
KEPT_BUILDS = 8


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


def raise_if_at_fault(error: Exception) -> None:
    """A compiler that cannot build the simplest kernel would fail every cell, and blame the subject."""
    if "CppCompileError" in f"{type(error).__name__} {error}":
        said = next((line for line in str(error).splitlines() if "error:" in line), "it gave no reason")
        raise UsageError(f"the C++ compiler cannot build Inductor's kernels: {said.strip()[-300:]}") from error


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def use_kernel_cache() -> None:
    """Kernels are keyed by their source and flags. The folder adds the PyTorch whose headers they include."""
    folder = cache_folder() / "kernels" / f"{torch.__version__}-{torch.version.git_version[:12]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.touch()
        for unused in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-KEPT_BUILDS]:
            shutil.rmtree(unused, ignore_errors=True)
    except OSError as error:
        raise UsageError(f"cannot use the cache {folder}: {error.strerror}. Set TORCHCONFORM_CACHE") from error
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def _note(*key: object) -> Path:
    """Where to keep a fact about this installation and compiler. Installing or building again changes it."""
    installation = (torch.__file__, os.stat(torch._C.__file__).st_mtime_ns, cpp_compiler(), _cpu_features())
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "notes", _digest(installation, key))


def _cpu_features() -> object:
    return sorted(torch.cpu.get_capabilities().items())


def _remembered(key: tuple[object, ...], compute: Callable[[], Any], still_good: Callable[[Any], bool]) -> Any:
    path = _note(*key)
    with FileLock(path.with_suffix(".lock")):
        if path.exists() and still_good(known := json.loads(path.read_text())):
            return known
        answer = compute()
        write_atomically(path, [json.dumps(answer)])
        return answer


def _is_built(header: str) -> bool:
    return any(os.path.exists(header + suffix) for suffix in (".gch", ".pch"))


def share_setup(assume_probes_pass: bool = False) -> None:
    from torch._inductor import codecache, cpu_vec_isa

    if probe := getattr(cpu_vec_isa.VecISA, "check_build", None):

        def check_build(isa: Any, code: str) -> bool:
            key = (str(isa), isa.build_arch_flags(), code)
            return assume_probes_pass or is_ready() or _remembered(key, lambda: probe(isa, code), lambda _: True)

        cpu_vec_isa.VecISA.check_build = check_build  # type: ignore[assignment]

    if precompile := getattr(codecache, "_precompile_header", None):

        def precompile_header(*arguments: Any, **options: Any) -> str:
            return _remembered(arguments, lambda: precompile(*arguments, **options), _is_built)

        # Inductor's own folder for headers is shared between installations, and lost with the temporary files.
        codecache._HEADER_DIR = os.path.join(os.environ["TORCHINDUCTOR_CACHE_DIR"], "headers")
        codecache._precompile_header = precompile_header  # type: ignore[assignment]


def is_ready() -> bool:
    return _note("ready").exists()


def _ready_lock() -> FileLock:
    return FileLock(_note("ready").with_suffix(".lock"))


def wait_until_settled() -> None:
    """Wait for a `get_ready` that is under way in any process."""
    with _ready_lock():
        pass


def get_ready() -> None:
    """Build the header and run one kernel, with the flags of every instruction set that the CPU has.

    Inductor's probes ask whether the compiler takes those flags, and whether such a kernel loads. If this
    works they all would, and need not run. If it raises, they do. Call it in a process of its own.
    """
    with _ready_lock():
        if not is_ready():
            share_setup(assume_probes_pass=True)
            torch.compile(lambda x: x.exp())(torch.ones(64))
            _note("ready").touch()
