"""Finds what is wrong with a model before any optimizer touches it, and the edits that rules offer."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortcheck.diagnose import advice, expected, trace
from ortcheck.errors import UncheckedError, UnsupportedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.inputs.generate import Drawn
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.hunt import Bench
from ortcheck.repair.edits import Rewrite, edited
from ortcheck.results import Finding, Kind, Origin
from ortcheck.rules import Evidence, Rule, Site, rules_for
from ortcheck.runtime.trial import Failure, Sample


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    edits: list[Rewrite] = field(default_factory=list)

    @property
    def is_broken(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def examine(sampling: Sampling, bench: Bench) -> Diagnosis:
    """Raises UnsupportedError if all that stops the model is something that the runtime lacks."""
    model, drawn, strict = sampling.model, sampling.drawn, sampling.settings.strict
    for failure in (drawn.failure, *(drawn.rejected.get(sample) for sample in sampling.given.samples)):
        if failure and failure.kind == Kind.HANG:  # with nothing to compare it with, it may just be slow
            raise UncheckedError(f"the unoptimized model gave {failure.message}; raise --timeout.")
    survey = sampling.survey
    usual = [sample for sample in (*survey.accepted, *drawn.accepted) if sample.origin != Origin.EDGE]
    rejected = {s: failure for s, failure in (survey.rejected | drawn.rejected).items() if s.origin != Origin.EDGE}
    evidence = Evidence(bench.runtime, usual, rejected)
    matches = {rule: sites for rule in rules_for("model") if (sites := list(rule.pattern(model, evidence)))}
    excused = _unsupported(sampling, evidence, matches)
    if None in excused:
        raise excused[None]
    plain = _plain_defect(sampling, bench, evidence, excused)
    found = Diagnosis()
    for rule, sites in matches.items():
        is_error = strict or any(site.is_certain for site in sites)
        found.findings.append(_explained(rule, sites, is_error, model, evidence, plain))
        found.edits += [Rewrite(rule, site) for site in sites if rule.rewrite and is_error]
    if plain and not any(finding.kind == plain.kind and finding.severity == "error" for finding in found.findings):
        cure, edits = _cured_by_chance(sampling, evidence)
        found.findings.insert(0, replace(plain, explanation=cure.explanation if cure else None))
        found.edits += edits
    if not found.is_broken:
        if excused:
            raise next(iter(excused.values()))
        found.findings += _size_limits(sampling, evidence, "error" if strict else "warning")
    return found


def require_evidence(drawn: Drawn, samples: Sequence[Sample]) -> None:
    """That nothing differed says nothing without an ordinary sample, or where NaN was held against NaN."""
    runs = [drawn.accepted[sample] for sample in samples if sample.origin != Origin.EDGE]
    if not runs:
        raise UncheckedError(_why_no_sample(drawn))
    floats = [v for run in runs for v in run.values() if isinstance(v, np.ndarray) and v.dtype.kind == "f" and v.size]
    if floats and not any(np.isfinite(value).any() for value in floats):
        raise UncheckedError("even unoptimized, every sample gives only NaN or infinity; give --inputs that do not.")


def _why_no_sample(drawn: Drawn) -> str:
    if drawn.failure:
        return f"the model does not load ({drawn.failure.summary}); run ortcheck check on it."
    failure = next(iter(drawn.rejected.values()), Failure("", "it gave nothing to try"))
    advice = (
        "raise --timeout, or give --inputs" if failure.kind == Kind.HANG else "give --inputs, or sizes with --shape"
    )
    return f"the model accepted none of the samples ({failure.summary[:300]}); {advice}."


def _unsupported(
    sampling: Sampling, evidence: Evidence, matches: Mapping[Rule, list[Site]]
) -> dict[Sample | None, UnsupportedError]:
    """The failures that are for want of something in the runtime, and that no rule cures. None stands for loading."""
    model, drawn = sampling.model, sampling.drawn
    failures: dict[Sample | None, Failure]
    if drawn.failure:
        failures = {None: drawn.failure}
    elif sampling.given.samples:
        failures = {sample: drawn.rejected[sample] for sample in sampling.given.samples if sample in drawn.rejected}
    elif not evidence.samples:  # an invented sample may just be one that the model does not take
        failures = dict(evidence.rejected.items())
    else:
        return {}
    edits = [Rewrite(rule, site) for rule, sites in matches.items() for site in sites if rule.rewrite]
    by_signature: dict[str, UnsupportedError | None] = {}
    found = {}
    for sample, failure in failures.items():
        if failure.signature not in by_signature:
            error = advice.unsupported(model, evidence.runtime, failure, sample)
            is_cured = error and edits and _runs(edited(model, edits), evidence, sample)
            by_signature[failure.signature] = None if is_cured else error
        if error := by_signature[failure.signature]:
            found[sample] = error
    return found


def _runs(model: Model, evidence: Evidence, sample: Sample | None) -> bool:
    """Without a sample, whether it loads."""
    if sample is None:
        return evidence.runtime.run_afresh(model, []).failure is None
    return evidence.run(model, sample.values) is not None


def _plain_defect(
    sampling: Sampling, bench: Bench, evidence: Evidence, excused: Container[Sample | None]
) -> Finding | None:
    """What takes no rule to see."""
    model, drawn = sampling.model, sampling.drawn
    if drawn.failure:
        return _failure(model, evidence, drawn.failure, None)
    for sample in sampling.given.samples:
        if sample in drawn.rejected and sample not in excused:
            return _failure(model, evidence, drawn.rejected[sample], sample)
    exact_shapes = sampling.settings.exact_shapes
    return expected.mismatch(model, bench, sampling.given.expected, drawn.accepted, exact_shapes=exact_shapes)


def _failure(model: Model, evidence: Evidence, failure: Failure, sample: Sample | None) -> Finding:
    node = trace.failing_node(model, evidence, failure, sample)
    return Finding(
        "model",
        "error",
        failure.kind,
        "disable",
        nodes=[walk.label(node)] if node else [],
        message=failure.summary,
        sample=sample.name if sample else None,
        source=trace.source(node) if node else None,
        trace=trace.shapes_and_cause(model, evidence, node, sample) if node and sample else [],
    )


def _explained(
    rule: Rule, sites: list[Site], is_error: bool, model: Model, evidence: Evidence, plain: Finding | None
) -> Finding:
    site = next((site for site in sites if site.is_certain), sites[0])
    if plain and plain.kind == site.kind and is_error:
        seen = plain
    elif site.sample in evidence.rejected and site.sample:
        seen = _failure(model, evidence, evidence.rejected[site.sample], site.sample)
    else:
        message = "A tiny model whose answer is known shows the fault on this runtime"
        message += "" if site.is_certain else "; the samples tried do not reach it"
        seen = Finding(
            "model", "", site.kind, "disable", message=message, sample=site.sample.name if site.sample else None
        )
    concerned = frozenset[int]().union(*(site.nodes for site in sites))
    sources = (trace.source(node) for node in walk.all_nodes(model.proto) if tags.of(node) in concerned)
    return replace(
        seen,
        severity="error" if is_error else "warning",
        nodes=list(dict.fromkeys([*tags.labels(model.proto, concerned), *seen.nodes])),
        explanation=rule.explanation,
        source=next(filter(None, sources), seen.source),
    )


def _cured_by_chance(sampling: Sampling, evidence: Evidence) -> tuple[Rule | None, list[Rewrite]]:
    """What trips an optimizer, such as a stale annotation, can trip the plain runtime too."""
    failing = [sample for sample in sampling.given.samples if sample in evidence.rejected][:1]
    for rule in rules_for("session") if failing else ():
        edits = [Rewrite(rule, site) for site in rule.pattern(sampling.model, Evidence(evidence.runtime, failing))]
        if edits and evidence.run(edited(sampling.model, edits), failing[0].values) is not None:
            return rule, edits
    return None, []


def _size_limits(sampling: Sampling, evidence: Evidence, severity: str) -> Iterator[Finding]:
    """A minimum size or a multiple of 32 is no fault, so this is only a warning."""
    survey, lines, example = sampling.survey, [], None
    for axis, by_size in survey.sizes.items():
        good = [str(size) for size, sample in sorted(by_size.items()) if sample in survey.accepted]
        bad = {str(size): sample for size, sample in sorted(by_size.items()) if sample in survey.rejected}
        if bad:
            lines.append(f"{axis} runs at {', '.join(good)}, and fails at {', '.join(bad)}")
            example = example or [*bad.values()][-1]
    if example:
        finding = _failure(sampling.model, evidence, survey.rejected[example], example)
        message = f"Not every size of a dynamic axis works: {'; '.join(lines)}. That may be a real limit of the model"
        yield replace(finding, severity=severity, message=message, sample=None, trace=[finding.message, *finding.trace])
