"""What a module or a trial does to its process reaches no other trial, and no other subject."""

import os
from pathlib import Path

import pytest
from driving import ONE_CELL, judging, outcomes, torchconform, write
from planted.faults import APPLY, FAULTS, rowwise

from torchconform.engine import launcher
from torchconform.plan.options import Isolation
from torchconform.reports.errors import UsageError
from torchconform.reports.storage import load_results

SOUND = "import torch\nfrom torchconform.nf4 import to_nf4 as make\n"
MEDDLING = """
import os, warnings
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("medium")
torch.backends.cudnn.allow_tf32 = True
torch.use_deterministic_algorithms(True)
torch.set_autocast_enabled("cpu", True)
torch.__future__.set_swap_module_params_on_conversion(True)
torch.compiler.set_stance("force_eager")
torch.set_num_threads(3)
kept = [torch.inference_mode(), torch.autograd.graph.save_on_cpu()]
kept.append(torch.utils._python_dispatch.BaseTorchDispatchMode())
for context in kept:
    context.__enter__()
torch.set_grad_enabled(False)
torch.set_default_device("meta")
warnings.simplefilter("error")
os.chdir("/")
"""
STATE_CASES = f"""
import os, sys, warnings
import torch
import torch._inductor.config
from torchconform import eager_only

def state():
    return [
        torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
        (torch.empty(1).dtype, torch.empty(1).device.type) == (torch.float32, "cpu"),
        torch.get_float32_matmul_precision() == "highest" and not torch.backends.cudnn.allow_tf32,
        not (torch.are_deterministic_algorithms_enabled() or torch.is_autocast_enabled("cpu")),
        not torch.__future__.get_swap_module_params_on_conversion(),
        torch._dynamo.eval_frame._stance.stance == "default" and torch.get_num_threads() == 1,
        not (torch._C._len_torch_dispatch_stack() or torch._C._autograd._top_saved_tensors_default_hooks(True)),
        ("error", None, Warning, None, 0) not in warnings.filters and os.getcwd() != "/",
        not torch._inductor.config.epilogue_fusion_first,
        len not in torch._dynamo.config.reorderable_logging_functions,
    ]

@eager_only
def test_as_shipped(cell):
    assert cell.subclass(128, 128).dim() and all(state()), state()

@eager_only
def test_meddles(cell):
    assert cell.subclass(128, 128).dim()
    if not cell.is_twin:
        exec({MEDDLING!r}, vars(sys.modules[__name__]))
        torch._inductor.config.epilogue_fusion_first = True
        torch._dynamo.config.reorderable_logging_functions.add(len)
        assert not any(state()), state()
        raise __import__("unittest").SkipTest

@eager_only
def test_setting(cell):
    assert cell.subclass(128, 128).dim() and torch._dynamo.config.capture_scalar_outputs

@eager_only
def test_forked(cell):
    own, parents = (open(f"/proc/{{pid}}/cmdline").read() for pid in (os.getpid(), os.getppid()))
    assert cell.subclass(128, 128).dim() and own == parents
"""
MODULES = {
    "meddles": MEDDLING,
    "sets": "import sys, types\nsys.modules['stub'] = types.SimpleNamespace()\n"
    "torch._dynamo.config.capture_scalar_outputs = True",
    "parallel_op": "torch.set_num_threads(4)\nTABLE = torch.randn(2000, 2000).exp().sum()",
    "threads": """
from concurrent.futures import ThreadPoolExecutor
pool, quantize = ThreadPoolExecutor(1), make
pool.submit(int).result()
make = lambda dense: pool.submit(quantize, dense).result()
""",
    "processes": """
from concurrent.futures import ProcessPoolExecutor
pool, quantize = ProcessPoolExecutor(1), make
make = lambda dense: quantize(dense, pool.submit(int, "64").result())
""",
}
# Wrong only the first time that it is used in a process.
FIRST_USE = rowwise(
    "first_use", "linear.bias", APPLY, f"    if not USED:\n        USED.append(1)\n        bias = None\n{APPLY}"
)
FIRST_USE = FIRST_USE._replace(also=("aten = torch.ops.aten\n", "aten, USED = torch.ops.aten, []\n"))
# What it does to a GPU's API is what starting CUDA does: a forked child cannot use it again.
PRETEND_GPU = """
import importlib.abc, importlib.machinery, os, sys

class AddsAGpu(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "torch.cuda":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            load = spec.loader.exec_module

            def load_and_pretend(cuda):
                load(cuda)
                cuda.is_available, cuda.device_count = lambda: True, lambda: 1

            spec.loader.exec_module = load_and_pretend
            return spec

sys.meta_path.insert(0, AddsAGpu())
"""


