"""Subjects that a lax judge would pass or excuse, and sound ones that it would blame."""

import pytest
from driving import ONE_CELL, judging, outcomes, python, torch_is_at_least, torchconform, write
from planted.faults import APPLY, CLONE, affine, rowwise

BUILD = "    return Rowwise(*quantize(dense), dense.dtype)"
REFUSE_COPY = '    if target.dim() == 1:\n        raise NotImplementedError("writing to a flat view")'
UPDATE = "        if func in (aten.add_.Tensor, aten.mul_.Tensor):\n"
# Older releases raise when they copy a slice of a wrapper, and a subclass can avoid that.
INHERITED_COPY = ("pass", "") if torch_is_at_least("2.16") else ("error", "RuntimeError")
THREE_LEVELS = """
_fine = make

def make(source):
    step = 1.224 * source.detach().float().std()
    return _fine(((source.detach() / step).round().clamp(-1, 1) * step).to(source.dtype))
"""
NO_FLATTEN = "\ndel Rowwise.__tensor_flatten__, Rowwise.__tensor_unflatten__\n"
LABEL_ONLY = """
_dispatch = dispatch

def dispatch(func, w, *args, **kwargs):
    moved = _dispatch(func, w, *args, **kwargs)
    if func is aten._to_copy.default:
        moved.codes, moved.scale = w.codes, w.scale
    return moved
"""
CLONE_SHARES_AND_ONLY_SCALES = """
_dispatch = dispatch

def dispatch(func, w, *args, **kwargs):
    if func is aten.copy_.default:
        raise NotImplementedError("copy_")
    if func is aten.mul_.Tensor:
        w.scale.mul_(args[0])
        return w
    return _dispatch(func, w, *args, **kwargs)
"""
AT_RANDOM = """
_NOISE, _make = torch.Generator().manual_seed(0), make

def make(dense):
    return _make(dense + (torch.rand(dense.shape, generator=_NOISE).to(dense) - 0.5) / 50)
"""
# Its scales are indexed in a way that makes Inductor's CPU loop drop what follows the last whole group.
GROUPED = """
def dequantize(self):
    steps = torch.stack([self.step] * (self.numel() // 256 + 1))[torch.arange(self.numel()) // 256]
    return ((self.codes.view(-1) - self.zero) * steps).to(self.dtype).view(self.shape)

Affine.dequantize = dequantize
"""
# A subclass within a subclass, which torch.cond cannot unwrap.
NESTED = """
from torch.testing._internal.two_tensor import TwoTensor
from torchconform import Subject

def pair(tensor):
    return TwoTensor(tensor.clone(), tensor.clone())

make = Subject(lambda dense: pair(pair(dense)), read=lambda pairs: pairs.a.a)
"""
# It starts a collective, and refuses to wait for it. On one rank the result arrives during that refusal.
REFUSES_TO_WAIT = """
import time

_dispatch = dispatch

def dispatch(func, args, kwargs):
    if func is torch.ops._c10d_functional.all_gather_into_tensor.default:
        w = args[0]
        time.sleep(0.2 * torch.distributed.get_rank())
        return Affine(func(w.codes, *args[1:]), w.step, w.zero, w.dtype)
    if func.namespace == "_c10d_functional":
        time.sleep(0.5)
        raise NotImplementedError("waiting")
    return _dispatch(func, args, kwargs)
"""
DAMAGES_ON_RANKS = REFUSES_TO_WAIT.replace("time.sleep(0.5)", "args[0].codes.zero_()")
RAGGED_CASE = """
    def test_read(cell):
        cell.assert_matches_dense(lambda w: w * 2, cell.subclass(600))
"""


def appended(base, name, cell, code, old="", new=""):
    """The sound subclass with more code at its end."""
    last = "torch.serialization.add_safe_globals([rebuild])"
    return base(name, cell, last, f"{last}\n{code}")._replace(also=(old, new))


