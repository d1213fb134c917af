"""The terminal output for one model on one runtime: the verdict, its cause, the fix, and what was tested."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from ortcheck.config.provider import short_name
from ortcheck.report.render import coverage, differences, machines, states, tools, words
from ortcheck.report.render.terminal.screen import BLANK, COLOURS, WIDTH, Line, wrap
from ortcheck.results import Finding, Fix, Result, Severity, ToolRun, Verdict

_MAX_MISSED_REASONS = 4
_MAX_RETYPED_INPUTS = 3


class Extras(IntEnum):
    """The optional paragraphs to show. Each value includes those of the lower values."""

    NONE = 0
    MEASUREMENTS = 1
    """Input sizes, output differences and counts of fusions."""
    WARNING_BACKGROUND = 2
    """The explanations of warnings, and the reasons for missed fusions."""
    TOOL_STEPS = 3
    RECIPES = 4


@dataclass(frozen=True)
class Detail:
    """How much of a report is shown."""

    max_findings: int
    max_models: int
    extras: Extras


def result_lines(result: Result, folder: Path | None, detail: Detail) -> Iterator[Line]:
    """Yield the lines for one result. `folder` is where its files were written, or None."""
    yield from wrap(f"{result.verdict.upper()}  {result.model}", style=f"bold {COLOURS[result.verdict]}")
    if result.verdict == Verdict.PASS:
        yield from wrap(f"{words.no_error(result, 'the samples tried')}.", indent=2)
    if result.reason:
        yield from wrap(words.capitalized(result.reason), indent=2)
    errors_first = sorted(result.findings, key=lambda finding: finding.severity != Severity.ERROR)
    yield from finding_lines(errors_first, folder, detail)
    yield from fix_lines(result.fixes, folder, detail)
    for name in result.tested_files if folder else ():
        yield from wrap(f"The converted model that was tested: {Path(folder or '', name)}", indent=2, style="green")
    yield BLANK
    yield from _what_was_tested(result, detail)
    for note in result.notes:
        yield from wrap(f"Note: {note}", style="dim")


def finding_lines(findings: Sequence[Finding], folder: Path | None, detail: Detail) -> Iterator[Line]:
    """Yield a paragraph for each of the first findings, and a count of the others."""
    for finding in findings[: detail.max_findings]:
        is_error = finding.severity == Severity.ERROR
        yield BLANK
        yield from wrap(words.titled(finding), style="red" if is_error else "yellow")
        yield from wrap(words.symptom(finding), indent=2)
        if is_error or detail.extras >= Extras.WARNING_BACKGROUND:
            for text in words.background(finding):
                yield from wrap(text, indent=2)
        yield from _reproducer(finding, folder)
    if others := findings[detail.max_findings :]:
        yield from wrap(f"And {words.count(len(others), 'more finding')}; --json shows all.")


def fix_lines(fixes: Iterable[Fix], folder: Path | None, detail: Detail) -> Iterator[Line]:
    """Yield the path of each fix with what it changes. Yield nothing if no files were written (`folder` is None)."""
    if folder is None:
        return
    for fix in fixes:
        yield BLANK
        yield from wrap(_fix_heading(fix), style="bold")
        if fix.model:
            path = str(folder / fix.model)
            if len(fix.proved_on) > 1:
                path += f" (verified on all {len(fix.proved_on)} runtimes)"
            yield from wrap(path, indent=2, style="green")
            yield from wrap(words.clauses(words.edits(fix, 1), words.speed(fix, "model")), indent=4)
        yield from _recipe(fix, detail)
        if fix.session:
            change = words.what_session_does(fix.session, fix.nodes_on_cpu)
            yield from wrap(str(folder / str(fix.session_file)), indent=2, style="green")
            yield from wrap(words.clauses(change, words.speed(fix, "session")), indent=4)


def _reproducer(finding: Finding, folder: Path | None) -> Iterator[Line]:
    """Yield the path of a finding's reproducer, with a caution if it holds the user's real values."""
    if not (folder and finding.reproducer):
        return
    path = folder / finding.reproducer
    if finding.real_values:
        names = words.some(finding.real_values, 2)
        text = f"Do not publish {path}: this reproducer needs your real values of {names}."
        yield from wrap(text, indent=2, style="yellow")
    else:
        yield from wrap(f"Reproducer for a bug report: {path}", indent=2, style="dim")


def _fix_heading(fix: Fix) -> str:
    verified = f"verified on {words.count(fix.new_samples, 'new sample')}"
    if fix.unfixed:
        return f"A partial fix, {verified}. {words.unfixed(fix)}"
    if fix.tool:
        return f"Fix: use this instead of the output of {fix.tool} ({verified}):"
    if fix.model and fix.session:
        return f"Fix: ship either of these (both {verified}):"
    return f"Fix: ship this ({verified}):"


def _recipe(fix: Fix, detail: Detail) -> Iterator[Line]:
    """Yield the code that runs an offline tool without its faulty step.

    Code cannot be wrapped, so if it does not fit, a pointer to report.html takes its place.
    """
    if not fix.recipe:
        return
    code = [f"    {line}" for line in fix.recipe.splitlines()]
    if detail.extras < Extras.RECIPES or max(map(len, code)) > WIDTH:
        yield Line('    The code that recreates this file is in report.html, under "In your code".')
        return
    if fix.has_further_edits:
        yield Line("  This code recreates the file, except for the later edits:")
    else:
        yield Line("  This code recreates the file:")
    for line in code:
        yield Line(line, "cyan")


def _what_was_tested(result: Result, detail: Detail) -> Iterator[Line]:
    """Yield the runtime, the samples, and the state of each level and tool."""
    runtime = f"onnxruntime {result.runtime.version} ({short_name(result.runtime.provider)})"
    if result.coverage.samples:
        yield from wrap(f"Tested on {runtime} with {words.tested(result.coverage)}:")
    elif result.verdict == Verdict.UNCHECKED:
        yield from wrap(f"No sample could be judged on {runtime}.")
    else:
        yield from wrap(f"The original model ran none of the samples on {runtime}.")
    shows_measurements = detail.extras >= Extras.MEASUREMENTS
    if result.targets:
        yield from wrap(f"This machine: {machines.host(result.runtime)}", indent=2)
    sizes = coverage.sizes(result.coverage)
    if sizes and shows_measurements:
        yield from wrap(f"Input sizes: {sizes}", indent=2)
    if levels := _levels(result):
        is_converted = any(tool.float16 and tool.float16.was_converted for tool in result.tools)
        of_which = " of the float32 model" if is_converted else ""
        yield from wrap(f"Optimization levels{of_which}: {levels}", indent=2)
    yield from wrap(coverage.placement(result), indent=2)
    is_pass = result.verdict == Verdict.PASS
    if shows_measurements:
        for text in differences.for_the_terminal(result):
            yield from wrap(text, indent=2)
        if (is_pass and result.levels) or result.coverage.patterns:
            yield from wrap(coverage.fused(result.coverage), indent=2)
    if is_pass and detail.extras >= Extras.WARNING_BACKGROUND:
        for text in coverage.missed(result)[:_MAX_MISSED_REASONS]:
            yield from wrap(text, indent=4, style="dim")
    if is_pass:
        for text in coverage.gaps(result.coverage):
            yield from wrap(text, indent=2)
    for target in result.targets:
        yield from wrap(machines.outcome(target), indent=2)
    for tool in result.tools:
        yield from _tool(tool, result, detail)


def _levels(result: Result) -> str:
    """List the state of each optimization level, as `basic ok, extended WRONG`."""
    by_level = states.of_levels(result)
    if result.verdict == Verdict.UNCHECKED and set(by_level.values()) == {states.OK}:
        return "no error seen"  # a row of `ok` would read as a pass
    return ", ".join(f"{level} {states.LABELS[state]}" for level, state in by_level.items())


def _tool(tool: ToolRun, result: Result, detail: Detail) -> Iterator[Line]:
    """Yield the summary of an offline tool. A tool that the user asked for also gets its steps."""
    yield from wrap(tools.outcome(tool, result), indent=2)
    if not tool.is_named:
        return
    if detail.extras >= Extras.TOOL_STEPS and result.coverage.samples:
        for text in tools.step_lines(tool):
            yield from wrap(text, indent=4, style="dim")
    for text in tools.retyped(tool)[:_MAX_RETYPED_INPUTS]:
        yield from wrap(text, indent=4, style="dim")
