"""What each way of raising is taken for. This file's code counts as the subject's."""

import fractions
import subprocess
from unittest import SkipTest

import pytest
import torch
from driving import write
from torch.utils._pytree import tree_map_only

from torchconform import Subject
from torchconform.trial.case_files import cases_in
from torchconform.trial.refusals import watch_refusal
from torchconform.trial.run import Attempt

CASES = """
    def test_call(cell):
        cell.assert_matches_dense(lambda w: w.mul(2), cell.subclass(16, 16))

    def test_operator(cell):
        cell.assert_matches_dense(lambda w: w * 2, cell.subclass(16, 16))

    def test_trains(cell):
        cell.assert_matches_dense(lambda w: w * 2, cell.subclass(16, 16, requires_grad=True))
"""


def subject(on_mul=None, in_builder=None, in_backward=None):
    class Scripted(torch.Tensor):
        @staticmethod
        def __new__(cls, values):
            self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
            self.held = values
            return self

        def dequantize(self):
            return self.held

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **(kwargs or {}))
            if func is torch.nn.functional.linear and in_backward:
                return in_backward(result)
            return result

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mul.Tensor and on_mul:
                return on_mul(args[0])
            return func(*tree_map_only(cls, cls.dequantize, args), **(kwargs or {}))

    def build(source):
        if in_builder:
            in_builder(source)
        return Scripted(source.detach().clone())

    return Subject(build)


def raising(error):
    def act(*arguments):
        raise error

    return act


def asserting(tensor):
    assert tensor is None, "only None"


def wrapping_a_lack_of_memory(tensor):
    try:
        raise torch.OutOfMemoryError("CUDA out of memory")
    except RuntimeError as error:
        raise NotImplementedError("too large") from error


def wrapping_a_typo(tensor):
    try:
        return tensor.hled
    except Exception as error:
        raise NotImplementedError("it failed") from error


def after_a_lookup(tensor):
    try:
        return {}["handler"]
    except KeyError as error:
        raise NotImplementedError("no handler") from error


def damaging(then):
    return lambda tensor: then((tensor.held if hasattr(tensor, "held") else tensor).zero_())


def in_hook(act):
    def add_hook(output):
        output.register_hook(act)
        return output

    return add_hook


def out_of_meta(tensor):
    return torch.ones(2, device="meta").to("cpu")


REFUSED, DECLINED = ("unsupported", "refusal"), ("unsupported", "declined")
TABLE = {
    "its own NotImplementedError": ("call", {"on_mul": raising(NotImplementedError("no"))}, REFUSED),
    "NotImplemented": ("call", {"on_mul": lambda w: NotImplemented}, REFUSED),
    "NotImplemented, to an operator": ("operator", {"on_mul": lambda w: NotImplemented}, REFUSED),
    "a TypeError": ("call", {"on_mul": lambda w: w.held + None}, ("error", "raised TypeError")),
    "a TypeError, to an operator": ("operator", {"on_mul": lambda w: w.held + None}, ("error", "raised TypeError")),
    "PyTorch's words for a refusal": (
        "call",
        {"on_mul": raising(TypeError("Multiple dispatch failed"))},
        ("error", "raised TypeError"),
    ),
    "PyTorch's NotImplementedError": ("call", {"on_mul": out_of_meta}, ("error", "raised NotImplementedError")),
    "the same from PyTorch's Python": (
        "call",
        {"on_mul": lambda w: torch.nn.Module()(w)},
        ("error", "raised NotImplementedError"),
    ),
    "an assertion in an op": ("call", {"on_mul": asserting}, ("error", "raised AssertionError")),
    "a skip in an op": ("call", {"on_mul": raising(SkipTest("no"))}, ("error", "raised SkipTest")),
    "an exit in an op": ("call", {"on_mul": raising(SystemExit(0))}, ("error", "raised SystemExit")),
    "no memory": ("call", {"on_mul": lambda w: torch.empty(2**60)}, ("error", "out of memory")),
    "no memory, called a refusal": ("call", {"on_mul": wrapping_a_lack_of_memory}, ("error", "out of memory")),
    "damage, then an exception": (
        "call",
        {"on_mul": damaging(raising(NotImplementedError()))},
        ("wrong", "damaged inputs"),
    ),
    "damage, then NotImplemented": (
        "call",
        {"on_mul": damaging(lambda w: NotImplemented)},
        ("wrong", "damaged inputs"),
    ),
    "a typo, called a refusal": ("call", {"on_mul": wrapping_a_typo}, ("error", "raised NotImplementedError")),
    "a refusal after a lookup": ("call", {"on_mul": after_a_lookup}, REFUSED),
    "the builder's typo, passed on": ("call", {"in_builder": wrapping_a_typo}, ("error", "raised NotImplementedError")),
    "the builder's raise": ("call", {"in_builder": raising(ValueError("odd"))}, DECLINED),
    "the builder's assert": ("call", {"in_builder": asserting}, DECLINED),
    "the builder's torch._check": ("call", {"in_builder": lambda t: torch._check(False)}, DECLINED),
    "the builder's typo": ("call", {"in_builder": lambda t: t.contigous()}, ("error", "raised AttributeError")),
    "the builder's bad view": ("call", {"in_builder": lambda t: t.view(7)}, ("error", "raised RuntimeError")),
    "a library's raise": ("call", {"in_builder": lambda t: fractions.Fraction("x")}, ("error", "raised ValueError")),
    "the builder on meta": ("call", {"in_builder": out_of_meta}, ("error", "raised NotImplementedError")),
    "the builder without memory": ("call", {"in_builder": raising(MemoryError())}, ("error", "out of memory")),
    "the builder's damage": ("call", {"in_builder": damaging(raising(ValueError()))}, ("wrong", "assertion")),
    "a backward that crashes": (
        "trains",
        {"in_backward": in_hook(lambda g: g.view(7))},
        ("error", "raised RuntimeError"),
    ),
    "a backward that refuses": ("trains", {"in_backward": in_hook(raising(NotImplementedError()))}, REFUSED),
    "no gradient": ("trains", {"in_backward": torch.Tensor.detach}, ("not_run", "does not apply")),
}


@pytest.mark.parametrize(("name", "behaviour", "expected"), TABLE.values(), ids=TABLE)
def test_is_classified(tmp_path, name, behaviour, expected):
    (case,) = cases_in(write(tmp_path / "table.py", CASES), f"test_{name}")
    attempt = Attempt(case, subject(**behaviour), "float32", "cpu", tmp_path)
    (problem,) = attempt.run().problems
    if problem.check == "refusal":
        (problem,) = watch_refusal(attempt).problems
    assert (problem.outcome, problem.check) == expected, problem.message


def test_a_failed_build_shows_the_compilers_error_and_not_its_command(tmp_path):
    output = b"In file included from a.cpp:1:\n/cache/a.cpp:8:3: error: no such type\n/cache/a.cpp:9:1: error: later\n"
    failed = subject(on_mul=raising(subprocess.CalledProcessError(1, ["g++", "/cache/a.cpp"], output)))
    (case,) = cases_in(write(tmp_path / "table.py", CASES), "test_call")
    (problem,) = Attempt(case, failed, "float32", "cpu", tmp_path).run().problems
    assert problem.message == "CalledProcessError: the C++ compiler says: no such type"


@pytest.mark.parametrize("name", ["call", "operator", "trains"])
def test_the_subject_is_sound_without_a_script(tmp_path, name):
    (case,) = cases_in(write(tmp_path / "table.py", CASES), f"test_{name}")
    assert Attempt(case, subject(), "float32", "cpu", tmp_path).run().problems == []
