"""The report as one page, with no script and nothing to fetch."""

from dataclasses import dataclass
from itertools import groupby

from ortcheck.report.render import layout, plot, templates, words
from ortcheck.results import Finding, Fix, Level, Report, Result


@dataclass(frozen=True)
class Subject:
    """One model, with what its runtimes have in common told once."""

    results: list[Result]
    lead: Result
    """The result that matters most."""
    findings: list[tuple[Finding, list[str]]]
    """Each with the releases that have it."""
    models: list[Fix]
    sessions: list[tuple[Fix, str]]


def render(report: Report) -> str:
    subjects = [_subject(list(group)) for _, group in groupby(report.results, lambda result: result.model)]
    subjects.sort(key=lambda subject: words.VERDICTS.index(subject.lead.verdict))
    verdicts = [subject.lead.verdict for subject in subjects] + ["refused"] * bool(report.errors)
    return templates.html(
        "report.html.jinja",
        report=report,
        subjects=subjects,
        verdict=min(verdicts, key=words.VERDICTS.index),
        levels=[level for level in Level if any(level in result.levels for result in report.results)],
        tools=list(dict.fromkeys(tool.name for result in report.results for tool in result.tools)),
        lay_out=layout.lay_out,
        plot=plot.plot,
    )


def _subject(results: list[Result]) -> Subject:
    findings: dict[str, tuple[Finding, list[str]]] = {}
    for result in results:
        for finding in result.findings:
            findings.setdefault(words.titled(finding), (finding, []))[1].append(result.runtime.version)
    fixes = [(fix, result.runtime.version) for result in results for fix in result.fixes]
    return Subject(
        results,
        min(results, key=lambda result: words.VERDICTS.index(result.verdict)),
        sorted(findings.values(), key=lambda pair: pair[0].severity),
        list({fix.model: fix for fix, _ in fixes if fix.model}.values()),
        list({repr(fix.session): (fix, version) for fix, version in fixes if fix.session}.values()),
    )
