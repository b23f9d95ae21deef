"""Local indexes, git histories and subjects for the tests of `bisect` and `nightly`."""

import inspect
import subprocess
import sys
import zipfile
from pathlib import Path

from torchconform.bisect.observation import Observation
from torchconform.reports.format.results import CellId, CellResult, CompilerEvent

CELL = CellId("tiny:make", "linear.plain", "float32", "cpu", "eager")

SUBCLASS = """
import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class Tiny(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, strides=inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return "Tiny"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, metadata, size, stride):
        return Tiny(tensors["inner"])

    def dequantize(self):
        return self.inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        inner_args, inner_kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = func(*inner_args, **inner_kwargs)
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return result * FACTOR
        return return_and_correct_aliasing(func, args, kwargs or {}, tree_map_only(torch.Tensor, cls, result))


def make(dense):
    return Tiny(dense.clone())
"""
# The two have the same length, so that stale bytecode would go unnoticed by Python.
SOUND, FAULTY = SUBCLASS.replace("FACTOR", "1"), SUBCLASS.replace("FACTOR", "2")
BROKEN = "raise ImportError('this one is broken')\n"


def torchconform(*arguments):
    command = [sys.executable, "-m", "torchconform", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(inspect.cleandoc(text) + "\n")


class Index:
    def __init__(self, folder="local index"):
        self.folder = Path(folder).resolve()
        self.url = self.folder.as_uri()

    def add(self, package, version, source="", requires=(), attributes=""):
        page = self.folder / package / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        wheel, info = (
            page.with_name(f"{package}-{version}-py3-none-any.whl"),
            f"{package}-{version}.dist-info",
        )
        metadata = ["Metadata-Version: 2.1", f"Name: {package}", f"Version: {version}"]
        files = {
            f"{package}/__init__.py": source,
            f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {name}" for name in requires), ""]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        }
        files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
        with page.open("a") as file:
            file.write(f'<a href="{wheel.name.replace("+", "%2B")}" {attributes}>{wheel.name}</a>\n')
        return wheel


class Repository:
    def __init__(self, folder="."):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(exist_ok=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        return subprocess.check_output(
            ["git", *arguments], cwd=self.folder, text=True, stderr=subprocess.STDOUT
        ).strip()

    def commit(self, message, files=None):
        """A file given as None is removed."""
        for name, text in (files or {}).items():
            (self.folder / name).unlink() if text is None else write(self.folder / name, text)
            self.git("add", name)
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")


def result(outcome="pass", check="", breaks=0, recompiles=0, **fields):
    event = CompilerEvent("a reason", "tiny.py:1")
    return CellResult(
        *CELL, outcome, check=check, graph_breaks=[event] * breaks, recompiles=[event] * recompiles, **fields
    )


def read_outcome(environment):
    """Stands in for the runner where that is not what is tested: `tiny.OUTCOME` gives the outcome."""
    process = environment.run("-c", "import tiny; print(tiny.OUTCOME)")
    return Observation(obstacle="did not import") if process.returncode else Observation(result(process.stdout.strip()))