def cell(subject, case, mode="eager"):
    return f"{subject}/{case}/float32/cpu/{mode}"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apart")
    for name, code in MODULES.items():
        write(folder / f"{name}_at_import.py", SOUND + code)
    FIRST_USE.write(folder)
    subjects = ["nf4", FIRST_USE.subject, *(f"{name}_at_import:make" for name in MODULES)]
    cases = ["state", "linear.plain", "linear.bias", "backward.input_grad"]
    filters = {"subject": subjects, "case": cases, "mode": ["eager", "aot_eager"], "dtype": ["float32"]}
    with judging(folder, Isolation(timeout=20), [write(folder / "state.py", STATE_CASES)], **filters) as judged:
        yield judged


def passes(result):
    """Without having failed in a batch first."""
    assert (result.outcome, result.flaky) == ("pass", False), result.message


def test_what_a_module_does_is_undone(judge):
    passes(judge(cell("meddles_at_import:make", "state.as_shipped")))
    passes(judge(cell("meddles_at_import:make", "backward.input_grad", "aot_eager")))


def test_what_a_trial_does_is_undone(judge):
    assert judge(cell("nf4", "state.meddles")).outcome == "not_run"
    passes(judge(cell("nf4", "state.as_shipped")))


def test_a_compiler_setting_is_kept_for_its_subject_alone_and_recorded(judge):
    setting = "torch._dynamo.config.capture_scalar_outputs = True"
    passes(judge(cell("sets_at_import:make", "state.setting")))
    assert judge(cell("nf4", "state.setting")).failed
    assert f"sets_at_import:make: {setting}" in judge.engine.setup.environment["settings"]
    assert "nf4" not in judge.engine.setup.environment["settings"]
    assert setting in judge(cell("sets_at_import:make", "linear.plain", "aot_eager")).note


@pytest.mark.parametrize("name", ["parallel_op", "threads", "processes"])
def test_a_module_may_start_threads_and_processes(judge, name):
    for case in ("linear.plain", "linear.bias"):
        passes(judge(cell(f"{name}_at_import:make", case)))


@pytest.mark.skipif(not Path("/proc").exists(), reason="only Linux forks")
def test_workers_are_forked_from_a_root_that_has_compiled(judge):
    passes(judge(cell("nf4", "state.forked")))


def test_an_earlier_trial_does_not_hide_a_fault_of_first_use(judge):
    passes(judge(cell(FIRST_USE.subject, "linear.plain")))
    assert judge(FIRST_USE.cell).outcome == "wrong"


def test_what_a_lazy_import_registers_is_not_taken_away(tmp_path):
    fault = rowwise("lazy", "", APPLY, f"    import lazy_factor\n{APPLY} * FACTORS[-1]")
    fault._replace(also=("aten = torch.ops.aten\n", "aten, FACTORS = torch.ops.aten, [1]\n")).write(tmp_path)
    write(tmp_path / "lazy_factor.py", "import planted_lazy\nplanted_lazy.FACTORS.append(2)")
    torchconform("run", f"--subject={fault.subject}", *ONE_CELL, "--case=linear.bias", "-n1", cwd=tmp_path)
    assert list(outcomes(tmp_path).values()) == ["wrong", "wrong"]


