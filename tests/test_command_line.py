import textwrap

import pytest
from driving import ONE_CELL, outcomes, python, torchconform
from planted.faults import FAULTS, affine

from torchconform.cli.main import main
from torchconform.reports.storage import load_results
from torchconform.session.ledger import Ledger

BAD_SUBJECTS = """
import torch
from torch.testing._internal.two_tensor import TwoTensor

number = 3
def raises(dense): raise ValueError("no\\nway")
def plain(dense): return dense
def nothing(dense): pass
def unreadable(dense): return TwoTensor(dense, dense)
def jagged(dense): return torch.nested.nested_tensor([dense, dense[:3]], layout=torch.jagged)
def module(dense): return torch.nn.Linear(2, 2)
def dies(dense): __import__("os").abort()
"""


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("--subject nf5", "unknown subject 'nf5'"),
        ("--dtype int8", "unknown dtype 'int8'"),
        ("--device tpu", "unknown device 'tpu'"),
        ("--mode inductr -n 2", "unknown mode 'inductr'"),
        ("--case linear.plian -n 2", "did you mean linear.plain?"),
        ("--case nonsense", "the topics are activation, adapters, alias,"),
        ("--case build.zeros --mode dynamo -n 0", "no cell is selected"),
        ("--cell nf4/linear.plain", "is not a cell id"),
        ("--shard 4/3", "I from 1 to N"),
        ("--timeout 0", "--timeout"),
        ("--accept", "--accept needs --expect"),
        ("--expect absent.toml", "cannot read absent.toml"),
        ("--cases absent.py", "does not exist"),
        ("--report bad.py/report", "not a writable folder"),
        ("--subject absent:make -n 2", "No module named 'absent'"),
        ("--subject bad:raises -n 0", "ValueError: no way"),
        ("--exclude nonsense --exclude opinfo --mode eager", "matches no case"),
        ("--findings some", "not a number, or all"),
        ("--subject bad:dies -n 0", "SIGABRT"),
    ],
)
def test_a_wrong_call_gets_one_line(tmp_path, arguments, says):
    (tmp_path / "bad.py").write_text(BAD_SUBJECTS)
    # Preparing the compilers would take most of the time.
    few = ["--mode=eager", "--case=linear.plain"] if "bad:" in arguments else []
    done = torchconform("run", *arguments.split(), *few, cwd=tmp_path)
    assert done.returncode == 2
    (line,) = (done.stdout + done.stderr).strip().splitlines()
    assert says in line
    assert not (tmp_path / "conformance-report").exists()


def test_each_unusable_subject_gets_one_line(tmp_path):
    says = {
        "bad:number": "must be a function or a Subject",
        "bad:plain": "returned a Tensor, not a tensor subclass",
        "bad:nothing": "returned a NoneType",
        "bad:unreadable": "dequantize() gave a TwoTensor",
        "bad:jagged": "a nested tensor has no dense twin",
        "bad:module": "give a function of a model to Subject.from_model",
    }
    (tmp_path / "bad.py").write_text(BAD_SUBJECTS)
    done = torchconform("run", "--subject=nf4", *(f"--subject={name}" for name in says), *ONE_CELL, cwd=tmp_path)
    assert done.returncode == 1
    problems = load_results(tmp_path / "conformance-report").problems
    for name, cause in says.items():
        (problem,) = [problem for problem in problems if name in problem]
        assert cause in problem
        assert "\n" not in problem


def test_a_mistyped_subject_does_not_wait_for_the_sweeps_samples(tmp_path):
    done = torchconform("run", "--subject=absent:make", "--mode=eager", cwd=tmp_path, TORCHCONFORM_CACHE=str(tmp_path))
    assert "No module named 'absent'" in done.stderr
    assert not list(tmp_path.rglob("opinfo-*"))


def test_a_missing_compiler_matters_only_to_inductor(tmp_path):
    environment = {"CXX": "no-such-compiler"}
    done = torchconform("run", "--case=linear.plain", "-n0", cwd=tmp_path, **environment)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "C++ compiler" in done.stderr
    assert torchconform("run", *ONE_CELL, "-n0", cwd=tmp_path, **environment).returncode == 0


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_compiler_that_builds_nothing_blames_no_subject(tmp_path, workers):
    compiler = tmp_path / "g++"
    failing = "echo 'fatal error: Python.h: No such file' && exit 1"
    compiler.write_text(f'#!/bin/sh\ncase "$1" in --version|-v) exec g++ "$@";; esac\n{failing}\n')
    compiler.chmod(0o755)
    environment = {"CXX": str(compiler), "TORCHCONFORM_CACHE": str(tmp_path)}
    done = torchconform("run", *ONE_CELL, "--mode=inductor", workers, cwd=tmp_path, **environment)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Python.h" in done.stderr
    assert set(outcomes(tmp_path / "conformance-report").values()) == {"pass"}


def test_a_blind_observer_fails_the_run(tmp_path):
    environment = {"TORCHDYNAMO_DISABLE": "1"}
    done = torchconform("run", *ONE_CELL, "--mode=dynamo", "-n0", cwd=tmp_path, **environment)
    assert done.returncode == 1
    assert "canary" in load_results(tmp_path / "conformance-report").problems[0]


