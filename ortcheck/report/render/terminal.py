"""The report on one screen, answer first."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import median

from ortcheck.report.render import words
from ortcheck.results import SESSION, Finding, Fix, Level, Report, Result, ToolRun, Tuning

Line = tuple[str, str]
"""Text, and its style on a terminal."""

WIDTH, HEIGHT = 80, 28
_COLOURS = {"pass": "bold green", "fault": "bold red", "broken": "bold red", "unchecked": "bold yellow"}


@dataclass(frozen=True)
class Room:
    """How much of each kind is shown."""

    findings: int
    lines: int
    """For one paragraph."""
    models: int
    has_recipes: bool = False
    has_fusion_list: bool = False


_ROOMS = (
    Room(3, 4, HEIGHT, has_recipes=True, has_fusion_list=True),
    Room(3, 2, 20, has_fusion_list=True),
    Room(3, 2, 12),
    Room(2, 1, 8),
    Room(1, 1, 4),
)


def show(lines: Iterable[Line]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    found = [(text.encode(encoding, "backslashreplace").decode(encoding), style) for text, style in lines]
    if not sys.stdout.isatty():
        sys.stdout.write("".join(f"{text}\n" for text, _ in found))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(soft_wrap=True)
    for text, style in found:
        console.print(Text(text, style))


def lines(report: Report, folder: Path | None) -> list[Line]:
    """As much as fits the screen. `folder` is where the results were written."""
    for room in _ROOMS:
        if len(found := list(_report(report, folder, room))) <= HEIGHT:
            return found
    return [*found[: HEIGHT - 2], ("...", "dim"), *_where(folder, is_cut=True)]


def _report(report: Report, folder: Path | None, room: Room) -> Iterator[Line]:
    if len(report.results) == 1 and not report.errors:
        yield from _result(report.results[0], folder, room)
    elif len({result.model for result in report.results}) == 1:
        yield from _matrix(report.results, folder, room)
    else:
        yield from _summary(report.results, room)
    for refusal in report.errors[: room.models]:
        yield from _wrap(f"REFUSED    {refusal.message}", style="red", most=room.lines + 1)
    for note in report.notes[: room.models]:
        yield from _wrap(note, style="bold", most=2 * room.lines + 2)
    if len(report.results) + len(report.errors) > 1:
        yield from _wrap(words.tally(report), style="bold")
    yield from _where(folder, is_cut=room is not _ROOMS[0])


def _where(folder: Path | None, *, is_cut: bool) -> Iterator[Line]:
    if folder:
        yield words.printable(f"Details: {folder / 'report.html'}"), ""
    elif is_cut:
        yield "--out DIR writes the whole report.", "dim"


def viewing(model: Path, url: str, marked: int) -> Iterator[Line]:
    yield words.printable(f"Netron shows {model} at {url}"), "bold"
    if marked:
        yield f"Search there (Ctrl+F) for ortcheck to find {words.count(marked, 'marked node')}.", ""
    yield "Ctrl+C ends it.", "dim"


def tuning(tuned: Tuning, folder: Path) -> Iterator[Line]:
    start, chosen = tuned.candidates[0], next(candidate for candidate in tuned.candidates if candidate.is_chosen)
    gain = median(start.milliseconds) / median(chosen.milliseconds)
    verdict = (
        "no change is faster beyond the noise" if chosen is start else f"{gain:.2f} times as fast with {chosen.name}"
    )
    yield from _wrap(f"TUNED  {tuned.model}: {verdict}", style="bold green")
    yield from _wrap(f"onnxruntime {tuned.runtime.version}, timed on {tuned.sample}", 2)
    if tuned.culprits:
        yield from _wrap(f"Default options are wrong, so all of these avoid {', '.join(tuned.culprits)}.", 2, "red")
    yield "", ""
    yield f"  {'ms':>7} {'spread':>6}  {'error':>7}  options", "dim"
    for candidate in tuned.candidates:
        times, error = candidate.milliseconds, "" if candidate.error is None else f"{candidate.error:.1g}"
        timing = f"{median(times):7.3g} {(max(times) - min(times)) / median(times):6.0%}" if times else " " * 14
        state = "" if candidate.state == "right" else f" ({candidate.state})"
        yield (
            f"{'>' if candidate is chosen else ' '} {timing}  {error:>7}  {candidate.name}{state}",
            "bold" * (candidate is chosen),
        )
    yield "", ""
    yield from _wrap(f"Wrote {folder / SESSION}; {folder / 'tuning.json'} has it as code in five languages.")


def _summary(results: Sequence[Result], room: Room) -> Iterator[Line]:
    """Where not all fit, the worst."""
    several = len({result.runtime for result in results}) > 1
    worst = sorted(results, key=lambda result: words.VERDICTS.index(result.verdict))
    for result in worst[: room.models] if worst[room.models :] else results:
        runtime = f" on {result.runtime.version}" * several
        yield words.printable(f"{result.verdict.upper():10} {result.model}{runtime}"), _COLOURS[result.verdict]
        errors = [words.headline(finding) for finding in result.findings if finding.severity == "error"]
        text = words.some(errors, 1) or result.reason or words.some(map(words.titled, result.findings), 1)
        yield from _wrap(text, 11, most=room.lines if errors or result.reason else 1)
    if more := worst[room.models :]:
        yield f"And {len(more)} more.", "dim"


def _matrix(results: Sequence[Result], folder: Path | None, room: Room) -> Iterator[Line]:
    """One model: releases by levels, then each distinct finding and fix once."""
    levels = [level for level in Level if any(level in result.levels for result in results)]
    yield from _wrap(results[0].model, style="bold")
    yield "  " + "".join(f"{title:11}" for title in ("runtime", "verdict", *levels)).rstrip(), "dim"

    def row(result: Result) -> list[str]:
        return [result.verdict, *(words.STATES.get(result.levels.get(level, ""), "-") for level in levels)]

    for cells, group in groupby(results, row) if len(results) > 8 else ((row(r), iter([r])) for r in results):
        first, *rest = group
        for version in (first.runtime.version, *(f"..{result.runtime.version}" for result in rest[-1:])):
            text = "".join(f"{cell:11}" for cell in (words.printable(version), *cells)).rstrip()
            yield f"  {text}", _COLOURS[first.verdict].removeprefix("bold ")
    findings = {words.headline(finding): finding for result in results for finding in result.findings}
    yield from _findings(sorted(findings.values(), key=lambda finding: finding.severity), room)
    for reason in list(dict.fromkeys(f"{r.runtime.version}: {r.reason}" for r in results if r.reason))[:2]:
        yield from _wrap(reason, most=room.lines)
    fixes = {fix.tool: fix for result in results for fix in result.fixes}
    for fix in fixes.values() if folder else ():
        yield from _fix(fix, folder or Path(), room)


def _findings(findings: Sequence[Finding], room: Room) -> Iterator[Line]:
    for finding in findings[: room.findings]:
        is_error = finding.severity == "error"
        yield "", ""
        yield from _wrap(words.titled(finding), style="red" if is_error else "yellow")
        for text in words.details(finding):
            yield from _wrap(text, 2, most=room.lines if is_error else min(room.lines, 2))
    if more := findings[room.findings :]:
        yield from _wrap(f"And {words.count(len(more), 'more finding')}; --json shows all.")


def _wrap(text: str, indent: int = 0, style: str = "", most: int = 4) -> Iterator[Line]:
    """Long words stay whole, so that paths and names can be copied."""
    margin = " " * indent
    wrapper = textwrap.TextWrapper(WIDTH, margin, margin + "  " * (not indent), max_lines=most, placeholder=" ...")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return ((line, style) for line in wrapper.wrap(words.printable(text)))


def _result(result: Result, folder: Path | None, room: Room) -> Iterator[Line]:
    provider = result.runtime.provider.removesuffix("ExecutionProvider")
    yield from _wrap(f"{result.verdict.upper()}  {result.model}", style=_COLOURS[result.verdict])
    yield from _wrap(f"onnxruntime {result.runtime.version}, {provider}, {words.tested(result.coverage)}", 2)
    yield from _wrap("   ".join(f"{level} {words.STATES[state]}" for level, state in result.levels.items()), 2)
    if result.reason:
        yield from _wrap(result.reason[0].upper() + result.reason[1:], 2, most=9)
    if result.verdict == "pass":
        fired = words.some(result.coverage.fired or result.coverage.fused, 6)
        for text in (f"Fired: {fired}" if fired else "No level changed the graph.", *words.gaps(result.coverage)):
            yield from _wrap(text, 2, "dim")
    for tool in result.tools:
        yield from _tool(tool, room)
    yield from _findings(result.findings, room)
    for fix in result.fixes if folder else ():
        yield from _fix(fix, folder or Path(), room)
    for note in result.notes:
        yield from _wrap(f"Note: {note}", style="dim", most=max(room.lines, 2))


def _tool(tool: ToolRun, room: Room) -> Iterator[Line]:
    if tool.is_named and room.has_fusion_list:
        yield from _wrap(f"{words.tool_title(tool)}:", 2)
        for text in words.fusion_lines(tool):
            yield from _wrap(text, 4, "dim", most=room.lines)
    else:
        fired = [fusion for fusion in words.listed_fusions(tool) if fusion.state != "not fired"]
        parts = [f"{f.name} {words.FUSION_STATES[f.state]}" for f in fired if f.state in ("wrong", "warning")]
        right = sum(fusion.state == "right" for fusion in fired)
        parts += [f"{words.count(len(fired), 'step')} fired, {right} right" if fired else "no fusion fired"]
        yield from _wrap(f"{words.tool_title(tool)}: {'; '.join(parts)}", 2, "dim", most=2)
    for text in words.retyped(tool)[: room.lines] if tool.is_named else ():
        yield from _wrap(text, 4, "dim", most=1)


def _fix(fix: Fix, folder: Path, room: Room) -> Iterator[Line]:
    yield "", ""
    which = "Ship either, both" if fix.model and fix.session else "Ship this,"
    which = f"In place of the {fix.tool} result, ship this," if fix.tool else which
    yield from _wrap(f"{which} verified on {words.count(fix.new_samples, 'new sample')}:", style="bold")
    if fix.model:
        everywhere = f" (proved on all {len(fix.proved_on)} runtimes)" * (len(fix.proved_on) > 1)
        yield from _wrap(f"{folder / fix.model}{everywhere}", 2, "green")
        yield from _wrap("; ".join(filter(None, [words.some(fix.edits, 1), words.what_is_kept(fix, "model")])), 4)
    if fix.recipe and not (room.has_recipes and max(map(len, fix.recipe.splitlines())) + 4 <= WIDTH):
        yield "    The report has the lines that make it again.", ""
    elif fix.recipe:
        yield from _wrap("To make it again" + ", before the fences" * any("fence" in e for e in fix.edits) + ":", 2)
        yield from ((f"    {line}", "cyan") for line in fix.recipe.splitlines())
    if fix.session:
        yield from _wrap(str(folder / str(fix.session_file)), 2, "green")
        does = words.what_session_does(fix.session)
        yield from _wrap("; ".join(filter(None, [does, words.what_is_kept(fix, "session")])), 4)
