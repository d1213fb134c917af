"""Wrap and print styled lines of text."""

import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ortcheck.report.render.words import printable
from ortcheck.results import Verdict

WIDTH = 80
HEIGHT = 28
_MAX_PARAGRAPH_LINES = 12  # only quoted text, such as a huge error message of the runtime, gets this long
COLOURS = {Verdict.PASS: "green", Verdict.FAULT: "red", Verdict.BROKEN: "red", Verdict.UNCHECKED: "yellow"}


class Line(NamedTuple):
    """One line of text, with its Rich style."""

    text: str
    style: str = ""
    is_continuation: bool = False
    """True if the line continues the paragraph of the line before."""


BLANK = Line("")


def wrap(text: str, *, indent: int = 0, style: str = "") -> list[Line]:
    """Wrap text into a paragraph. Long words stay whole, so that paths and names can be copied."""
    wrapper = textwrap.TextWrapper(
        width=WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent or 2),
        max_lines=_MAX_PARAGRAPH_LINES,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [Line(line, style, number > 0) for number, line in enumerate(wrapper.wrap(printable(text)))]


def columns(rows: Sequence[tuple[Sequence[str], str]]) -> list[Line]:
    """Align rows of cells in columns. Each row comes with its style."""
    texts = [list(map(printable, cells)) for cells, _ in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    gap = "  " if sum(widths) + 2 * len(widths) <= WIDTH else " "
    lines = []
    for cells, (_, style) in zip(texts, rows, strict=True):
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        lines.append(Line(f"  {gap.join(padded)}".rstrip(), style))
    return lines


def show(lines: Iterable[Line]) -> None:
    """Print lines to standard output, in colour if it is a terminal."""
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
