"""Finds what is wrong with a model before any optimizer touches it, and the edits that rules offer."""

import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ortcheck.checks.export import advice, shared_failure, trace
from ortcheck.compare import expected
from ortcheck.errors import UncheckedError, UnsupportedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.inputs.sampling import Sampling
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.rules import Evidence, Rule, Site, rules_for
from ortcheck.runtime.trial import Failure, Sample

logger = logging.getLogger(__name__)

_UNREACHED = "The graph shows the fault, though the samples tried do not"


@dataclass(frozen=True)
class Diagnosis:
    """The findings of stage `model`, and the edits that may cure them."""

    findings: list[Finding]
    edits: list[Rewrite]
    undecided: str | None = None
    """Why it cannot be told whether the model is right on one of the user's samples."""

    @property
    def is_broken(self) -> bool:
        """Whether any finding is an error."""
        return any(finding.severity is Severity.ERROR for finding in self.findings)

    @property
    def edits_of_wrong_results(self) -> list[Rewrite]:
        """Without these, the unoptimized run is no reference for the levels."""
        return [
            edit
            for edit in self.edits
            if edit.site.kind in (Kind.VALUES, Kind.SHAPE) and edit.rule.stage is Stage.MODEL
        ]


def diagnose(sampling: Sampling) -> Diagnosis:
    """Raises `UnsupportedError` if all that stops the model is something that the runtime lacks."""
    _require_no_hang(sampling)
    evidence = _evidence(sampling)
    matches = {}
    for rule in rules_for(Stage.MODEL):
        if sites := list(rule.pattern(sampling.model, evidence)):
            logger.debug("rule %s matches at %d sites", rule.name, len(sites))
            matches[rule] = sites
    unsupported = _unsupported(sampling, evidence, matches)
    if None in unsupported:
        raise unsupported[None]

    diagnosis = _explained(sampling, evidence, matches, _evident_defect(sampling, evidence, unsupported))
    logger.debug("with optimization off, the model is %s", "broken" if diagnosis.is_broken else "sound")
    if diagnosis.is_broken:
        return diagnosis
    if unsupported:
        raise next(iter(unsupported.values()))
    warnings = [*_where_all_fail(sampling, evidence), *_size_limits(sampling, evidence)]
    return replace(diagnosis, findings=[*diagnosis.findings, *warnings])


def _require_no_hang(sampling: Sampling) -> None:
    """With nothing to compare it with, an unoptimized model that gives no answer may just be slow."""
    drawn = sampling.drawn
    for failure in (drawn.failure, *map(drawn.rejected.get, sampling.given.samples)):
        if failure and failure.kind is Kind.HANG:
            raise UncheckedError(f"the unoptimized model gave {failure.message}; raise --timeout.")


def _evidence(sampling: Sampling) -> Evidence:
    drawn, survey = sampling.drawn, sampling.survey
    accepted = [*survey.usual, *drawn.usual]
    rejected = survey.rejected | drawn.rejected
    usual_rejected = {sample: failure for sample, failure in rejected.items() if sample.origin is not Origin.EDGE}
    edge = [sample for sample in drawn.accepted if sample.origin is Origin.EDGE]
    is_expected = partial(expected.is_met_by, sampling) if sampling.given.expected else None
    return Evidence(sampling.runtime, accepted, usual_rejected, edge, is_expected, sampling.settings.disputed)


def _unsupported(
    sampling: Sampling, evidence: Evidence, matches: Mapping[Rule, list[Site]]
) -> dict[Sample | None, UnsupportedError]:
    """The failures that are for want of something in the runtime, and that no rule cures. None stands for loading."""
    model = sampling.model
    edits = [Rewrite(rule, site) for rule, sites in matches.items() for site in sites if rule.rewrite]
    may_upgrade = sampling.settings.export is None  # an export is made for its runtime
    by_signature: dict[str, UnsupportedError | None] = {}
    found = {}
    for sample, failure in _telling_failures(sampling, evidence).items():
        if failure.signature not in by_signature:
            error = advice.unsupported(model, evidence.runtime, failure, sample, may_upgrade=may_upgrade)
            is_repaired = error and edits and _runs(edited(model, edits), evidence, sample)
            by_signature[failure.signature] = None if is_repaired else error
        if error := by_signature[failure.signature]:
            found[sample] = error
    return found


def _telling_failures(sampling: Sampling, evidence: Evidence) -> dict[Sample | None, Failure]:
    """An invented sample may just be one that the model does not take, so those tell something only if all fail."""
    drawn = sampling.drawn
    if drawn.failure:
        return {None: drawn.failure}
    if sampling.given.samples:
        return {sample: drawn.rejected[sample] for sample in sampling.given.samples if sample in drawn.rejected}
    return {} if evidence.samples else dict(evidence.rejected.items())


def _runs(model: Model, evidence: Evidence, sample: Sample | None) -> bool:
    """Without a sample, whether it loads."""
    if sample is None:
        return evidence.runtime.run_afresh(model, []).failure is None
    return evidence.run(model, sample.values) is not None


def _evident_defect(sampling: Sampling, evidence: Evidence, unsupported: Container[Sample | None]) -> Finding | None:
    """Find what takes no rule to see: the model does not load, or fails where it must run."""
    model, drawn = sampling.model, sampling.drawn
    if drawn.failure:
        return _of_failure(model, evidence, drawn.failure, None)
    for sample in sampling.given.samples:
        if sample in drawn.rejected and sample not in unsupported:
            return _of_failure(model, evidence, drawn.rejected[sample], sample)
    for option, sample in drawn.failed_sizes.items():
        finding = _of_failure(model, evidence, drawn.rejected[sample], sample)
        return replace(finding, explanation=f"The model runs at other sizes, but not at {option}.")
    shared = shared_failure.find(sampling)
    if shared and shared.sample not in unsupported and shared.is_certain(model):
        finding = _of_failure(model, evidence, shared.failure, shared.sample)
        return replace(finding, explanation=shared_failure.CERTAIN)
    return None


