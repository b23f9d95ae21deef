import argparse
from pathlib import Path

from torchconform.bisect.builds import with_missing_packages
from torchconform.bisect.options import add_candidate_options, cell_options
from torchconform.builds.index import NIGHTLY_INDEX_VARIABLE, choose_index
from torchconform.cli.run import workers
from torchconform.nightly import Night
from torchconform.plan.options import add_expect, add_report, all_case_files, check_run_options
from torchconform.plan.selection import FILTERS, Selection


def count(text: str) -> int:
    if not 0 <= int(text) <= 100_000:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 100000")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, (metavar, text) in FILTERS.items():
        add(f"--{name}", action="append", default=[], metavar=metavar, help=text)
    add_candidate_options(parser, f"the index (default: ${NIGHTLY_INDEX_VARIABLE}, or PyTorch's nightly CPU index)")
    add("-n", type=workers, metavar="N", help="worker processes (default: one for each core)")
    add_expect(add)
    add(
        "--explore",
        type=count,
        default=100,
        metavar="N",
        help="generated programs per subject (default: 100)",
    )
    add(
        "--history",
        type=Path,
        default=Path("conformance-history"),
        metavar="DIR",
        help="where each night's results are kept (default: conformance-history)",
    )
    add_report(add)
    parser.set_defaults(shard="", accept=False)


def main(arguments: argparse.Namespace) -> int:
    subjects = Selection.from_options(arguments).subjects
    check_run_options(arguments)
    all_case_files(arguments.cases)
    package = arguments.package or "torch"
    options = cell_options(arguments)
    options += ["-n", arguments.n] if arguments.n else []
    options += [f"--expect={arguments.expect}"] if arguments.expect else []
    night = Night(
        package=package,
        index=choose_index(arguments.index_url, nightly=True),
        extras=with_missing_packages(arguments.extras, subjects, package),
        filters=[f"--{name}={value}" for name in FILTERS if name != "use" for value in getattr(arguments, name)],
        options=options,
        subjects=subjects,
        examples=arguments.explore,
        history=arguments.history,
        report=arguments.report,
    )
    return night.run()
