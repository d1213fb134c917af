"""The state of each optimization level and each check, for the tables of the report.

A state is `ok`, `warning`, `unchecked`, or the kind of the first error.
"""

from collections.abc import Sequence

from ortcheck.results import Kind, Level, Result, Severity, Verdict

OK = "ok"
WARNING = "warning"
LABELS: dict[str, str] = {
    OK: "ok",
    WARNING: "warning",
    Verdict.UNCHECKED: "unchecked",
    Kind.VALUES: "WRONG",
    Kind.SHAPE: "WRONG",
    Kind.DTYPE: "WRONG",
    Kind.PRECISION: "WRONG",
    Kind.UNFUSED: "UNFUSED",
    Kind.MEMORY: "TOO LARGE",
    Kind.LOAD_ERROR: "FAILS",
    Kind.RUN_ERROR: "FAILS",
    Kind.CRASH: "CRASHES",
    Kind.HANG: "HANGS",
}


def of_levels(result: Result) -> dict[str, str]:
    """Return the state of each optimization level. A level that loaded the model but ran no sample is left out."""
    has_error = any(finding.severity == Severity.ERROR for finding in result.findings)
    states: dict[str, str] = {}
    for level, state in result.levels.items():
        if state != OK:
            states[level] = state if has_error else WARNING  # an error that `--accept` lists is only a warning
        elif result.coverage.samples:
            states[level] = OK
    return states


def of_result(result: Result) -> dict[str, str]:
    """Return the state of each optimization level and of each other check, by column heading."""
    return of_levels(result) | result.checks


def level_columns(results: Sequence[Result]) -> list[str]:
    """List the optimization levels that have a state in any result, the lowest first."""
    return [level for level in Level if any(level in of_levels(result) for result in results)]


def columns(results: Sequence[Result]) -> list[str]:
    """List the column headings of a table of results: the optimization levels, then every other check that ran."""
    checks: dict[str, str] = {}
    for result in results:
        checks.update(result.checks)
    return [*level_columns(results), *checks]


def cells(result: Result, headings: Sequence[str], missing: str) -> list[str]:
    """Return the labels for one row of a table of results, with `missing` where a column has no state."""
    states = of_result(result)
    return [LABELS[states[heading]] if heading in states else missing for heading in headings]
