"""The scripts for one cell, and how a run of one is told to show its failure."""

import ast
import re
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from torchconform import layers
from torchconform.checks import ROUNDING
from torchconform.engine.messages import ReproRequest
from torchconform.plan.modes import OTHER_MODES
from torchconform.reports.analysis.findings import title
from torchconform.reports.format.environment import packages
from torchconform.reports.text import one_line
from torchconform.repro.cutting import RESERVED, Cutter
from torchconform.repro.plain_torch import PlainTorch
from torchconform.repro.quoting import Quotes, definition_of
from torchconform.repro.reading import with_reads_in_place
from torchconform.repro.style import Style, styles
from torchconform.repro.syntax import Tidy, as_text, names_bound, names_read, statements, substituted, without_names
from torchconform.repro.vocabulary import vocabulary
from torchconform.subjects import dequantize
from torchconform.trial import exporting, joining
from torchconform.trial.case_files import load_module
from torchconform.trial.first_build import as_judged
from torchconform.trial.loading import load_subject

# To refuse a write is as good a fix as to make it, so a script that writes allows for that.
_WRITES = re.compile(r"\.(?!requires_grad_|uniform_)\w*[a-z]_\(|\bout=|\.data \+= |\.record_stream\(")
_NO_SUCH_BREAK = """
reasons = torch._dynamo.utils.counters["graph_break"] + torch._dynamo.utils.counters["unimplemented"]
assert not any({reason!r} in reason for reason in reasons), "Dynamo breaks the graph"
"""
_SPAWN = """\
def main(rank, folder):
    torch.distributed.init_process_group({backend!r}, f"file://{{folder}}/store", rank=rank, world_size={ranks})
{body}
    torch.distributed.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (Path(tempfile.mkdtemp()),), nprocs={ranks})
"""


def scripts(request: ReproRequest, folder: Path) -> list[tuple[str, str]]:
    """From the shortest to the most faithful. Each comes with the same script for plain tensors."""
    if request.problem and request.problem.sample:
        request = _for_its_sample(request, folder)
    plain = replace(request, result=replace(request.result, subject="dense"), facts=type(request.facts)())
    found = {_Script(request, style).text(): style for style in styles(request.problem)}
    return [(text, _Script(plain, style).text()) for text, style in found.items()]


def _for_its_sample(request: ReproRequest, folder: Path) -> ReproRequest:
    assert request.problem is not None
    assert request.problem.sample is not None
    folder.mkdir(exist_ok=True)
    (path := folder / "sample.py").write_text(source := request.problem.sample.source)
    case = replace(request.case, path=path, function_name="test_sample", variant="")
    message = request.problem.message
    aspect = (
        "the gradient"
        if message.startswith("the gradient")
        else "an input after the call"
        if ", after the call" in message
        else ""
    )
    problem = replace(request.problem, path=((str(path), len(source.splitlines())),), form="unknown")
    return replace(
        request, case=case, problem=replace(problem, check=f"{problem.check} of {aspect}" if aspect else problem.check)
    )


