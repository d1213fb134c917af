"""A whole report on one screen: one result in full, one model's runtimes as a table, or a line for each model."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ortcheck.report.render import choices, differences, words
from ortcheck.report.render.terminal.result import Detail, finding_lines, fix_lines, result_lines
from ortcheck.report.render.terminal.screen import BLANK, COLOURS, HEIGHT, WIDTH, Line, wrap
from ortcheck.results import Finding, Fix, Level, Report, Result

_FULL_DETAIL = Detail(max_findings=3, max_lines=4, max_models=HEIGHT, shows_recipes=True, shows_tool_steps=True)
_DETAILS = (
    _FULL_DETAIL,
    Detail(max_findings=3, max_lines=2, max_models=20, shows_tool_steps=True),
    Detail(max_findings=3, max_lines=2, max_models=12),
    Detail(max_findings=2, max_lines=1, max_models=8),
    Detail(max_findings=1, max_lines=1, max_models=4),
)
_COLUMN_WIDTH = 11
_MAX_ROWS = 8


def lines(report: Report, folder: Path | None) -> list[Line]:
    """As much of the report as fits the screen. `folder` is where the results were written."""
    for detail in _DETAILS:
        screen = list(_report(report, folder, detail))
        if len(screen) <= HEIGHT:
            return screen
    return [*screen[: HEIGHT - 2], Line("...", "dim"), *_where_to_read_on(folder, is_cut=True)]


def _report(report: Report, folder: Path | None, detail: Detail) -> Iterator[Line]:
    models = {result.model for result in report.results}
    if len(report.results) == 1 and not report.errors:
        yield from result_lines(report.results[0], folder, detail)
    elif len(models) == 1:
        yield from _one_model(report.results, folder, detail)
    else:
        yield from _many_models(report.results, detail)
        yield from _choices(report.results, detail)
    for refusal in report.errors[: detail.max_models]:
        yield from wrap(f"REFUSED    {refusal.message}", style="red", max_lines=detail.max_lines + 1)
    for note in report.notes[: detail.max_models]:
        yield from wrap(note, style="bold", max_lines=2 * detail.max_lines + 2)
    if len(report.results) + len(report.errors) > 1:
        yield from wrap(words.tally(report), style="bold")
    yield from _where_to_read_on(folder, is_cut=detail != _FULL_DETAIL)


def _where_to_read_on(folder: Path | None, *, is_cut: bool) -> Iterator[Line]:
    if folder:
        yield Line(words.printable(f"Details: {folder / 'report.html'}"))
    elif is_cut:
        yield Line("--out DIR writes the whole report.", "dim")


def _many_models(results: Sequence[Result], detail: Detail) -> Iterator[Line]:
    """Each verdict with its cause. Where not all fit, the worst."""
    has_several_runtimes = len({result.runtime for result in results}) > 1
    shown = results
    if len(results) > detail.max_models:
        shown = sorted(results, key=words.rank)[: detail.max_models]
    for result in shown:
        heading = f"{result.verdict.upper():{_COLUMN_WIDTH}}{result.model}"
        if has_several_runtimes:
            heading += f" on {result.runtime.version}"
        yield Line(words.printable(heading), f"bold {COLOURS[result.verdict]}")
        if cause := words.cause(result):
            if others := words.errors(result)[1:]:
                cause += f" and {len(others)} more"
            yield from wrap(cause, indent=_COLUMN_WIDTH, max_lines=detail.max_lines)
        else:
            warnings = [words.titled(finding) for finding in result.findings]
            yield from wrap(words.some(warnings, 1), indent=_COLUMN_WIDTH, max_lines=1)
    if len(shown) < len(results):
        yield Line(f"And {len(results) - len(shown)} more.", "dim")


def _choices(results: Sequence[Result], detail: Detail) -> Iterator[Line]:
    """The table of several conversions of one model. A long name gives way to the figures."""
    table = choices.table(results)[: detail.max_models + 1]
    if not table:
        return
    widths = [max(len(row[column]) for row in table) for column in range(1, len(table[0]))]
    room = WIDTH - sum(widths) - 2 * len(widths)
    names = [words.printable(row[0]) for row in table]
    names = [name if len(name) <= room else f"...{name[3 - room :]}" for name in names]
    yield BLANK
    for name, row in zip(names, table, strict=True):
        cells = (cell.rjust(width) for cell, width in zip(row[1:], widths, strict=True))
        yield Line("  ".join([name.ljust(max(map(len, names))), *cells]), "dim" if row is table[0] else "")
    yield BLANK


def _one_model(results: Sequence[Result], folder: Path | None, detail: Detail) -> Iterator[Line]:
    """A table of releases by levels, then each distinct finding and fix once."""
    yield from wrap(results[0].model, style="bold")
    yield from _table(results)

    findings: dict[str, Finding] = {}
    fixes: dict[tuple[str | None, tuple[str, ...]], Fix] = {}
    reasons: list[str] = []
    for result in results:
        findings.update({words.headline(finding): finding for finding in result.findings})
        fixes.update({(fix.tool, tuple(fix.unfixed)): fix for fix in result.fixes})
        reason = f"{result.runtime.version}: {result.reason}"
        if result.reason and reason not in reasons:
            reasons.append(reason)

    errors_first = sorted(findings.values(), key=lambda finding: finding.severity)
    yield from finding_lines(errors_first, folder, detail)
    for reason in reasons[:2]:
        yield from wrap(reason, max_lines=detail.max_lines)
    yield from fix_lines(fixes.values(), folder, detail)


def _table(results: Sequence[Result]) -> Iterator[Line]:
    levels = words.levels_of(results)
    is_timed = any(result.milliseconds for result in results)
    yield _row(["runtime", "verdict", *levels, *(differences.UPGRADE_COLUMNS if is_timed else ())], "dim")
    if len(results) > _MAX_ROWS:  # a stretch of releases that behave alike shows only its ends
        stretches = [list(alike) for _, alike in groupby(results, lambda result: _cells(result, levels))]
    else:
        stretches = [[result] for result in results]
    for stretch in stretches:
        for dots, result in zip(("", ".."), (*stretch[:1], *stretch[1:][-1:]), strict=False):
            upgrade = differences.upgrade_cells(result) if is_timed else []
            yield _row([dots + result.runtime.version, *_cells(result, levels), *upgrade], COLOURS[result.verdict])
    if is_timed:
        yield Line("  change: of the outputs from the release before, as a share of their peak", "dim")


def _cells(result: Result, levels: Sequence[Level]) -> list[str]:
    return [result.verdict, *words.level_cells(result, levels, missing="-")]


def _row(cells: Sequence[str], style: str) -> Line:
    width = min(_COLUMN_WIDTH, (WIDTH - 2) // len(cells))
    text = "".join(f"{words.printable(cell)} ".ljust(width) for cell in cells)
    return Line(f"  {text.rstrip()}", style)
