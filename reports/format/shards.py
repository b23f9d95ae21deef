"""Putting the shards of one run back together."""

from collections.abc import Mapping
from pathlib import Path

from torchconform.reports.errors import UsageError
from torchconform.reports.format.environment import Versions, identity
from torchconform.reports.format.results import CellId, Results
from torchconform.reports.text import listing, one_line


def merge(shards: Mapping[Path, Results]) -> Results:
    """One run from its shards. A shard that is absent becomes a problem, which fails the run."""
    runs = list(shards.values())
    if len(runs) == 1 and not runs[0].shard:
        return runs[0]
    _check_one_run(shards)
    runs.sort(key=lambda run: run.shard_numbers or (0, 0))
    problems = [f"shard {run.shard}: {problem}" for run in runs for problem in run.problems]
    if absent := missing(shards):
        problems.append(f"missing {'shard' if len(absent) == 1 else 'shards'}: {listing(absent, 100)}")
    cells = sorted((cell for run in runs for cell in run.cells), key=lambda cell: cell.id)
    times = [run.start_time for run in runs if run.start_time]
    return Results(
        environment=_joined([run.environment for run in runs]),
        cells=cells,
        started=min(times).isoformat() if times else "",
        seconds=max(run.seconds for run in runs),
        problems=problems,
        selection=max(run.selection for run in runs),
    )


def missing(shards: Mapping[Path, Results]) -> list[str]:
    numbers = {run.shard_numbers for run in shards.values() if run.shard_numbers}
    total = max((total for _, total in numbers), default=0)
    return [f"{index}/{total}" for index in range(1, total + 1) if (index, total) not in numbers]


def _check_one_run(shards: Mapping[Path, Results]) -> None:
    facts: dict[str, tuple[Path, str]] = {}
    owners: dict[CellId | int, Path] = {}
    for path, run in shards.items():
        if run.shard_numbers is None:
            raise UsageError(f"{path} is a whole run, not a shard: compare whole runs with diff or history")
        index, total = run.shard_numbers
        selection = {"selection of cells": run.selection} if run.selection else {}
        for name, value in {"number of shards": str(total), **identity(run.environment), **selection}.items():
            other, theirs = facts.setdefault(name, (path, value))
            if theirs != value:
                difference = one_line(f"{name} is {theirs} in one and {value} in the other")
                raise UsageError(f"{other} and {path} are shards of different runs: the {difference}")
        if (other := owners.setdefault(index, path)) != path:
            raise UsageError(f"{other} and {path} are both shard {run.shard}: give only one of them")
        for cell in run.cells:
            if (other := owners.setdefault(cell.id, path)) != path:
                shared = one_line(str(cell.id))
                raise UsageError(f"{other} and {path} are shards of different runs: both hold {shared}")


def _joined(environments: list[Versions]) -> Versions:
    names = dict.fromkeys(name for environment in environments for name in environment)
    return {
        name: "; ".join(dict.fromkeys(str(each[name]) for each in environments if each.get(name))) for name in names
    }
