"""The terminal output of `ortcheck tune`."""

from collections.abc import Iterator
from pathlib import Path

from ortcheck.report.render import tuning as tuning_words
from ortcheck.report.render import words
from ortcheck.report.render.terminal.screen import BLANK, Line, wrap
from ortcheck.results import SESSION
from ortcheck.tuning_results import Tuning

_OPERATORS_SHOWN = 5
_NODES_SHOWN = 3


def tuning(tuned: Tuning, folder: Path) -> Iterator[Line]:
    """Yield the lines for a tuning: the gain, a table of candidates, the profile, and the files in `folder`."""
    colour = "green" if tuned.is_conclusive else "yellow"
    yield from wrap(f"TUNED  {tuned.model}: {tuning_words.gain(tuned)}", style=f"bold {colour}")
    yield from wrap(tuning_words.conditions(tuned), indent=2)
    if tuned.culprits:
        culprits = ", ".join(tuned.culprits)
        yield from wrap(
            f"Default options give wrong results, so every candidate disables {culprits}.", indent=2, style="red"
        )
    yield BLANK
    yield from _table(tuned)
    yield from wrap(tuning_words.about_errors(tuned), indent=2, style="dim")
    yield from _profile(tuned)
    yield from _rewrite(tuned, folder)
    yield BLANK
    yield from wrap(f"Wrote {folder / SESSION}; {folder / 'tuning.json'} has it as code in five languages.")
    for note in tuned.notes:
        yield from wrap(note, style="bold")
    if tuned.page:
        yield Line(words.printable(f"Details: {folder / tuned.page}"))


def _table(tuned: Tuning) -> Iterator[Line]:
    """Yield a row of figures for each candidate. A long name continues on the next lines."""
    rows = [list(tuning_words.COLUMNS), *(tuning_words.cells(tuned, candidate) for candidate in tuned.candidates)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *figures = (" ".join(map(str.rjust, row, widths)) for row in rows)
    yield Line(f"  {header}  options", "dim")
    for candidate, text in zip(tuned.candidates, figures, strict=True):
        name = candidate.name if candidate.state == "right" else f"{candidate.name} ({candidate.state})"
        marker, style = (">", "bold") if candidate.is_chosen else (" ", "")
        first, *rest = wrap(name, indent=len(header) + 4, style=style)
        yield Line(f"{marker} {text}  {first.text.lstrip()}", style)
        yield from rest


def _profile(tuned: Tuning) -> Iterator[Line]:
    if not tuned.operators:
        return
    operators = [f"{one.name} {tuning_words.share(tuned, one.milliseconds):.0f}%" for one in tuned.operators]
    nodes = [f"{one.name} {tuning_words.share(tuned, one.milliseconds):.0f}%" for one in tuned.slowest_nodes]
    yield BLANK
    yield from wrap(f"The time goes to {words.some(operators, _OPERATORS_SHOWN)}.")
    yield from wrap(f"The slowest nodes: {', '.join(nodes[:_NODES_SHOWN])}")


def _rewrite(tuned: Tuning, folder: Path) -> Iterator[Line]:
    if text := tuning_words.rewrite(tuned):
        yield BLANK
        yield from wrap(text)
    if tuned.rewrite and tuned.rewrite.model:
        yield from wrap(f"{folder / tuned.rewrite.model}, with {tuned.rewrite.session_file}", indent=2, style="green")
    if tuned.rewrite and tuned.rewrite.is_faster:
        for note in tuned.rewrite.notes:
            yield from wrap(note, indent=2, style="dim")