def test_a_subject_that_cannot_be_loaded_does_not_stop_the_others(tmp_path):
    write(tmp_path / "dies.py", "import os\nos.abort()")
    done = torchconform("run", "--subject=absent:make", "--subject=dies:make", "--subject=nf4", *ONE_CELL, cwd=tmp_path)
    assert done.returncode == 1
    assert list(outcomes(tmp_path).values()) == ["not_run", "not_run", "pass"]
    absent, dies = load_results(tmp_path / "conformance-report").problems
    assert "No module named 'absent'" in absent
    assert "SIGABRT" in dies


@pytest.mark.parametrize("what", ["the subject", "the cases"])
def test_an_import_that_hangs_is_named_with_its_line(tmp_path, monkeypatch, capsys, what):
    monkeypatch.setattr(launcher, "IMPORT_SECONDS", 2)
    monkeypatch.setattr("torchconform.engine.process._PATIENCE_SECONDS", 1)
    file = write(tmp_path / "hangs.py", "import time\ntime.sleep(1000)\ndef test_it(cell): pass")
    options = {"subject": ["hangs:make"]} if what == "the subject" else {"own_cases": [file], "case": ["hangs"]}
    with (
        pytest.raises(UsageError, match=f"importing {what} .* no result after 2 seconds, at .*hangs.py:2"),
        judging(tmp_path, Isolation(timeout=1), mode=["eager"], **{"case": ["linear"], **options}),
    ):
        pass
    assert f"still importing {what}" in capsys.readouterr().err


def test_batches_and_spawning_change_no_outcome(tmp_path):
    FAULTS[0].write(tmp_path)
    cells = [cell(FAULTS[0].subject, case) for case in ("linear.plain", "linear.keyword_bias", "linear.bias")]
    cells += [cell("nf4", case, "aot_eager") for case in ("linear.plain", "recompile.batch_size", "fsdp2.shard-empty")]
    found = []
    for isolation in (Isolation(), Isolation(alone=True), Isolation(spawn=True)):
        with judging(tmp_path, isolation, cell=cells) as judged:
            found.append([(result.outcome, result.message, result.graphs) for result in map(judged, cells)])
    assert found[0] == found[1] == found[2]
    assert [outcome for outcome, _, _ in found[0]] == ["pass", "wrong", "pass", "pass", "pass", "pass"]


def test_a_gpu_that_does_not_work_fails_the_run_and_spares_the_cpu(tmp_path):
    write(tmp_path / "site" / "sitecustomize.py", PRETEND_GPU)
    backend = "import torch._dynamo\ntorch._dynamo.register_backend(lambda graph, inputs: graph, name='mine')\n"
    write(tmp_path / "own.py", f"{SOUND}{backend}assert not torch.cuda.is_available()")
    variables = {"PYTHONPATH": os.fspath(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    done = torchconform("run", *ONE_CELL, cwd=tmp_path, **variables)
    assert done.returncode == 2
    assert "the device cuda does not work" in done.stderr
    done = torchconform(
        "run", "--subject=own:make", *ONE_CELL, "--mode=mine", "--device=cpu", cwd=tmp_path, **variables
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_batch_goes_on_after_a_kernel_is_loaded_and_shares_generated_code(tmp_path):
    """Losing either changes no verdict, and makes every Inductor cell slower."""
    notes = "os.getpid(), torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit']"
    make = f"def make(dense):\n    print({notes}, file=open('notes', 'a'))\n    return to_nf4(dense)\n"
    write(tmp_path / "mine.py", f"import os, torch\nfrom torchconform.nf4 import to_nf4\n{make}")
    cases = ["--case=linear.bias", "--case=linear.keyword_bias", "--case=linear.plain"]
    done = torchconform("run", "--subject=mine:make", *cases, "--mode=inductor", "--dtype=float32", "-n1", cwd=tmp_path)
    assert done.returncode == 0
    notes = [line.split() for line in (tmp_path / "notes").read_text().splitlines()]
    # One process tried the subject, and one ran the three cells.
    assert len({pid for pid, _ in notes}) == 2
    assert notes[-1][1] != "0"
