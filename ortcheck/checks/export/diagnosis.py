"""Diagnoses what is wrong with a model when optimization is disabled.

There are two sources of evidence: failures to load or run, and the rules, which each recognize one known fault in the
graph. A failure that a rule explains is reported once, with that rule's explanation and rewrite.
"""

import logging
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

from ortcheck.checks.export import advice, shared_failure, trace
from ortcheck.compare import expected
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError, UnsupportedError
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.inputs.sampling import Sampling
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.rules import Evidence, Rule, Site, rules_for
from ortcheck.runtime.targets import AVX2
from ortcheck.runtime.trial import Failure, Sample

logger = logging.getLogger(__name__)

_UNREACHED = "The graph contains this fault, although none of the tested samples triggers it"


@dataclass(frozen=True)
class Diagnosis:
    """The findings about the unoptimized model, and the edits that may fix them."""

    findings: list[Finding]
    edits: list[Rewrite]
    undecided: str | None = None
    """The reason why the result on one of the user's samples is inconclusive. None if there is no such sample."""

    @property
    def is_broken(self) -> bool:
        """Whether any finding is an error."""
        return any(finding.severity is Severity.ERROR for finding in self.findings)

    @property
    def edits_of_wrong_results(self) -> list[Rewrite]:
        """The edits that correct wrong values or shapes. The unoptimized run is a valid baseline only with them."""
        of_model_rules = [edit for edit in self.edits if edit.rule.stage is Stage.MODEL]
        return [edit for edit in of_model_rules if edit.site.kind in (Kind.VALUES, Kind.SHAPE)]


def diagnose(sampling: Sampling, shipped: SessionOptions) -> Diagnosis:
    """Find what is wrong with the unoptimized model, and the edits that may fix it.

    Raise `UnsupportedError` if the only problem is something that the runtime does not support, and `UncheckedError` if
    the model times out.
    """
    _require_no_hang(sampling)
    evidence = replace(_evidence(sampling), shipped=SessionOptions(shipped.level, shipped.disabled))
    matches = {}
    for rule in rules_for(Stage.MODEL):
        if sites := list(rule.pattern(sampling.model, evidence)):
            logger.debug("rule %s matches at %d sites", rule.name, len(sites))
            matches[rule] = sites
    unsupported = _unsupported(sampling, evidence, matches)
    if None in unsupported:  # the runtime cannot load the model
        raise unsupported[None]

    diagnosis = _diagnosis_from_rules(sampling, evidence, matches, _observed_failure(sampling, evidence, unsupported))
    logger.debug("with optimization disabled, the model is %s", "broken" if diagnosis.is_broken else "OK")
    if diagnosis.is_broken:
        return diagnosis
    if unsupported:
        raise next(iter(unsupported.values()))
    warnings = [*_shared_failure_warning(sampling, evidence), *_size_limits(sampling, evidence)]
    return replace(diagnosis, findings=[*diagnosis.findings, *warnings])


def _require_no_hang(sampling: Sampling) -> None:
    """Raise `UncheckedError` if the unoptimized model timed out while loading or on one of the user's samples.

    A timeout is not reported as a fault here: with no other run to compare with, the model may just be slow.
    """
    drawn = sampling.drawn
    for failure in (drawn.failure, *map(drawn.rejected.get, sampling.given.samples)):
        if failure and failure.kind is Kind.HANG:
            raise UncheckedError(f"the unoptimized model gave {failure.message}; raise --timeout.")


def _evidence(sampling: Sampling) -> Evidence:
    """Collect what the rules may consult besides the graph, such as the samples that ran and those that failed."""
    drawn, survey = sampling.drawn, sampling.survey
    accepted = [*survey.usual, *drawn.usual]
    rejected = survey.rejected | drawn.rejected
    usual_rejected = {sample: failure for sample, failure in rejected.items() if sample.origin is not Origin.EDGE}
    edge = [sample for sample in drawn.accepted if sample.origin is Origin.EDGE]
    is_expected = partial(expected.is_met_by, sampling) if sampling.given.expected else None
    # If this machine saturates like the target, comparing the two would not show it.
    saturates = AVX2 in sampling.settings.target
    return Evidence(
        sampling.runtime, accepted, usual_rejected, edge, is_expected, sampling.settings.disputed, saturates
    )


