"""Render the report as one HTML page, with no script and nothing to fetch."""

from dataclasses import dataclass
from itertools import groupby

from ortcheck.report.render import choices, differences, layout, plot, ranges, states, templates, words
from ortcheck.report.render.scatter import scatter
from ortcheck.results import Finding, Fix, Report, Result
from ortcheck.tuning_results import Tuning


@dataclass(frozen=True)
class ModelSection:
    """The part of the page for one model. Findings and fixes that its runtimes share appear once."""

    results: list[Result]
    lead: Result
    """The result with the worst verdict."""
    findings: list[tuple[Finding, list[str]]]
    """Each distinct finding, with the releases that have it."""
    models: list[Fix]
    """The fixes that have a model to ship."""
    sessions: list[tuple[Fix, str]]
    """The fixes that have session options, each with a release that it was verified on."""


def render(report: Report) -> str:
    """Return the text of report.html, with the worst model first."""
    by_model = groupby(report.results, lambda result: result.model)
    subjects = [_subject(list(results)) for _, results in by_model]
    subjects.sort(key=lambda subject: words.rank(subject.lead))
    verdicts: list[str] = [subject.lead.verdict for subject in subjects]
    if report.errors:
        verdicts.append(words.REFUSED)
    return templates.html(
        "report.html.jinja",
        report=report,
        subjects=subjects,
        verdict=min(verdicts, key=words.VERDICTS.index),
        columns=states.columns(report.results),
        states=states,
        lay_out=layout.lay_out,
        plot=plot.plot,
        chart=ranges.chart,
        differences=differences,
        choices=choices.table(report.results),
    )


def render_tuning(tuned: Tuning) -> str:
    """Return the text of the report.html that `tune` writes."""
    return templates.html("tuning.html.jinja", tuned=tuned, scatter=scatter(tuned))


def _subject(results: list[Result]) -> ModelSection:
    """Merge one model's results on all runtimes into a section of the page."""
    # Each is keyed by what makes two of them the same to a reader.
    findings: dict[str, tuple[Finding, list[str]]] = {}
    models: dict[str, Fix] = {}
    sessions: dict[str, tuple[Fix, str]] = {}
    for result in results:
        version = result.runtime.version
        for finding in result.findings:
            _, versions = findings.setdefault(words.titled(finding), (finding, []))
            versions.append(version)
        for fix in result.fixes:
            if fix.model:
                models[fix.model] = fix
            if fix.session:
                sessions[repr(fix.session)] = (fix, version)
    return ModelSection(
        results=results,
        lead=min(results, key=words.rank),
        findings=sorted(findings.values(), key=lambda pair: pair[0].severity),
        models=list(models.values()),
        sessions=list(sessions.values()),
    )
