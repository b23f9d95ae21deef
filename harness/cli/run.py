import argparse
import contextlib
import re
from pathlib import Path

from torchconform.engine.engine import Engine
from torchconform.engine.pool import cores
from torchconform.plan import expectations
from torchconform.plan.options import Isolation, add_own_cases, add_run_options, all_case_files, check_run_options
from torchconform.plan.selection import Selection
from torchconform.reports.analysis.findings import simplicity
from torchconform.reports.errors import UsageError
from torchconform.reports.files import RESULTS_FILE
from torchconform.reports.format.results import CellResult
from torchconform.reports.storage import load_results
from torchconform.session.ledger import Ledger
from torchconform.session.runner import Pass
from torchconform.session.watch import watch


def workers(text: str) -> str:
    if not re.fullmatch(r"auto|\d{1,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of workers, or auto")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_own_cases(parser.add_argument)
    parser.add_argument("-n", type=workers, metavar="N", help="cells to run at once (default: one for each core)")
    parser.add_argument("--last-failed", "--lf", action="store_true", help="run only what failed in the last report")
    parser.add_argument("-x", "--exitfirst", action="store_true", help="stop at the first unexpected cell")
    parser.add_argument("--watch", action="store_true", help="run again on each save, until Ctrl-C")


def main(arguments: argparse.Namespace) -> int:
    check_run_options(arguments)
    if arguments.accept and (arguments.watch or arguments.exitfirst):
        raise UsageError("--accept needs a whole run, so it does not go with --watch or -x")
    failed, witnesses = _last_failed(arguments) if arguments.last_failed else ([], [])
    selection, isolation = Selection.from_options(arguments), Isolation.from_options(arguments)

    def new_pass() -> Pass:
        return Pass(
            all_case_files(arguments.cases),
            expectations.parse(check_run_options(arguments), arguments.expect),
            cores() if arguments.n in (None, "auto") else max(1, int(arguments.n)),
            first={cell.id for cell in failed},
            only_those=bool(failed),
            witnesses=[cell.id for cell in witnesses],
            stops_at_a_failure=arguments.exitfirst,
        )

    def finish(ledger: Ledger) -> None:
        try:
            ledger.finish(arguments.report, arguments.expect if arguments.accept else None, arguments.findings)
        finally:
            print(f"\n{ledger.closing_words}", flush=True)

    if arguments.watch:
        watch(selection, isolation, new_pass, finish, [*arguments.cases, *filter(None, [arguments.expect])])
    ledger, this_pass = Ledger(selection.shard), new_pass()
    try:
        with contextlib.closing(Engine(selection, isolation)) as engine:
            this_pass.run(engine, ledger)
    finally:
        # After Ctrl-C or an error too, the cells that finished are kept.
        if ledger:
            finish(ledger)
    return int(not ledger.results.ok)


def _last_failed(arguments: argparse.Namespace) -> tuple[list[CellResult], list[CellResult]]:
    """Those cells, and one that computed something right in each of their modes.

    Where the command line has no filter of some kind, it takes that of these cells.
    """
    has_run = (arguments.report / RESULTS_FILE).exists()
    cells = load_results(arguments.report).cells if has_run else []
    subjects = (
        Selection.of(subject=arguments.subject).subjects if arguments.subject else {cell.subject for cell in cells}
    )
    failed = [cell for cell in cells if cell.unexpected and cell.subject in subjects]
    if not failed:
        print(
            f"No cell failed in {arguments.report}, so all run."
            if has_run
            else f"{arguments.report} has no run, so all cells run."
        )
    places = {(cell.subject, cell.mode, cell.device) for cell in failed}
    passed = sorted((c for c in cells if c.outcome == "pass" and not (c.only_inspected or c.expected)), key=simplicity)
    simplest = {(cell.subject, cell.mode, cell.device): cell for cell in reversed(passed)}
    witnesses = [cell for place, cell in simplest.items() if place in places]
    for name in ("subject", "case", "mode", "dtype") if not arguments.cell else ():
        if not getattr(arguments, name):
            setattr(
                arguments,
                name,
                [getattr(cell, name) for cell in failed + witnesses or (cells if name == "subject" else [])],
            )
    needed = {option for cell in failed + witnesses for option in cell.options}
    arguments.cases = arguments.cases or [Path(o.removeprefix("--cases=")) for o in needed if o.startswith("--cases=")]
    arguments.use = arguments.use or [o.removeprefix("--use=") for o in needed if o.startswith("--use=")]
    return failed, witnesses