def _unsupported(
    sampling: Sampling, evidence: Evidence, matches: Mapping[Rule, list[Site]]
) -> dict[Sample | None, UnsupportedError]:
    """Return an error for each sample that fails because the runtime lacks something, unless a rule fixes that.

    The key None stands for a failure to load.
    """
    model = sampling.model
    edits = []
    for rule, sites in matches.items():
        if rule.rewrite:
            edits += [Rewrite(rule, site) for site in sites]
    may_upgrade = sampling.settings.export is None  # `ortcheck.torch.export` targets a fixed runtime
    by_signature: dict[str, UnsupportedError | None] = {}
    found = {}
    for sample, failure in _significant_failures(sampling, evidence).items():
        if failure.signature not in by_signature:
            error = advice.unsupported(model, evidence.runtime, failure, sample, may_upgrade=may_upgrade)
            is_repaired = error and edits and _runs(edited(model, edits), evidence, sample)
            by_signature[failure.signature] = None if is_repaired else error
        if error := by_signature[failure.signature]:
            found[sample] = error
    return found


def _significant_failures(sampling: Sampling, evidence: Evidence) -> dict[Sample | None, Failure]:
    """Return the failures that indicate a real problem, by sample. The key None stands for a failure to load.

    A generated sample may simply be invalid for the model, so generated samples count only if all of them fail.
    """
    drawn = sampling.drawn
    if drawn.failure:
        return {None: drawn.failure}
    if sampling.given.samples:
        return {sample: drawn.rejected[sample] for sample in sampling.given.samples if sample in drawn.rejected}
    return {} if evidence.samples else dict(evidence.rejected.items())


def _runs(model: Model, evidence: Evidence, sample: Sample | None) -> bool:
    """Return True if the model runs on the sample or, if `sample` is None, if the model loads."""
    if sample is None:
        return evidence.runtime.run_uncached(model, []).failure is None
    return evidence.run(model, sample.values) is not None


def _observed_failure(sampling: Sampling, evidence: Evidence, unsupported: Container[Sample | None]) -> Finding | None:
    """Return a finding if the model does not load or fails on inputs that it must accept, or else None."""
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


def _diagnosis_from_rules(
    sampling: Sampling, evidence: Evidence, matches: Mapping[Rule, list[Site]], observed: Finding | None
) -> Diagnosis:
    """Build a diagnosis with a finding for each matching rule, plus the `observed` failure if no rule explains it."""
    findings, edits = [], []
    symptom = observed
    if symptom is None and matches:
        symptom = _unexpected_output(sampling)
    for rule, sites in matches.items():
        is_error = sampling.settings.strict or any(site.is_certain for site in sites)
        finding = _of_rule(sampling.model, evidence, rule, sites, symptom if is_error else None)
        findings.append(finding if is_error else replace(finding, severity=Severity.WARNING))
        if is_error and rule.rewrite:
            edits += [Rewrite(rule, site) for site in sites if site.can_rewrite]
    if observed and not any(found.kind is observed.kind and found.severity is Severity.ERROR for found in findings):
        repair = _repair_by_session_rule(sampling, evidence)
        findings.insert(0, replace(observed, explanation=repair[0].rule.explanation) if repair else observed)
        edits += repair
    for sites in matches.values():
        for site in sites:
            if site.is_undecided:
                return Diagnosis(findings, edits, _why_undecided(site))
    return Diagnosis(findings, edits)