def _explained(
    sampling: Sampling, evidence: Evidence, matches: Mapping[Rule, list[Site]], evident: Finding | None
) -> Diagnosis:
    """A finding for each rule that matches, and one for the evident defect if none of them explains it."""
    findings, edits = [], []
    symptom = evident or (_unexpected_output(sampling) if matches else None)
    for rule, sites in matches.items():
        is_error = sampling.settings.strict or any(site.is_certain for site in sites)
        finding = _of_rule(sampling.model, evidence, rule, sites, symptom if is_error else None)
        findings.append(finding if is_error else replace(finding, severity=Severity.WARNING))
        if is_error and rule.rewrite:
            edits += [Rewrite(rule, site) for site in sites if site.can_rewrite]
    if evident and not any(found.kind is evident.kind and found.severity is Severity.ERROR for found in findings):
        repair = _repair_by_session_rule(sampling, evidence)
        findings.insert(0, replace(evident, explanation=repair[0].rule.explanation) if repair else evident)
        edits += repair
    undecided = (site for sites in matches.values() for site in sites if site.is_undecided)
    return Diagnosis(findings, edits, next(map(_why_undecided, undecided), None))


def _unexpected_output(sampling: Sampling) -> Finding | None:
    """A rule's finding is clearer if it says what the user sees: the difference from `--expected`."""
    mismatch = expected.first_mismatch(sampling)
    return _finding(mismatch.kind, f"{mismatch}, compared with --expected", mismatch.sample) if mismatch else None


def _why_undecided(site: Site) -> str:
    assert site.sample
    return f"it cannot be told whether {site.sample.name} comes out right. {site.message}."


def _repair_by_session_rule(sampling: Sampling, evidence: Evidence) -> list[Rewrite]:
    """What trips an optimizer, such as a stale annotation, can trip the unoptimized runtime too."""
    must_run = [*sampling.given.samples, *sampling.drawn.failed_sizes.values()]
    failing = next((sample for sample in must_run if sample in evidence.rejected), None)
    if failing is None:
        return []
    for rule in rules_for(Stage.SESSION):
        edits = [Rewrite(rule, site) for site in rule.pattern(sampling.model, Evidence(evidence.runtime, [failing]))]
        if edits and _runs(edited(sampling.model, edits), evidence, failing):
            return edits
    return []


def _finding(kind: Kind, message: str, sample: Sample | None) -> Finding:
    name = sample.name if sample else None
    return Finding(Stage.MODEL, Severity.ERROR, kind, Level.DISABLE, message=message, sample=name)


def _of_failure(model: Model, evidence: Evidence, failure: Failure, sample: Sample | None) -> Finding:
    finding = _finding(failure.kind, failure.summary, sample)
    node = trace.failing_node(model, evidence, failure, sample)
    if node is None:
        return finding
    steps_back = trace.shapes_and_cause(model, evidence, node, sample) if sample else []
    return replace(finding, nodes=[walk.label(node)], source=trace.source(node), trace=steps_back)


def _of_rule(model: Model, evidence: Evidence, rule: Rule, sites: list[Site], evident: Finding | None) -> Finding:
    site = next((site for site in sites if site.is_certain), sites[0])
    if evident and evident.kind is site.kind:
        seen = evident
    elif site.sample and site.sample in evidence.rejected:
        seen = _of_failure(model, evidence, evidence.rejected[site.sample], site.sample)
    else:
        seen = _finding(site.kind, site.message or _UNREACHED, site.sample)
    concerned = frozenset[int]().union(*(site.nodes for site in sites))
    sources = (trace.source(node) for node in walk.all_nodes(model.proto) if tags.of(node) in concerned)
    return replace(
        seen,
        nodes=list(dict.fromkeys([*tags.labels(model.proto, concerned), *seen.nodes])),
        explanation=rule.explanation,
        source=next(filter(None, sources), seen.source),
    )


def _where_all_fail(sampling: Sampling, evidence: Evidence) -> list[Finding]:
    """Other inputs than the invented ones may get past that node, so this is only a warning."""
    shared = shared_failure.find(sampling)
    if shared is None:
        return []
    finding = _of_failure(sampling.model, evidence, shared.failure, shared.sample)
    if not finding.nodes:
        return []
    return [replace(finding, severity=Severity.WARNING, explanation=shared_failure.UNCERTAIN)]


def _size_limits(sampling: Sampling, evidence: Evidence) -> list[Finding]:
    """A minimum size or a multiple of 32 is no fault, so this is only a warning."""
    survey = sampling.survey
    limits = []
    example = None
    for axis, by_size in survey.sizes.items():
        good = [size for size in sorted(by_size) if by_size[size] in survey.accepted]
        bad = [size for size in sorted(by_size) if by_size[size] in survey.rejected]
        if bad:
            limits.append(f"{axis} runs at {', '.join(map(str, good))}, and fails at {', '.join(map(str, bad))}")
            example = example or by_size[bad[-1]]
    if example is None:
        return []
    finding = _of_failure(sampling.model, evidence, survey.rejected[example], example)
    severity = Severity.ERROR if sampling.settings.strict else Severity.WARNING
    message = f"Not every size of a dynamic axis works: {'; '.join(limits)}. That may be a real limit of the model"
    return [replace(finding, severity=severity, message=message, sample=None, trace=[finding.message, *finding.trace])]