def test_a_backend_whose_failure_is_swallowed_has_compiled_nothing(tmp_path):
    module = """
        import torch
        from torchconform.nf4 import NF4Tensor
        from torchconform.nf4 import to_nf4

        torch._dynamo.config.suppress_errors = True

        @torch._dynamo.register_backend
        def choosy(graph, inputs):
            assert not any(isinstance(tensor, NF4Tensor) for tensor in inputs)
            return graph
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(module))
    assert torchconform("run", "--cell=mine:to_nf4/linear.plain/float32/cpu/choosy", cwd=tmp_path).returncode == 1
    assert load_results(tmp_path / "conformance-report").cells[0].check == "compiled nothing"


def test_a_run_in_which_nothing_passed_fails(tmp_path):
    done = torchconform("run", "--cell=nf4/write.in_place-neg/float32/cpu/eager", cwd=tmp_path)
    assert done.returncode == 1
    assert set(outcomes(tmp_path / "conformance-report").values()) == {"unsupported"}


def test_an_edit_to_dispatch_changes_the_verdict(tmp_path):
    """The edit keeps the file's size, and a graph cache would not see it."""
    fault = affine("edited", "linear.plain inductor", "zero = weight.zero + x", "zero = weight.step + x")
    for planted, outcome in ((False, "pass"), (True, "wrong"), (False, "pass")):
        fault.write(tmp_path, planted)
        torchconform("run", f"--cell={fault.cell}", cwd=tmp_path)
        assert outcomes(tmp_path / "conformance-report") == {fault.cell: outcome}


def test_shards_and_workers_change_no_outcome(tmp_path):
    FAULTS[0].write(tmp_path)
    run = ["run", f"--subject={FAULTS[0].subject}", "--case=linear", "--mode=eager", "--dtype=float16"]
    torchconform(*run, "-n2", "--report=whole", cwd=tmp_path)
    for shard in "123":
        torchconform(*run, "-n0", f"--shard={shard}/3", f"--report=part{shard}", cwd=tmp_path)
    assert torchconform("report", "part1", "part2", "part3", "--report=merged", cwd=tmp_path).returncode == 1
    whole = outcomes(tmp_path / "whole")
    assert outcomes(tmp_path / "merged") == whole
    assert {"pass", "wrong", "unsupported"} <= set(whole.values())
    assert torchconform("list", *run[1:], cwd=tmp_path).stdout.split() == sorted(whole)


def test_known_failures_from_accept_to_fix(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    run = [
        "run",
        f"--subject={FAULTS[0].subject}",
        *ONE_CELL,
        "--case=linear.keyword_bias",
        "--expect=known é.toml",
    ]
    FAULTS[0].write(folder)
    assert torchconform(*run, "--accept", "-n0", cwd=folder).returncode == 0
    assert torchconform(*run, "-n2", cwd=folder).returncode == 0
    assert [cell.outcome for cell in load_results(folder / "conformance-report").cells if cell.expected] == ["wrong"]
    FAULTS[0].write(folder, planted=False)
    done = torchconform(*run, "-n0", cwd=folder)
    assert done.returncode == 1
    assert "STALE" in done.stdout


def test_results_come_back_from_a_worker_that_has_no_file_of_ours(tmp_path):
    (tmp_path / "known.toml").write_text('[[known]]\ncells = "*/linear.bias/*"\noutcome = "wrong"\nreason = "stale"')
    plugin = ["-m", "pytest", "-p", "torchconform.plugin", "--pyargs", "torchconform.cases", *ONE_CELL]
    remote = ["--case=linear.bias", "--expect", "known.toml", "--dist=load", "--tx=popen//chdir=elsewhere"]
    assert "1 failed, 1 passed" in python(*plugin, *remote, cwd=tmp_path).stdout
    assert [cell.expected for cell in load_results(tmp_path / "conformance-report").cells] == [True, False]
    assert not list((tmp_path / "elsewhere").rglob("*.json"))


def test_workers_with_different_versions_fail_the_run():
    ledger = Ledger()
    for version in ("0.2.0", "0.2.0", "0.3.0"):
        ledger.describe_run({"torch": "2.13.0", "torchconform": version}, [])
    assert ledger.results.problems == [
        "The workers differ: the version of torchconform is 0.2.0 on one and 0.3.0 on another."
    ]


@pytest.mark.parametrize(("what", "name"), [("subjects", "dtensor-rows"), ("topics", "opinfo"), ("uses", "ddp")])
def test_list_says_a_line_of_each(capsys, what, name):
    assert main(["list", what]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert name in lines
    assert all(text.endswith(".") for text in lines.values())


def test_installing_loads_no_plugin_and_importing_loads_no_torch(tmp_path):
    assert "--subject" not in python("-m", "pytest", "--help", cwd=tmp_path).stdout
    modules = "torchconform.plugin, torchconform.cli.run, torchconform.reports.render.page"
    program = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert python("-c", program, cwd=tmp_path).returncode == 0
