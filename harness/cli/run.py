import argparse
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor, as_completed

from torchconform.engine.engine import Engine
from torchconform.engine.pool import cores
from torchconform.plan import expectations
from torchconform.plan.options import Isolation, add_own_cases, add_run_options, all_case_files, check_run_options
from torchconform.plan.planning import Plan
from torchconform.plan.selection import Selection
from torchconform.reports.format.results import CellResult
from torchconform.session.ledger import Ledger

_MARKS_PER_LINE = 72


def workers(text: str) -> str:
    if not re.fullmatch(r"auto|\d{1,3}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of workers, or auto")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser.add_argument)
    add_own_cases(parser.add_argument)
    parser.add_argument("-n", type=workers, metavar="N", help="cells to run at once (default: one for each core)")


def main(arguments: argparse.Namespace) -> int:
    selection = Selection.from_options(arguments)
    known = expectations.parse(check_run_options(arguments), arguments.expect)
    files, ledger, total = all_case_files(arguments.cases), Ledger(selection.shard), 0
    threads = ThreadPoolExecutor(cores() if arguments.n in (None, "auto") else max(1, int(arguments.n)))
    try:
        with contextlib.closing(Engine(selection, Isolation.from_options(arguments))) as engine:
            plan = Plan.of(selection, engine, files)
            ledger.describe_run(*engine.about_the_run())
            ledger.results.selection = plan.digest
            pending = [threads.submit(engine.judge, cell, plan.cells[cell]) for cell in plan.this_shard()]
            total = len(pending)
            for done in as_completed(pending):
                expectations.mark(result := done.result(), known, ledger.results.environment["torch"])
                ledger.add(result)
                _show_progress(result, len(ledger), total)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        # After Ctrl-C or an error too, the cells that finished are kept.
        if ledger:
            try:
                ledger.finish(arguments.report, total - len(ledger), arguments.expect if arguments.accept else None)
            finally:
                print(f"\n{ledger.closing_words}")
    return int(not ledger.results.ok)


def _show_progress(result: CellResult, done: int, total: int) -> None:
    """The marks are pytest's."""
    mark = "F" if result.unexpected else "x" if result.failed else "." if result.outcome == "pass" else "s"
    end = f" [{done * 100 // total:3}%]\n" if done % _MARKS_PER_LINE == 0 or done == total else ""
    print(mark, end=end, flush=True)
