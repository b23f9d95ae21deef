"""The options that `bisect` and `nightly` share."""

import argparse

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchconform.plan.options import add_own_cases, add_timeout


def package(text: str) -> str:
    return canonicalize_name(text, validate=True)


def requirement(text: str) -> str:
    parsed = Requirement(text)
    if canonicalize_name(parsed.name) in ("torch", "torchconform"):
        raise argparse.ArgumentTypeError(f"it cannot replace {parsed.name}")
    return str(parsed)


def add_candidate_options(parser: argparse.ArgumentParser, index_help: str) -> None:
    parser.add_argument(
        "--package", type=package, metavar="NAME", help="try builds of this package, with torch held still"
    )
    parser.add_argument("--index-url", metavar="URL", help=index_help)
    parser.add_argument(
        "--with",
        dest="extras",
        type=requirement,
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="also install this beside each build",
    )
    add_own_cases(parser.add_argument)
    add_timeout(parser.add_argument)


def case_options(arguments: argparse.Namespace) -> list[str]:
    """What decides a cell's verdict, besides its id."""
    return [*(f"--cases={path}" for path in arguments.cases), *(f"--use={use}" for use in arguments.use)]


def cell_options(arguments: argparse.Namespace) -> list[str]:
    """What `run` needs, besides a cell's id, to run that cell."""
    return [*case_options(arguments), f"--timeout={arguments.cell_timeout}"]