def _unexpected_output(sampling: Sampling) -> Finding | None:
    """Return a finding for the first difference from `--expected`, or None if there is none.

    A rule's finding reuses this message, because the difference is the symptom that the user sees.
    """
    mismatch = expected.first_mismatch(sampling)
    return _finding(mismatch.kind, f"{mismatch}, compared with --expected", mismatch.sample) if mismatch else None


def _why_undecided(site: Site) -> str:
    assert site.sample
    return f"the result on {site.sample.name} is inconclusive. {site.message}."


def _repair_by_session_rule(sampling: Sampling, evidence: Evidence) -> list[Rewrite]:
    """Return the edits of the first rule for optimizer faults that makes a failing required sample run, if any.

    Something that breaks an optimizer, such as a stale shape annotation, can break the unoptimized run too.
    """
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
    """Build the error for a failure, with the failing node, its source line and its input shapes where known."""
    finding = _finding(failure.kind, failure.summary, sample)
    node = trace.failing_node(model, evidence, failure, sample)
    if node is None:
        return finding
    steps_back = trace.shapes_and_cause(model, evidence, node, sample) if sample else []
    return replace(finding, nodes=[walk.label(node)], source=trace.source(node), trace=steps_back)


def _of_rule(model: Model, evidence: Evidence, rule: Rule, sites: list[Site], observed: Finding | None) -> Finding:
    """Build the error for all the places where a rule matches, using the `observed` symptom if it is of that kind."""
    site = next((site for site in sites if site.is_certain), sites[0])
    if observed and observed.kind is site.kind:
        seen = observed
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


def _shared_failure_warning(sampling: Sampling, evidence: Evidence) -> list[Finding]:
    """Return a list with one warning if all generated samples fail at the same node, or else an empty list.

    Real inputs may get past that node, so this is not an error.
    """
    shared = shared_failure.find(sampling)
    if shared is None:
        return []
    finding = _of_failure(sampling.model, evidence, shared.failure, shared.sample)
    if not finding.nodes:
        return []
    return [replace(finding, severity=Severity.WARNING, explanation=shared_failure.UNCERTAIN)]


def _size_limits(sampling: Sampling, evidence: Evidence) -> list[Finding]:
    """Return a list with one finding if a dynamic axis works at only some of the tried sizes, or else an empty list.

    A model may legitimately need a minimum size or a multiple of 32, so this is a warning except under `--strict`.
    """
    survey = sampling.survey
    inputs = sampling.model.index.inputs
    working = [shapes.named_sizes(inputs, sample.values) for sample in (*sampling.drawn.accepted, *survey.accepted)]
    limits = []
    example = combination = None
    for axis, by_size in survey.sizes.items():
        good = [size for size in sorted(by_size) if by_size[size] in survey.accepted]
        bad = []
        for size in sorted(by_size):
            if by_size[size] in survey.rejected and any(sizes.get(axis) == size for sizes in working):
                combination = combination or by_size[size]  # this size runs together with other sizes
            elif by_size[size] in survey.rejected:
                bad.append(size)
        if bad:
            limits.append(f"{axis} runs at {', '.join(map(str, good))}, and fails at {', '.join(map(str, bad))}")
            example = example or by_size[bad[-1]]
    if combination:
        # The other failures may need the combination too, so none of them is blamed on a single axis.
        example = combination
        sizes = ", ".join(f"{axis}={size}" for axis, size in shapes.named_sizes(inputs, example.values).items())
        problem = f"Not every combination of sizes works: the model fails at {sizes}"
    elif example:
        problem = f"Not every size of a dynamic axis works: {'; '.join(limits)}"
    else:
        return []
    finding = _of_failure(sampling.model, evidence, survey.rejected[example], example)
    severity = Severity.ERROR if sampling.settings.strict else Severity.WARNING
    message = f"{problem}. That may be a real limit of the model. ONNX Runtime says: {finding.message}"
    return [replace(finding, severity=severity, message=message, sample=None)]
