"""The Jinja2 environment that the three pages share."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from torchconform.reports import text
from torchconform.reports.analysis import command_lines, findings
from torchconform.reports.files import PAGE_FILE, write_atomically
from torchconform.reports.format.uses import USES

# Each outcome has a shape of its own, so that a page reads without colour.
SYMBOLS = {
    "pass": "✓",
    "wrong": "✕",
    "error": "!",
    "crash": "‼",
    "timeout": "T",
    "unsupported": "∅",
    "torch_limit": "L",
    "not_run": "-",
    "missing": "?",
    "flaky": "~",
    "works": "✓",
    "blocked": "∅",
    "broken": "✕",
}
MEANINGS = {
    "pass": "The rule held.",
    "wrong": "It ran, and broke the rule.",
    "error": "It raised.",
    "crash": "The process died.",
    "timeout": "The process hung.",
    "unsupported": "The subject refuses cleanly.",
    "torch_limit": "A control fails too, so the limit is PyTorch's.",
    "not_run": "A device or package is missing, or the rule does not apply.",
}


def write_page(folder: Path, template: str, **context: Any) -> Path:
    page = folder / PAGE_FILE
    write_atomically(page, render(template, **context))
    return page


def render(template: str, **context: Any) -> Iterator[str]:
    return _environment().get_template(template).generate(context)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        duration=text.duration,
        finding_title=findings.title,
        first_stage=findings.first_stage,
        headline=text.headline,
        listing=text.listing,
        number="{:,}".format,
        plural=text.plural,
        printable=text.printable,
        repro_command=command_lines.repro_command,
    )
    environment.globals.update(symbols=SYMBOLS, meanings=MEANINGS, use_meanings=USES)
    return environment
