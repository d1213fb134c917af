"""One model on one runtime: the verdict, its cause, what to ship, and then what was tested."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortcheck.config.provider import short_name
from ortcheck.report.render import coverage, differences, tools, words
from ortcheck.report.render.terminal.screen import BLANK, COLOURS, WIDTH, Line, wrap
from ortcheck.results import Finding, Fix, Result, Severity, ToolRun, Verdict


@dataclass(frozen=True)
class Detail:
    """How much is shown. A report that does not fit the screen is laid out again with less."""

    max_findings: int
    max_lines: int
    """Of one paragraph."""
    max_models: int
    shows_recipes: bool = False
    shows_tool_steps: bool = False


def result_lines(result: Result, folder: Path | None, detail: Detail) -> Iterator[Line]:
    """All of one result. `folder` is where its files were written, if they were."""
    yield from wrap(f"{result.verdict.upper()}  {result.model}", style=f"bold {COLOURS[result.verdict]}")
    if result.verdict == Verdict.PASS:
        yield from wrap(f"{words.no_error(result, 'the samples tried')}.", indent=2)
    if result.reason:
        yield from wrap(words.capitalized(result.reason), indent=2, max_lines=9)
    errors_first = sorted(result.findings, key=lambda finding: finding.severity != Severity.ERROR)
    yield from finding_lines(errors_first, folder, detail)
    yield from fix_lines(result.fixes, folder, detail)
    for name in result.tested_files if folder else ():
        yield from wrap(f"The converted model that was tested: {Path(folder or '', name)}", indent=2, style="green")
    yield BLANK
    yield from _what_was_tested(result, detail)
    for note in result.notes:
        yield from wrap(f"Note: {note}", style="dim", max_lines=max(detail.max_lines, 2))


def finding_lines(findings: Sequence[Finding], folder: Path | None, detail: Detail) -> Iterator[Line]:
    """A paragraph for each of the first findings, and a count of the others."""
    for finding in findings[: detail.max_findings]:
        style = "red"
        max_lines = detail.max_lines
        if finding.severity == Severity.WARNING:
            style = "yellow"
            max_lines = min(max_lines, 2)
        yield BLANK
        yield from wrap(words.titled(finding), style=style)
        for text in words.details(finding):
            yield from wrap(text, indent=2, max_lines=max_lines)
        yield from _reproducer(finding, folder)
    if others := findings[detail.max_findings :]:
        yield from wrap(f"And {words.count(len(others), 'more finding')}; --json shows all.")


def fix_lines(fixes: Iterable[Fix], folder: Path | None, detail: Detail) -> Iterator[Line]:
    """The files to ship, with what each changes. Without a `folder` there are no files."""
    if folder is None:
        return
    for fix in fixes:
        yield BLANK
        yield from wrap(_fix_heading(fix), style="bold", max_lines=max(detail.max_lines, 3))
        if fix.model:
            path = str(folder / fix.model)
            if len(fix.proved_on) > 1:
                path += f" (proved on all {len(fix.proved_on)} runtimes)"
            yield from wrap(path, indent=2, style="green")
            yield from _change(words.edits(fix, 1), words.speed(fix, "model"))
        yield from _recipe(fix, detail)
        if fix.session:
            change = words.what_session_does(fix.session, fix.nodes_on_cpu)
            yield from wrap(str(folder / str(fix.session_file)), indent=2, style="green")
            yield from _change(change, words.speed(fix, "session"))


def _change(what: str, speed: str) -> Iterator[Line]:
    """A long description is cut, so the speed then gets a line of its own."""
    paragraphs = [what, speed] if speed and len(what) > WIDTH else [words.clauses(what, speed)]
    for text in paragraphs:
        yield from wrap(text, indent=4)


def _reproducer(finding: Finding, folder: Path | None) -> Iterator[Line]:
    if not (folder and finding.reproducer):
        return
    path = folder / finding.reproducer
    if finding.real_values:
        names = words.some(finding.real_values, 2)
        text = f"Do not publish {path}: this reproducer needs your real values of {names}."
        yield from wrap(text, indent=2, style="yellow")
    else:
        yield from wrap(f"A small model to file a bug with: {path}", indent=2, style="dim")


def _fix_heading(fix: Fix) -> str:
    verified = f"verified on {words.count(fix.new_samples, 'new sample')}"
    if fix.unfixed:
        return f"A partial fix, {verified}. {words.unfixed(fix)}"
    if fix.tool:
        return f"In place of the {fix.tool} result, ship this, {verified}:"
    if fix.model and fix.session:
        return f"Ship either, both {verified}:"
    return f"Ship this, {verified}:"


def _recipe(fix: Fix, detail: Detail) -> Iterator[Line]:
    """The code that runs a tool without its fault. Code cannot be wrapped, so it is shown whole or not at all."""
    if not fix.recipe:
        return
    code = [f"    {line}" for line in fix.recipe.splitlines()]
    if not detail.shows_recipes or max(map(len, code)) > WIDTH:
        yield Line("    The lines that make it again are in report.html, under In your code.")
        return
    if any("fence" in edit for edit in fix.edits):
        yield Line("  To make it again, before the fences:")
    else:
        yield Line("  To make it again:")
    for line in code:
        yield Line(line, "cyan")


def _what_was_tested(result: Result, detail: Detail) -> Iterator[Line]:
    runtime = f"onnxruntime {result.runtime.version} ({short_name(result.runtime.provider)})"
    if result.coverage.samples:
        yield from wrap(f"Tested on {runtime} with {words.tested(result.coverage)}:")
    else:
        yield from wrap(f"No sample ran on {runtime}.")
    if sizes := coverage.sizes(result.coverage):
        yield from wrap(f"Input sizes: {sizes}", indent=2, max_lines=2)
    if levels := _levels(result):
        yield from wrap(f"Optimization levels: {levels}", indent=2)
    if placement := coverage.placement(result):
        yield from wrap(placement, indent=2, max_lines=3)
    for text in differences.for_the_terminal(result):
        yield from wrap(text, indent=2, max_lines=2)
    if result.verdict == Verdict.PASS or result.coverage.patterns:
        yield from wrap(coverage.fused(result.coverage), indent=2)
    if result.verdict == Verdict.PASS:
        for text in coverage.missed(result)[: 2 * detail.max_findings]:
            yield from wrap(text, indent=4, style="dim", max_lines=detail.max_lines)
        for text in coverage.gaps(result.coverage):
            yield from wrap(text, indent=2)
    for tool in result.tools:
        yield from _tool(tool, result, detail)


def _levels(result: Result) -> str:
    states = words.level_states(result)
    if result.verdict == Verdict.UNCHECKED and set(states.values()) == {words.OK}:
        return "no error seen"  # a row of `ok` would read as a pass
    return ", ".join(f"{level} {words.STATES[state]}" for level, state in states.items())


def _tool(tool: ToolRun, result: Result, detail: Detail) -> Iterator[Line]:
    yield from wrap(tools.outcome(tool, result), indent=2, max_lines=4 if tool.float16 else 2)
    if not tool.is_named:
        return
    if detail.shows_tool_steps and result.coverage.samples:
        for text in tools.step_lines(tool):
            yield from wrap(text, indent=4, style="dim", max_lines=detail.max_lines)
    for text in tools.retyped(tool)[: detail.max_lines]:
        yield from wrap(text, indent=4, style="dim", max_lines=1)
