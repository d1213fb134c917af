"""Fit a whole report on one screen: one result in full, a table of runtimes, or a line for each model.

A report that is too long is laid out again with fewer paragraphs. No paragraph is cut to save room.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ortcheck.report.render import choices, differences, states, words
from ortcheck.report.render.terminal.result import Detail, Extras, finding_lines, fix_lines, result_lines
from ortcheck.report.render.terminal.screen import BLANK, COLOURS, HEIGHT, WIDTH, Line, columns, wrap
from ortcheck.results import Finding, Fix, Report, Result

_FULL_DETAIL = Detail(max_findings=3, max_models=HEIGHT, extras=Extras.RECIPES)
# Tried in this order, until the report fits the screen.
_DETAILS = (
    _FULL_DETAIL,
    Detail(max_findings=3, max_models=20, extras=Extras.TOOL_STEPS),
    Detail(max_findings=3, max_models=12, extras=Extras.WARNING_BACKGROUND),
    Detail(max_findings=3, max_models=10, extras=Extras.MEASUREMENTS),
    Detail(max_findings=2, max_models=8, extras=Extras.MEASUREMENTS),
    Detail(max_findings=2, max_models=6, extras=Extras.NONE),
    Detail(max_findings=1, max_models=4, extras=Extras.MEASUREMENTS),
    Detail(max_findings=1, max_models=3, extras=Extras.NONE),
)
_COLUMN_WIDTH = 11
_MAX_ROWS = 8


def lines(report: Report, folder: Path | None) -> list[Line]:
    """Return as much of the report as fits the screen. `folder` is where the results were written, if anywhere."""
    for detail in _DETAILS:
        screen = list(_report(report, folder, detail))
        if len(screen) <= HEIGHT:
            return screen
    end = HEIGHT - 2
    while screen[end].is_continuation:  # drop a paragraph whole, rather than cut it
        end -= 1
    return [*screen[:end], Line("...", "dim"), *_where_to_read_on(folder, is_cut=True)]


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
        yield from wrap(f"REFUSED    {refusal.message}", style="red")
    for note in report.notes[: detail.max_models]:
        yield from wrap(note, style="bold")
    if len(report.results) + len(report.errors) > 1:
        yield from wrap(words.tally(report), style="bold")
    yield from _where_to_read_on(folder, is_cut=detail != _FULL_DETAIL)


def _where_to_read_on(folder: Path | None, *, is_cut: bool) -> Iterator[Line]:
    if folder:
        yield Line(words.printable(f"Details: {folder / 'report.html'}"))
    elif is_cut:
        yield Line("--out DIR writes the whole report.", "dim")


def _many_models(results: Sequence[Result], detail: Detail) -> Iterator[Line]:
    """Yield the verdict and its cause for each result. If not all fit, show those with the worst verdicts."""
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
                cause += f" (and {words.count(len(others), 'more error')})"
            yield from wrap(cause, indent=_COLUMN_WIDTH)
        elif result.findings:
            warning = words.titled(result.findings[0])
            if others := result.findings[1:]:
                warning += f" (and {words.count(len(others), 'more warning')})"
            yield from wrap(warning, indent=_COLUMN_WIDTH)
    if len(shown) < len(results):
        yield Line(f"And {words.count(len(results) - len(shown), 'more result')}.", "dim")


def _choices(results: Sequence[Result], detail: Detail) -> Iterator[Line]:
    """Yield the table that compares several conversions of one model. Long names are shortened to fit."""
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
    """Yield one model's table of releases, then each distinct finding and fix once."""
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
        yield from wrap(reason)
    yield from fix_lines(fixes.values(), folder, detail)


def _table(results: Sequence[Result]) -> Iterator[Line]:
    """Yield a table with a row for each release and a column for each optimization level."""
    levels = states.level_columns(results)
    is_timed = any(result.milliseconds for result in results)

    def cells(result: Result) -> list[str]:
        return [result.verdict, *states.cells(result, levels, missing="-")]

    def row(result: Result, prefix: str = "") -> tuple[list[str], str]:
        upgrade = differences.upgrade_cells(result) if is_timed else []
        return [prefix + result.runtime.version, *cells(result), *upgrade], COLOURS[result.verdict]

    rows = [(["runtime", "verdict", *levels, *(differences.UPGRADE_COLUMNS if is_timed else ())], "dim")]
    if len(results) <= _MAX_ROWS:
        rows += map(row, results)
    else:  # of consecutive releases that behave alike, show only the first and the last
        for _, alike in groupby(results, cells):
            first, *others = alike
            rows.append(row(first))
            if others:
                rows.append(row(others[-1], prefix=".."))
    yield from columns(rows)
    if is_timed:
        yield Line("  change: max difference from the previous release / largest output value", "dim")