class _Script:
    def __init__(self, request: ReproRequest, style: Style) -> None:
        self._request, self._style, self._problem = request, style, request.problem
        result, facts, settings = request.result, request.facts, request.case.settings
        original = load_subject(result.subject)
        self._subject, self._ranks = as_judged(original, facts.is_layer), max(settings.ranks, facts.ranks)
        by_dynamo = result.mode != "eager" and result.mode not in OTHER_MODES
        # Not fullgraph=True, under which Dynamo traces calls, such as .item(), that break the graph by default.
        self._forbids_breaks = by_dynamo and result.check == "graph break" and not settings.may_break
        # Where PyTorch's own code breaks the graph too, only the reason tells the subject's break from those.
        self._seeks_break = by_dynamo and result.check == "graph break" and settings.may_break
        self._counts = by_dynamo and result.check == "recompile"
        self._backend = repr("eager" if result.mode == "dynamo" else result.mode)
        self._plain = PlainTorch(result.id, self._subject, "counter" if self._counts else self._backend, style.twice)
        self._quotes = Quotes(
            self._rewrite, vocabulary(result.id, self._subject, original, self._ranks, facts.holds_its_values)
        )
        self._quotes.modules += [layers, exporting, joining]
        builder = original.convert or original.build
        if builder.__module__.startswith("torchconform.published"):
            self._quotes.modules.append(sys.modules[builder.__module__])
        # The definitions that used the cell, which differ between the subject and its twin.
        self._of_the_cell: set[str] = set()

    def text(self) -> str:
        module = load_module(self._request.case.path)
        body = self._body(module)
        body = self._with_reads(body)
        self._quotes.add_needs(body)
        if self._style.twice:
            body = self._with_reads(self._run_twice(body, module))
        body = statements(self._surrounded(as_text(body)))
        self._quotes.add_needs(body)
        blocks = [_merged(self._quotes.imports), *(as_text([node]) for node in self._quotes.definitions), as_text(body)]
        return self._header() + "\n\n".join(blocks) + "\n"

    def _with_reads(self, body: list[ast.stmt]) -> list[ast.stmt]:
        request = self._request
        has_the_method = self._subject.read is dequantize and not request.facts.holds_its_values
        # Plain tensors too, so that their script fails where a read would have to be a copy.
        has_the_method |= request.result.subject == "dense"
        if self._style.bare and has_the_method and request.result.dtype == "float32":
            return with_reads_in_place(body, bool(_WRITES.search(as_text(body))))
        return body

    def _cutter(self, module: ModuleType) -> Cutter:
        loosest = 8 * (max(ROUNDING.values()) + self._subject.tolerance)
        return Cutter(self._problem, self._style, loosest, module, self._quotes.modules)

    def _body(self, module: ModuleType) -> list[ast.stmt]:
        case = self._request.case
        function = getattr(module, case.function_name)
        definition = without_names(definition_of(function), RESERVED)
        self._quotes.modules.insert(0, module)
        body = definition.body
        if case.variant:
            name, value = definition.args.args[1].arg, self._quotes.value(function.variants[case.variant])
            body = [substituted(statement, {name: value}) for statement in body]
        body = self._cutter(module).straighten(body)
        tidy = Tidy().visit(self._plain.visit(ast.Module(body, [])))
        return statements("torch.manual_seed(0)") + _without_unused(tidy.body)

    def _rewrite(self, node: ast.stmt, module: ModuleType) -> list[ast.stmt]:
        if "cell" not in {*names_read(node), *names_bound(node)}:
            return [node]
        self._of_the_cell.add(getattr(node, "name", ""))
        return [self._plain.visit(self._cutter(module).visit(without_names(node, RESERVED)))]

    def _run_twice(self, body: list[ast.stmt], module: ModuleType) -> list[ast.stmt]:
        inner = [node for node in self._quotes.definitions if getattr(node, "name", None) in self._of_the_cell]
        self._quotes.definitions[:] = [node for node in self._quotes.definitions if node not in inner]
        used = names_read(*inner, *body)
        match body[-1]:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name("seen")), [value])) if used.count("seen") == 1:
                body = [*body[:-1], ast.Return(value)]
            case _:
                body = [*statements("seen = []"), *body, *statements("return seen")]
        parameters = {"make": ("make", "lambda dense: read(make(dense))"), "is_twin": ("False", "True")}
        parameters = {name: sides for name, sides in parameters.items() if name in used}
        (run,) = statements(f"def run({', '.join(parameters)}): pass")
        run.body = [*inner, *body]  # type: ignore[attr-defined]
        calls = [f"run({', '.join(sides[side] for sides in parameters.values())})" for side in (0, 1)]
        return [
            run,
            *statements(f"expected, actual = {calls[1]}, {calls[0]}"),
            *self._cutter(module).compare_with_twin("actual", "expected"),
        ]

    def _surrounded(self, body: str) -> str:
        result, settings = self._request.result, self._request.case.settings
        if self._problem and self._problem.round:
            body = "for seed in range(2):\n" + textwrap.indent(
                body.replace("manual_seed(0)", "manual_seed(seed)"), "    "
            )
        may_refuse = _WRITES.search(body) or ("refused" in result.rule and not settings.own_twin)
        if may_refuse and result.outcome == "wrong" and result.stage == "eager" and result.check != "damaged inputs":
            body = "with contextlib.suppress(NotImplementedError):\n" + textwrap.indent(body, "    ")
        if self._forbids_breaks:
            body = "with torch._dynamo.error_on_graph_break(True):\n" + textwrap.indent(body, "    ")
        if self._seeks_break:
            body += _NO_SUCH_BREAK.format(reason=result.message.partition("\n")[0].rpartition(": ")[2])
        if self._counts:
            limit = f"assert counter.frame_count <= {self._request.budget}, f'{{counter.frame_count}} graphs'"
            body = f"counter = CompileCounterWithBackend({self._backend})\n{body}\n{limit}"
        if self._subject.join and not self._style.bare:
            body = "with Joining(join, type(make(torch.ones(128, 128)))):\n" + textwrap.indent(body, "    ")
        opening = [
            *[f"torch.set_num_threads({settings.threads})"] * (settings.threads > 1),
            *[f"faulthandler.dump_traceback_later({self._request.timeout:g}, exit=True)"]
            * (result.outcome == "timeout"),
            # That cache would go on running an older __torch_dispatch__.
            *["torch._functorch.config.enable_autograd_cache = False"] * (result.mode == "inductor"),
        ]
        if self._ranks == 1:
            return "\n".join([*opening, body])
        opening += ["torch.cuda.set_device(rank)"] * (result.device == "cuda")
        backend = "cpu:gloo,cuda:nccl" if result.device == "cuda" else "gloo"
        return _SPAWN.format(
            backend=backend, ranks=self._ranks, body=textwrap.indent("\n".join([*opening, body]), "    ")
        )

    def _header(self) -> str:
        result, environment = self._request.result, self._request.environment
        names = ["torch", *[name for name in packages(environment) if name == self._request.facts.package], "python"]
        versions = ", ".join(f"{name} {environment[name]}" for name in names)
        return f"# {one_line(title(result) or result.rule, 400)}\n# {one_line(f'{versions}; {result.id}')}\n"


def _without_unused(body: list[ast.stmt]) -> list[ast.stmt]:
    """Without the assignments that only a dropped check needed."""
    kept: list[ast.stmt] = []
    for statement in reversed(body):
        is_assignment = isinstance(statement, ast.Assign) and all(
            isinstance(part, ast.Name | ast.Tuple | ast.Store)
            for target in statement.targets
            for part in ast.walk(target)
        )
        calls = {ast.unparse(part.func) for part in ast.walk(statement) if isinstance(part, ast.Call)}
        is_unused = is_assignment and kept and names_bound(statement).isdisjoint(names_read(*kept))
        if not (is_unused and calls <= {"read", "torch.randn"}):
            kept.insert(0, statement)
    return kept


def _merged(imports: set[str]) -> str:
    names: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        opening, _, imported = line.partition(" import ")
        names.setdefault(opening, []).extend(filter(None, imported.split(", ")))
    return "\n".join(
        f"{opening} import {', '.join(dict.fromkeys(each))}" if each else opening for opening, each in names.items()
    )
