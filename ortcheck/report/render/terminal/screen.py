"""Styled lines of text: how they are wrapped and printed."""

import sys
import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from ortcheck.report.render.words import printable
from ortcheck.results import Verdict

WIDTH = 80
HEIGHT = 28
COLOURS = {Verdict.PASS: "green", Verdict.FAULT: "red", Verdict.BROKEN: "red", Verdict.UNCHECKED: "yellow"}


class Line(NamedTuple):
    """Text, and its style on a terminal as Rich names it."""

    text: str
    style: str = ""


BLANK = Line("")


def wrap(text: str, *, indent: int = 0, style: str = "", max_lines: int = 4) -> list[Line]:
    """A paragraph of printable text. Long words stay whole, so that paths and names can be copied."""
    wrapper = textwrap.TextWrapper(
        width=WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent or 2),
        max_lines=max_lines,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(line, style) for line in wrapper.wrap(printable(text))]


def show(lines: Iterable[Line]) -> None:
    """Prints to standard output, in colour if that is a terminal."""
    if not sys.stdout.isatty():
        sys.stdout.write("".join(f"{_encodable(line.text)}\n" for line in lines))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for line in lines:
        console.print(Text(_encodable(line.text), line.style))


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
