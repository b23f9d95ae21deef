import os

from driving import python

FLAGS = """
from torch._inductor.cpu_vec_isa import pick_vec_isa
isa = pick_vec_isa()
print(isa, isa.build_arch_flags(), isa.build_macro())
"""
WITH_SHORTCUT = """
from torchconform import toolchain
from torchconform.isolation import Died, isolated
toolchain.use_kernel_cache()
try:
    isolated(toolchain.get_ready, 600)
except Died:
    pass
toolchain.share_setup()
"""


def test_skipping_the_probes_changes_no_flag(tmp_path):
    untouched, ours = (python("-c", setup + FLAGS, cwd=tmp_path).stdout for setup in ("", WITH_SHORTCUT))
    assert ours == untouched != ""


def test_a_compiler_that_lacks_the_cpus_best_instructions_is_probed(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavx*|*-march=armv8*) exit 1;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    # With a cache that the real compiler has filled, the probes would not be built at all.
    caches = {"TORCHCONFORM_CACHE": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    environment = {**os.environ, "CXX": str(compiler), **caches}
    untouched, ours = (
        python("-c", setup + FLAGS, cwd=tmp_path, env=environment).stdout for setup in ("", WITH_SHORTCUT)
    )
    assert ours == untouched != ""
