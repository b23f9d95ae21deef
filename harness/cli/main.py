"""The `torchconform` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from torchconform.reports.errors import UsageError
from torchconform.session.signals import Terminated, sigterm_interrupts

COMMANDS = {
    "run": "run the matrix and write a report",
    "list": "print the ids of the selected cells, or the subjects, topics or uses",
    "repro": "print a standalone script for one cell",
    "debug": "run one cell in this process, where print, breakpoint() and pdb work",
    "explore": "search for faults with generated programs",
    "report": "render results, merging the shards of one run",
    "diff": "compare two runs",
    "history": "show many runs on one page",
    "bisect": "find the build, commit or compiler stage that changed a cell",
    "nightly": "run the matrix on the newest PyTorch nightly and compare it with the run before",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(prog="torchconform", description="Conformance tests for PyTorch tensor subclasses.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that none pays for the libraries of another.
        if name in argv[:1]:
            command = importlib.import_module(f"torchconform.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(main=command.main)
    try:
        arguments = parser.parse_args(argv)
        with sigterm_interrupts():
            return int(arguments.main(arguments))
    except UsageError as error:
        print(f"torchconform: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Terminated:
        return 143
    except KeyboardInterrupt:
        return 130
