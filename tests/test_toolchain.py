import os

from driving import outcomes, python, torchconform

FLAGS = """
from torch._inductor.cpu_vec_isa import pick_vec_isa
isa = pick_vec_isa()
print(isa, isa.build_arch_flags(), isa.build_macro())
"""
TOOLCHAIN = "from torchconform.worker.toolchain import Toolchain\n"
CELL = "nf4/linear.plain/float32/cpu/inductor"


def flags_with_and_without_the_shortcut(folder, **variables):
    """Also returns whether the probes were skipped."""
    ready = python("-c", f"{TOOLCHAIN}t = Toolchain()\nt.get_ready()\nprint(t.is_ready())", cwd=folder, **variables)
    ours, untouched = (
        python("-c", s + FLAGS, cwd=folder, **variables) for s in (f"{TOOLCHAIN}Toolchain().install()", "")
    )
    for done in (ready, ours, untouched):
        assert done.returncode == 0, done.stderr
    return ours.stdout, untouched.stdout, ready.stdout.strip() == "True"


def test_skipping_the_probes_changes_no_flag(tmp_path):
    ours, untouched, skipped = flags_with_and_without_the_shortcut(tmp_path)
    assert ours == untouched
    assert skipped


def test_a_compiler_that_lacks_the_cpus_best_instructions_is_probed(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavx*|*-march=armv8*) exit 1;; esac\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    # With a cache that the real compiler has filled, the probes would not be built at all.
    caches = {"TORCHCONFORM_CACHE": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    ours, untouched, skipped = flags_with_and_without_the_shortcut(tmp_path, CXX=str(compiler), **caches)
    assert ours == untouched
    assert not skipped


def test_damaged_files_in_the_cache_are_built_again(tmp_path):
    cache = tmp_path / "cache"
    for damaged in ([], [".so", ".py", ".cpp", ".h"], [".so", ".gch", ""]):
        for file in cache.rglob("*"):
            if file.is_file() and file.suffix in damaged:
                os.truncate(file, file.stat().st_size // 2)
        done = torchconform("run", f"--cell={CELL}", cwd=tmp_path, TORCHCONFORM_CACHE=str(cache))
        assert (done.returncode, outcomes(tmp_path)) == (0, {CELL: "pass"}), done.stdout + done.stderr
    assert all(list(cache.rglob(f"*{suffix}")) for suffix in (".so", ".py", ".cpp", ".h", ".gch"))
