"""The report on one screen, answer first."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ortcheck.render import words
from ortcheck.results import Fix, Report, Result

Line = tuple[str, str]
"""Text, and its style on a terminal."""

WIDTH = 80
_COLOURS = {"pass": "bold green", "fault": "bold red", "broken": "bold red", "unchecked": "bold yellow"}
_MOST_FINDINGS = 3


def show(report: Report, folder: Path | None) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    found = [
        (text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in lines(report, folder)
    ]
    if not sys.stdout.isatty():
        print(*(text for text, _ in found), sep="\n")
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for text, style in found:
        console.print(Text(text, style))


def lines(report: Report, folder: Path | None) -> Iterator[Line]:
    for result in report.results:
        yield from _result(result, folder)
    if folder:
        yield from _wrap(f"Details: {folder / 'report.json'}")


def _wrap(text: str, indent: int = 0, style: str = "", most: int = 4) -> Iterator[Line]:
    """Long words stay whole, so that paths and names can be copied."""
    margin = " " * indent
    wrapper = textwrap.TextWrapper(WIDTH, margin, margin + "  " * (not indent), max_lines=most, placeholder=" ...")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return ((line, style) for line in wrapper.wrap(words.printable(text)))


def _result(result: Result, folder: Path | None) -> Iterator[Line]:
    provider = result.runtime.provider.removesuffix("ExecutionProvider")
    yield from _wrap(f"{result.verdict.upper()}  {result.model}", style=_COLOURS[result.verdict])
    yield from _wrap(f"onnxruntime {result.runtime.version}, {provider}, {words.tested(result.coverage)}", 2)
    yield from _wrap("   ".join(f"{level} {words.STATES[state]}" for level, state in result.levels.items()), 2)
    if result.reason:
        yield from _wrap(result.reason[0].upper() + result.reason[1:], 2, most=9)
    if result.verdict == "pass":
        fired = words.some(result.coverage.fired or result.coverage.fused, 6) or "no optimizer changed the graph"
        for text in (f"Fired: {fired}", *words.gaps(result.coverage)):
            yield from _wrap(text, 2, "dim")
    for tool in result.tools:
        kind = f" as {tool.arguments['model_type']}" if tool.arguments else ""
        yield from _wrap(f"{tool.name}{kind}: {'; '.join(words.fusion_lines(tool))}", 2, "dim", most=6)
    for finding in result.findings[:_MOST_FINDINGS]:
        is_error = finding.severity == "error"
        yield "", ""
        yield from _wrap("Warning: " * (not is_error) + words.headline(finding), style="red" if is_error else "yellow")
        for text in words.details(finding):
            yield from _wrap(text, 2, most=4 if is_error else 2)
    if more := result.findings[_MOST_FINDINGS:]:
        yield from _wrap(f"And {words.count(len(more), 'more finding')}; --json shows all.")
    for fix in result.fixes if folder else ():
        yield "", ""
        yield from _fix(fix, folder or Path())
    for note in result.notes:
        yield from _wrap(f"Note: {note}", style="dim")


def _fix(fix: Fix, folder: Path) -> Iterator[Line]:
    which = "Ship either, both" if fix.model and fix.session else "Ship this,"
    which = f"In place of the {fix.tool} result, ship this," if fix.tool else which
    yield from _wrap(f"{which} verified on {words.count(fix.new_samples, 'new sample')}:", style="bold")
    if fix.model:
        yield from _wrap(str(folder / fix.model), 2, "green")
        yield from _wrap("; ".join(filter(None, [words.some(fix.edits, 1), words.what_is_kept(fix, "model")])), 4)
    if fix.recipe:
        yield from _wrap("To make it again" + ", before the fences" * any("fence" in e for e in fix.edits) + ":", 2)
        yield from ((f"    {line}", "cyan") for line in fix.recipe.splitlines())
    if fix.session:
        yield from _wrap(str(folder / "session.json"), 2, "green")
        does = words.what_session_does(fix.session)
        yield from _wrap("; ".join(filter(None, [does, words.what_is_kept(fix, "session")])), 4)
