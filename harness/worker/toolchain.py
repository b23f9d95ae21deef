"""Doing once what Inductor would do again in every process: probing the CPU and precompiling its header.

Neither changes the code that is generated. The hooks are private, so where a PyTorch lacks
them Inductor simply does the work itself.
"""

import contextlib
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

from torchconform import cache
from torchconform.reports.errors import UsageError
from torchconform.reports.files import write_atomically
from torchconform.worker.kernel_files import check_cached_files, is_intact
from torchconform.worker.shortcuts import skip_cpp_warnings

# The builds of PyTorch whose kernels are kept. Each has a header of about 150 MB, and a nightly is a new build.
KEPT_BUILDS = 8

_KERNEL = """
#include <torch/csrc/inductor/cpp_prefix.h>
extern "C" void kernel(float* values) { at::vec::Vectorized<float>::loadu(values).exp().store(values); }
"""


class Toolchain:
    def __init__(self) -> None:
        # Kernels are keyed by their source and flags. The folder adds the PyTorch whose headers they include.
        self._folder = cache.cache_folder() / "kernels" / f"{torch.__version__}-{torch.version.git_version[:12]}"
        self._installed = False
        try:
            cache.claim(self._folder)
            self._folder.mkdir(exist_ok=True)
            for unused in cache.claimed(self._folder.parent)[:-KEPT_BUILDS]:
                cache.remove(unused)
        except OSError as error:
            raise UsageError(
                f"cannot use the cache {self._folder}: {error.strerror}. Set TORCHCONFORM_CACHE"
            ) from error
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._folder)

    @functools.cached_property
    def compiler(self) -> str:
        """The version of the compiler that Inductor will use on the CPU."""
        name = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        done = subprocess.run([name, "--version"], capture_output=True, text=True) if shutil.which(name) else None
        if done is None or done.returncode or not done.stdout:
            raise UsageError(
                f"the inductor mode needs a C++ compiler, and {name!r} does not run: "
                "install it, set CXX, or choose other modes with --mode"
            )
        return done.stdout.splitlines()[0]

    def is_ready(self) -> bool:
        return self._note("ready").exists()

    def get_ready(self) -> None:
        """Build the header and run one kernel, with the flags of every instruction set that the CPU has.

        Inductor's probes ask whether the compiler takes those flags, and whether such a kernel loads. If this
        works they all would, and need not run. If it fails, they do.
        """
        with FileLock(self._note("ready").with_suffix(".lock")), contextlib.suppress(Exception):
            if not self.is_ready():
                self.install(assume_probes_pass=True)
                from torch._inductor.codecache import CppPythonBindingsCodeCache

                # Not through torch.compile, whose imports would delay the start of g++ by two seconds.
                CppPythonBindingsCodeCache.load_pybinding(["float*"], _KERNEL)(torch.ones(64))
                self._note("ready").touch()

    def install(self, assume_probes_pass: bool = False) -> None:
        if self._installed:
            return
        self._installed = True
        from torch._inductor import codecache, cpu_vec_isa

        check_cached_files(codecache)
        skip_cpp_warnings()
        if probe := getattr(cpu_vec_isa.VecISA, "check_build", None):

            def check_build(isa: Any, code: str) -> bool:
                if assume_probes_pass or self.is_ready():
                    return True
                key = (str(isa), isa.build_arch_flags(), code)
                return bool(self._remembered(key, lambda: probe(isa, code), lambda known: isinstance(known, bool)))

            cpu_vec_isa.VecISA.check_build = check_build  # type: ignore[assignment]

        if precompile := getattr(codecache, "_precompile_header", None):

            def precompile_header(header: str, *arguments: Any, **options: Any) -> str:
                def is_built(path: object) -> bool:
                    built = any(is_intact(Path(f"{path}{suffix}")) for suffix in (".gch", ".pch"))
                    return built and Path(str(path)).read_text() == f"#include <{header}>\n"

                return str(
                    self._remembered((header, *arguments), lambda: precompile(header, *arguments, **options), is_built)
                )

            # Inductor's own folder for headers is shared between installations, and lost with the temporary files.
            codecache._HEADER_DIR = os.fspath(self._folder / "headers")
            codecache._HEADER_LOCK_DIR = os.fspath(self._folder / "locks")
            codecache._precompile_header = precompile_header  # type: ignore[assignment]

    def _note(self, *key: object) -> Path:
        """Where to keep a fact about this installation and compiler. Installing or building again changes it."""
        return self._folder / "notes" / hashlib.sha256(repr((self._installation, key)).encode()).hexdigest()[:16]

    @functools.cached_property
    def _installation(self) -> object:
        features = sorted(torch.cpu.get_capabilities().items())
        return torch.__file__, os.stat(torch._C.__file__).st_mtime_ns, self.compiler, features

    def _remembered(self, key: tuple[object, ...], compute: Callable[[], Any], is_good: Callable[[Any], bool]) -> Any:
        path = self._note(*key)
        with FileLock(path.with_suffix(".lock")):
            # A note that is missing or damaged is made again.
            with contextlib.suppress(OSError, ValueError):
                if is_good(known := json.loads(path.read_bytes())):
                    return known
            answer = compute()
            write_atomically(path, [json.dumps(answer)])
            return answer
