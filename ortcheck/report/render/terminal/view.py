"""The terminal output of `ortcheck view`."""

from collections.abc import Iterator
from pathlib import Path

from ortcheck.report.render import words
from ortcheck.report.render.terminal.screen import Line


def viewing(model: Path, url: str, marked: int) -> Iterator[Line]:
    """Yield the lines that give Netron's address, and say how to find the `marked` nodes."""
    yield Line(words.printable(f"Netron shows {model} at {url}"), "bold")
    if marked:
        yield Line(f"Search there (Ctrl+F) for ortcheck to find {words.count(marked, 'marked node')}.")
    yield Line("Ctrl+C ends it.", "dim")
