"""A standalone script for one cell: the case as it is written, around a small stand-in for `Cell`."""

import re
import sys
from typing import Any

import jinja2

from torchconform.plan.catalog import Case
from torchconform.plan.modes import abilities
from torchconform.reports.format.results import CellResult
from torchconform.reports.text import one_line
from torchconform.repro.quoting import Quotes
from torchconform.subjects import BUILT_IN, Subject
from torchconform.trial import compare, exporting
from torchconform.trial.case_files import load_module
from torchconform.trial.loading import load_subject, subject_attribute
from torchconform.trial.modes import OTHER_COMPILERS
from torchconform.trial.run import seed_for
from torchconform.verdict.compiling import COMPILER_CHECKS
from torchconform.verdict.judge import SECOND_ROUND
from torchconform.verdict.records import ROUNDS, Sample


def script(case: Case, result: CellResult, environment: dict[str, str], budget: int, timeout: float) -> str:
    """The script makes the checks that this result failed, or all of them if it failed none.

    `budget` is the number of graphs that the controls need.
    """
    quotes = Quotes()
    build, read, subject = _quote_subject(quotes, result.subject)
    quotes.add(load_module(case.path), case.function_name)
    function = getattr(load_module(case.path), case.function_name)
    variant = f", {quotes.expression(function.variants[case.variant])}" if case.variant else ""

    def uses(attribute: str) -> bool:
        return any(re.search(rf"\bcell\.{attribute}\b", text) for text in quotes.definitions)

    if compares := uses("assert_matches_dense") or uses("assert_agrees"):
        quotes.add(compare, "snapshots")
        quotes.add(compare, "difference")
    if exports := not abilities(result.mode).just_in_time:
        quotes.add(exporting, "exported")
    breaks_on_purpose = case.settings.may_break or case.settings.counts_only
    by_dynamo = result.mode != "eager" and result.mode not in OTHER_COMPILERS
    # Not fullgraph=True, under which Dynamo traces calls, such as .item(), that break the graph by default.
    one_graph = by_dynamo and result.check in ("graph break", "") and not breaks_on_purpose
    counts = by_dynamo and result.check in COMPILER_CHECKS and not one_graph
    twice = counts or result.message.startswith(SECOND_ROUND) or not result.failed
    twice = twice and not (exports or case.settings.runs_once)
    needed = {
        "import torch": True,
        "import faulthandler": result.outcome == "timeout",
        "import tempfile": case.settings.ranks > 1 or uses("folder"),
        "from pathlib import Path": uses("folder"),
        "import thunder": result.mode == "thunder",
        "from torch.utils._pytree import tree_leaves": compares,
        "from types import SimpleNamespace": uses("subject") and subject.startswith("SimpleNamespace"),
    }
    imports = quotes.imports | {line for line, is_needed in needed.items() if is_needed}
    return _render(
        "repro.py.jinja",
        result=result,
        header=_header(result, environment),
        imports=sorted(imports, key=_import_order),
        code="\n\n\n".join(quotes.definitions),
        uses=uses,
        compares=compares,
        build=build,
        read=read,
        subject=subject,
        tolerance=load_subject(result.subject).tolerance,
        backend=_backend(result.mode),
        mode=repr(result.mode),
        exports=exports,
        one_graph=one_graph,
        budget=budget if counts else None,
        timeout=timeout,
        ranks=case.settings.ranks,
        threads=case.settings.threads,
        function=case.function_name,
        variant=variant,
        seeds=[seed_for(case, result.dtype, round) for round in range(ROUNDS if twice else 1)],
    )


def sample_script(result: CellResult, environment: dict[str, str], sample: Sample) -> str:
    """For a cell that has named the one sample that fails."""
    quotes = Quotes()
    build, read, _ = _quote_subject(quotes, result.subject)
    run = f"lambda op: torch.compile(op, backend={_backend(result.mode)})"
    if result.mode in ("eager", "thunder"):
        run = "lambda op: op" if result.mode == "eager" else "__import__('thunder').jit"
    elif not abilities(result.mode).just_in_time:
        quotes.add(exporting, "exported")
        run = f"lambda op: exported(op, ahead_of_time={result.mode == 'aoti'})"
    return _render(
        "sample.py.jinja",
        result=result,
        header=_header(result, environment),
        imports=sorted({*quotes.imports, *sample.imports}, key=_import_order),
        code="\n\n\n".join(quotes.definitions),
        build=build,
        read=read,
        run=run,
        statements=sample.statements,
    )


def _render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("torchconform.repro"), trim_blocks=True)
    return templates.get_template(template).render(values)


def _import_order(line: str) -> tuple[bool, str]:
    return line.startswith("from"), line


def _backend(mode: str) -> str:
    return repr("eager" if mode == "dynamo" else mode)


def _quote_subject(quotes: Quotes, name: str) -> tuple[str, str, str]:
    """The script's expressions for building, for reading back, and for `cell.subject`."""
    subject = load_subject(name)
    if name in BUILT_IN:
        build = quotes.expression(subject.build)
    else:
        module, _, attribute = name.partition(":")
        quotes.imports.add(f"import {module}")
        build = f"{module}.{attribute}"
        if isinstance(subject_attribute(name), Subject):
            return f"{build}.build", f"{build}.read", build
    quotes.add(sys.modules[subject.read.__module__], read := subject.read.__name__)
    fields = f"build={build}, read={read}, tolerance={subject.tolerance}, max_error={subject.max_error}"
    return build, read, f"SimpleNamespace({fields})"


def _header(result: CellResult, environment: dict[str, str]) -> list[str]:
    versions = [
        f"{name} {version}"
        for name, version in environment.items()
        if name not in ("torch_git", "compiler", "settings")
    ]
    found = f"{result.outcome}: {result.message}" if result.message else result.outcome
    lines = {"Cell": str(result.id), "Rule": result.rule, "Found": found, "With": ", ".join(versions)}
    return [f"{label + ':':<6} {one_line(text, 400)}" for label, text in lines.items()]