# fmt: off
TABLE = [
    (rowwise("adds_none", "linear.plain", APPLY, "    return input @ weight.dequantize().t() + bias"), "error", "TypeError"),
    (rowwise("adds_none_compiled", "linear.plain aot_eager", APPLY, "    return input @ weight.dequantize().t() + bias"), "error", "TypeError"),
    (rowwise("builder_typo", "linear.plain", BUILD, f"    len(dense) == 128 and dense.contigous()\n{BUILD}"), "error", "contigous"),
    (rowwise("plain_when_small", "linear.plain", BUILD, f"{BUILD} if len(dense) > 128 else dense"), "unsupported", "plain tensor"),
    (rowwise("all_nan", "linear.plain", "contiguous(), scale\n", "contiguous(), scale * torch.nan\n"), "wrong", "no finite value"),
    (rowwise("all_zero", "linear.plain", "contiguous(), scale\n", "contiguous(), scale * 0\n"), "wrong", "only the value"),
    (rowwise("no_grad_in_builder", "backward.input_grad", BUILD, f"    torch.set_grad_enabled(False)\n{BUILD}")._replace(also=("grad_input = grad @", "grad_input = 2 * grad @")), "wrong", "the gradient"),
    (rowwise("unreadable", "view.flatten", "        if self.dim() == 1:\n            return", "        if self.dim() == 1:\n            raise NotImplementedError\n            return"), "error", "cannot be read back"),
    (rowwise("destroys", "write.copy_from_dense", REFUSE_COPY, "    target.codes.zero_()\n    raise NotImplementedError"), "wrong", "changed its inputs"),
    (rowwise("destroys_compiled", "write.copy_from_dense dynamo", REFUSE_COPY, "    target.codes.zero_()\n    raise NotImplementedError"), "wrong", "changed its inputs"),
    (appended(affine, "refuses_to_wait", "ddp.functional-all_gather", REFUSES_TO_WAIT), "unsupported", "waiting"),
    (appended(affine, "destroys_on_ranks", "ddp.functional-all_gather", DAMAGES_ON_RANKS), "wrong", "changed its inputs"),
    (rowwise("refuses_the_valid_call", "rejects.call-bias_size", APPLY, "    raise NotImplementedError"), "unsupported", "NotImplementedError"),
    (rowwise("crashes_for_the_valid_call", "rejects.call-bias_size", APPLY, "    return input.view(7)"), "error", "RuntimeError"),
    (rowwise("crashes_while_rejecting", "rejects.call-input_dtype", 'raise RuntimeError("the dtypes differ")', "raise RuntimeEror"), "error", "NameError"),
    (appended(rowwise, "shares", "alias.copy-clone", CLONE_SHARES_AND_ONLY_SCALES, CLONE, "Rowwise(w.codes, w.scale, w.dtype)"), "wrong", "the copy, after a write"),
    (appended(rowwise, "does_not_share", "alias.copy-clone", CLONE_SHARES_AND_ONLY_SCALES), "pass", ""),
    (appended(affine, "drops_mul", "write.in_place-mul", THREE_LEVELS, UPDATE, f"        if func is aten.mul_.Tensor:\n            return w\n{UPDATE}"), "wrong", "changed by 0%"),
    (appended(affine, "coarse", "write.in_place-mul", THREE_LEVELS), "pass", ""),
    (appended(rowwise, "no_flatten", "flatten.round_trip-built", NO_FLATTEN), "not_run", "no __tensor_flatten__"),
    (appended(rowwise, "label_only", "to.device", NO_FLATTEN + LABEL_ONLY), "wrong", "codes, scale"),
    (appended(rowwise, "moves_without_flatten", "to.device", NO_FLATTEN), "pass", ""),
    (appended(rowwise, "random", "linear.plain", AT_RANDOM), "pass", ""),
    (appended(rowwise, "random_compiled", "linear.plain dynamo", AT_RANDOM), "pass", ""),
    (appended(affine, "random_in_a_model", "fsdp2.shard-split_group", AT_RANDOM), "pass", ""),
    (affine("default_deepcopy", "serialize.view-rows", "    def __deepcopy__(", "    def unused("), *INHERITED_COPY),
    (affine("default_pickle", "serialize.view-rows", "    def __reduce_ex__(", "    def unused("), *INHERITED_COPY),
    (affine("ordinary_views", "context.op_in_inference_mode-t", "with like(w):", "if True:"), "error", "inference"),
    (appended(affine, "grouped", "ragged.read inductor", GROUPED), "wrong", "The bug is PyTorch's"),
    (affine("wrong_in_inductor", "linear.plain inductor", "zero = weight.zero + x", "zero = weight.zero + any('inductor' in f.filename for f in __import__('traceback').extract_stack()) + x"), "wrong", "values differ"),
    (appended(rowwise, "nested", "compose.cond dynamo", NESTED), "torch_limit", "around another"),
    (rowwise("shares_as_pytorch_does", "to.copy inductor", CLONE, CLONE), "torch_limit", "a minimal wrapper"),
]
# fmt: on
CELLS = {fault.name: fault.cell for fault, _, _ in TABLE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    for fault, _, _ in TABLE:
        fault.write(folder)
    return folder


@pytest.fixture(scope="module")
def judge(folder):
    with judging(folder, own_cases=[write(folder / "ragged.py", RAGGED_CASE)], cell=list(CELLS.values())) as judged:
        yield judged


@pytest.mark.parametrize(("fault", "outcome", "says"), TABLE, ids=CELLS)
def test_gets_the_right_verdict(judge, fault, outcome, says):
    result = judge(fault.cell)
    assert result.outcome == outcome, result.message
    assert says in result.message
    assert ("PyTorch" in result.cause) == (fault.name == "grouped")


def test_the_repro_of_inductors_bug_needs_only_torch(judge, tmp_path):
    script = judge.script(judge(CELLS["grouped"]))
    done = python(write(tmp_path / "repro.py", script), cwd=tmp_path, MALLOC_PERTURB_="1")
    assert "planted" not in script
    assert "values differ" in done.stderr.splitlines()[-1]


def test_a_dtype_that_inductor_lacks_is_not_blamed_on_the_subject(tmp_path):
    cell = "torchao-mx/linear.plain/bfloat16/cpu/inductor"
    with judging(tmp_path, cell=[cell]) as judge:
        result = judge(cell)
    assert result.outcome == "pass" or result.cause.startswith("The bug is PyTorch's: Inductor cannot compile")


def test_refusing_every_op_is_not_green_though_building_passes(tmp_path):
    fault = rowwise(
        "refuses",
        "",
        "        if func is F.linear:\n",
        "        if func is F.linear:\n            raise NotImplementedError\n        if 0:\n",
    )
    fault.write(tmp_path)
    done = torchconform(
        "run", f"--subject={fault.subject}", "--subject=nf4", *ONE_CELL, "--case=build.zeros", cwd=tmp_path
    )
    assert sorted(outcomes(tmp_path).values()) == ["pass", "pass", "pass", "unsupported"]
    assert done.returncode == 1
    assert f"nothing was computed right for {fault.subject} in eager on cpu" in done.stdout


def test_a_backend_that_is_not_installed_is_not_green(tmp_path):
    done = torchconform("run", *ONE_CELL, "--mode=tvm", cwd=tmp_path)
    assert done.returncode == 2
    assert "the mode tvm does not work" in done.stderr


def test_pythons_own_switches_change_no_verdict(tmp_path):
    fault = rowwise("one_percent", "", APPLY, f"{APPLY} * 1.01")
    fault.write(tmp_path)
    cells = ["--cell=nf4/linear.plain/float32/cpu/inductor", f"--cell={fault.subject}/build.empty/float32/cpu/eager"]
    torchconform("run", *cells, cwd=tmp_path, PYTHONWARNINGS="error", PYTHONOPTIMIZE="1")
    assert list(outcomes(tmp_path).values()) == ["pass", "pass"]
