"""Small pieces of wording, and making other people's text safe to show."""

import os
import re
from collections.abc import Iterable

# What a terminal would act on or could not encode: control codes, direction overrides, lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(
    r"\b0x[0-9a-f]+"
    r"|\b(?:s|u|zu?f)\d+\b"  # PyTorch's symbols
    r"|(?<![A-Za-z\d])-?(?:\d+(?:x\d+)+|\d(?:[\d.,]|e[+-])*(?<![.,])|(?:nan|inf)\b)"
)


def mask_numbers(text: str, mask: str = "N") -> str:
    """The text without the sizes, errors and addresses that differ between two sightings of one defect."""
    return _NUMBER.sub(mask, text)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int = 300) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= limit else line[: limit - 3] + "...")


def headline(text: str) -> str:
    return one_line(text.strip().partition("\n")[0])


def short_location(file: str, line: object) -> str:
    """A place in the code, without the part of the path that differs between machines."""
    installed = file.partition(f"site-packages{os.sep}")[2]
    if os.path.dirname(file) == os.getcwd():
        return f"{os.path.basename(file)}:{line}"
    return f"{installed or os.sep.join(file.split(os.sep)[-2:])}:{line}"


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def listing(names: Iterable[str], limit: int = 8) -> str:
    """The distinct names in order, with those past the limit counted."""
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - limit
    return ", ".join(distinct[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s"


def markdown_code(text: str) -> str:
    """A code span: the one place where GitHub acts on no markup, link or @mention."""
    line = one_line(text)
    ticks = _longer_than_any_backticks(line)
    return f"{ticks} {line} {ticks}" if "`" in line or not line else f"`{line}`"


def markdown_block(text: str) -> str:
    fence = _longer_than_any_backticks(text).ljust(3, "`")
    return f"{fence}\n{printable(text)}\n{fence}"


def _longer_than_any_backticks(text: str) -> str:
    return max(re.findall("`+", text), key=len, default="") + "`"
