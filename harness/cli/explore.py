import argparse
import contextlib
import itertools
import sys
from typing import TYPE_CHECKING

from torchconform.engine.engine import Engine
from torchconform.plan import expectations
from torchconform.plan.catalog import DTYPES
from torchconform.plan.options import Isolation, add_expect, add_report, add_timeout, check_run_options
from torchconform.plan.selection import FILTERS, Selection
from torchconform.reports.errors import UsageError
from torchconform.session.ledger import Ledger

if TYPE_CHECKING:
    from torchconform.explore.search import Exploration

EAGER_EXAMPLES, COMPILED_EXAMPLES = 1000, 30
# How many programs are generated at a time, and so how often progress shows.
EAGER_BATCH, COMPILED_BATCH = 250, 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    texts = {
        "subject": FILTERS["subject"][1],
        "mode": "as for run (default: eager)",
        "dtype": "default: all three",
    }
    for name, text in texts.items():
        parser.add_argument(f"--{name}", action="append", default=[], metavar=FILTERS[name][0], help=text)
    parser.add_argument("--device", default="cpu", metavar="D", help="cpu or cuda (default: cpu)")
    examples = f"programs in each mode (default: {EAGER_EXAMPLES} in eager, {COMPILED_EXAMPLES} in the others)"
    parser.add_argument("--examples", type=int, metavar="N", help=examples)
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the same seed gives the same result")
    add_timeout(parser.add_argument)
    add_report(parser.add_argument)
    add_expect(parser.add_argument)
    parser.set_defaults(accept=False)


def main(arguments: argparse.Namespace) -> int:
    if arguments.examples is not None and not 1 <= arguments.examples <= 10**7:
        raise UsageError(f"--examples {arguments.examples} is not between 1 and 10000000")
    selection = Selection.of(
        subject=arguments.subject,
        mode=arguments.mode or ["eager"],
        dtype=arguments.dtype,
        device=[arguments.device],
    )
    known = expectations.parse(check_run_options(arguments), arguments.expect)
    ledger = Ledger()
    with contextlib.closing(Engine(selection, Isolation.from_options(arguments))) as engine:
        ledger.describe_run(*engine.about_the_run())
        # Generating programs needs torch, which only now is known to import.
        from torchconform.explore.search import Exploration

        pairs = itertools.product(selection.subjects, selection.modes)
        searches = [Exploration(engine, subject, mode, arguments.device, arguments.seed) for subject, mode in pairs]
        for search in searches:
            is_layer = engine.offer().subjects[search.cell.subject].is_layer
            if (
                obstacle := engine.setup.obstacle(search.cell)
                or "programs need a weight, and it is a whole layer" * is_layer
            ):
                raise UsageError(f"cannot explore {search.cell.subject}: {obstacle}")
        try:
            for search in searches:
                _run(search, arguments.examples, list(selection.dtypes or DTYPES))
        except BaseException:
            ledger.results.problems.append("The search was interrupted.")
            raise
        finally:
            for cell in (cell for search in searches for cell in search.results()):
                # A search need not meet a defect again, so no entry is ever stale here.
                if cell.failed:
                    expectations.mark(cell, known, ledger.results.environment["torch"])
                ledger.add(cell)
            if ledger:
                ledger.finish(arguments.report)
                print(ledger.closing_words)
    return int(not ledger.results.ok)


def _run(search: Exploration, examples: int | None, dtypes: list[str]) -> None:
    eager = search.cell.mode == "eager"
    examples = examples or (EAGER_EXAMPLES if eager else COMPILED_EXAMPLES)
    while search.tried < examples:
        search.advance(min(examples - search.tried, EAGER_BATCH if eager else COMPILED_BATCH), dtypes)
        progress = f"{search.tried} of {examples} programs, {len(search.findings)} failures"
        print(f"{search.cell.subject}, {search.cell.mode}: {progress}", file=sys.stderr)
