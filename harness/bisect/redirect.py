"""Makes a candidate import from the worktree whatever it would import from the user's checkout.

The checkout may be reached through the current folder, PYTHONPATH or an editable install that renames
folders, as torchconform's own does. Putting the worktree on the path covers only some of those, and the rest
would silently test the checkout at every commit.

This file is copied into the candidate's environment, and runs as Python starts.
"""

import json
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


class Redirect:
    def __init__(self, checkout: str, worktree: str, tracked: Sequence[str]) -> None:
        self.checkout, self.worktree, self.tracked = Path(checkout), Path(worktree), set(tracked)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or not (spec.has_location and spec.origin):
            return spec
        origin = Path(spec.origin).resolve()
        if origin.is_relative_to(self.worktree) or not origin.is_relative_to(self.checkout):
            return spec
        # What a build installed comes with its compiled parts, which the worktree's sources may lack.
        if path is None and (built := PathFinder.find_spec(name, [str(Path(__file__).parent)])):
            return built
        relative = origin.relative_to(self.checkout)
        module = self.worktree / (relative.parent if origin.name == "__init__.py" else relative.with_suffix(""))
        # A module may have become a package since the commit, or the other way round.
        for file in (module / "__init__.py", module.with_name(f"{module.name}.py"), self.worktree / relative):
            if file.is_file():
                # The checkout stays on a package's path for its untracked files, such as generated ones.
                folders = [str(module), *(spec.submodule_search_locations or ())] if file.stem == "__init__" else None
                return spec_from_file_location(name, file, submodule_search_locations=folders)
        if relative.as_posix() in self.tracked:
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return spec


def install() -> None:
    if not any(isinstance(finder, Redirect) for finder in sys.meta_path):
        sys.meta_path.insert(0, Redirect(**json.loads(Path(__file__).with_suffix(".json").read_text())))
