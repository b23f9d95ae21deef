"""What a case is, the decorators that describe it, and which files hold cases."""

import ast
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torchconform.cases
from torchconform.reports.format.results import HARMS, Harm
from torchconform.reports.format.uses import USES

DTYPES = ("float32", "bfloat16", "float16")
# Not a use by itself: it stands for whichever of `adapters` and `training` is promised.
GRADIENTS = "gradients"
BUILT_IN_FOLDER = Path(torchconform.cases.__file__).resolve().parent


@dataclass(frozen=True)
class Settings:
    # The modes and the dtypes in which the case has cells. Empty means all.
    modes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    # The scenario breaks the graph on purpose. Breaks that a control has too are then no limit of PyTorch's.
    may_break: bool = False
    # The scenario lets Dynamo compile the subject's own code, so only the number of graphs is judged.
    counts_only: bool = False
    # Graphs allowed beyond what the controls need.
    spare_graphs: int = 0
    # Above one, the case runs in that many processes, which share a process group.
    ranks: int = 1
    # The threads that PyTorch may use. Above one, Inductor makes large loops parallel.
    threads: int = 1
    # A distribution without which the case is `not_run`.
    needs: str = ""
    # The scenario makes Dynamo start afresh each time, as a new optimizer does, so it is not run a second time.
    runs_once: bool = False
    # It compares with dense values by itself, so it is not first run as its own twin.
    own_twin: bool = False
    # The uses that it belongs to. Under a promise it runs only if all of them are promised.
    uses: tuple[str, ...] = ()
    # It is one of the cases that decide whether the first of those uses works.
    essential: bool = False
    # It has cells only for subjects that are "weights", or whole "layers", or come from converting "models".
    only_for: str = ""
    # The subject meets a plain operand where its `join` cannot step in, as inside torch.export or torch.func.
    cannot_join: bool = False
    # How a failed `assert` of its own ranks among findings, where that is not "other".
    harm: Harm | None = None

    def __post_init__(self) -> None:
        # A mistake here would otherwise leave the case without cells, and nothing would say so.
        if isinstance(self.modes, str):
            raise TypeError(f"modes must be a tuple, such as ({self.modes!r},)")
        if not set(self.dtypes) <= set(DTYPES):
            raise ValueError(f"dtypes must be a tuple of names from {DTYPES}, not {self.dtypes!r}")
        if isinstance(self.uses, str) or not set(self.uses) <= {*USES, GRADIENTS}:
            raise ValueError(f"uses must be a tuple of names from {(*USES, GRADIENTS)}, not {self.uses!r}")
        if self.harm not in (None, *HARMS):
            raise ValueError(f"harm must be one of {HARMS}, not {self.harm!r}")
        if self.only_for not in ("", "weights", "layers", "models"):
            raise ValueError(f"only_for must be weights, layers or models, not {self.only_for!r}")
        # A case is a key of dicts, so lists become tuples.
        vars(self).update(modes=tuple(self.modes), dtypes=tuple(self.dtypes), uses=tuple(self.uses))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    # Evaluating the annotations would fail for a name that is imported only for type checking.
    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


def settings[Function: Callable[..., None]](**options: Any) -> Callable[[Function], Function]:
    """Change how a case runs. The options are the fields of `Settings`. Several such decorators add up."""

    def decorate(function: Any) -> Any:
        earlier = getattr(function, "settings", {})
        if clash := [name for name in options if earlier.get(name, options[name]) != options[name]]:
            raise ValueError(f"{function.__name__} is given two different settings for {clash[0]}")
        function.settings = earlier | options
        Settings(**function.settings)
        return function

    return decorate


def eager_only[Function: Callable[..., None]](function: Function) -> Function:
    """For a case that has nothing to compile."""
    return settings(modes=("eager",))(function)


def part_of[Function: Callable[..., None]](*uses: str) -> Callable[[Function], Function]:
    """For a case that only matters to someone who wants all of these uses, beside those in its file's USES."""
    return settings(uses=uses)


def each[Function: Callable[..., None]](variants: Mapping[Any, Any]) -> Callable[[Function], Function]:
    """Make a case `topic.name-key` for each entry. The case gets the value as its second argument."""
    named = {str(key): value for key, value in variants.items()}
    if not named or len(named) < len(variants) or any(not name or "/" in name for name in named):
        raise ValueError(f"@each needs keys that differ as text, and hold no slash: {list(variants)}")

    def decorate(function: Any) -> Any:
        if hasattr(function, "variants"):
            raise ValueError(f"{function.__name__} can have only one @each")
        function.variants = named
        return function

    return decorate


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    function_name: str
    # The key of its entry in @each, or empty.
    variant: str = ""
    rule: str = ""
    hint: str = ""
    settings: Settings = Settings()
    # Set by COMPILE_IN_ONE_DTYPE = True in a topic whose rules have little to do with the dtype. Its compiled
    # cells then run in the other dtypes only when those are asked for.
    compile_in_one_dtype: bool = False
    # Set by NEEDS_DYNAMO = True in a topic whose rules are about torch.compile's guards and caches.
    needs_dynamo: bool = False
    # Set by SHARED_CAUSE in a topic whose wrong values all come from one place, though from no op.
    shared_cause: str = ""

    @property
    def passes_gradients(self) -> bool:
        return bool({GRADIENTS, "adapters", "training"}.intersection(self.settings.uses))

    def is_wanted_under(self, promise: tuple[str, ...]) -> bool:
        return all(covers(promise, use) for use in self.settings.uses)


def covers(promise: tuple[str, ...], use: str) -> bool:
    return not promise or not set(promise).isdisjoint(("adapters", "training") if use == GRADIENTS else [use])


def is_sweep(path: Path) -> bool:
    """Its hundreds of cases run in eager mode and one dtype, unless --case or --cell names the topic too."""
    return path == BUILT_IN_FOLDER / "opinfo.py"


def topic_of(path: Path) -> str:
    return path.stem.removeprefix("test_")


def is_built_in(path: Path) -> bool:
    return path.parent == BUILT_IN_FOLDER


def holds_cases(path: Path) -> bool:
    """Whether the file defines a function test_NAME(cell, ...)."""
    if path.suffix != ".py" or not re.search(rb"(?m)^def test_\w+\(\s*cell\b", source := path.read_bytes()):
        return False
    if is_built_in(path):
        return True
    try:
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    except SyntaxError:
        return True  # Loading it names the mistake.
    return any(f.name.startswith("test_") and "cell" in [a.arg for a in f.args.args[:1]] for f in functions)


def case_files(paths: list[Path]) -> list[Path]:
    files = [file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path])]
    return [file.resolve() for file in files if holds_cases(file)]
