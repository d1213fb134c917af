"""The one proof that every fix gets, be it a model or session options.

A fix is written, read back, and put through the checks that the original had, on more samples. Then it must

1. have no error that the original did not have;
2. give the results of the model that it was made from, unless those were the fault;
3. be no worse than the original as shipped: see `repair/regressions.py`.
"""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Remedy, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.pipeline import running, verdict
from ortcheck.repair import regressions
from ortcheck.report.render import words
from ortcheck.results import FIXED_MODEL, Finding, Kind, Origin
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A model and its options, with what the checks found. The user's own model is the draft with no remedy."""

    task: Task
    checks: Sequence[Check]
    results: Results = field(default_factory=Results)
    remedies: tuple[Remedy, ...] = ()
    """Those that have gone into it, in order."""
    path: Path | None = None
    """The scratch file of an edited model."""

    @property
    def tool(self) -> str | None:
        """The tool whose result this is, if it is not the user's own model."""
        return self.remedies[0].description.tool if self.remedies else None


@dataclass(frozen=True)
class Proof:
    """What came of proving a draft."""

    draft: Draft
    objection: str | None = None
    """Why it must not be offered. The proof holds if there is none."""
    unfixed: list[str] = field(default_factory=list)
    """What was wrong or unchecked in the original, and still is."""
    new_samples: int = 0
    """How many samples it was judged right on that the original's check had not seen."""
    failed_samples: Sequence[Sample] = ()


def apply(draft: Draft, remedy: Remedy) -> Draft:
    """Make the next draft, and run the checks on it. Raises `UncheckedError` if that cannot be done."""
    task = draft.task
    number = task.proof_round + 1
    remedies = (*draft.remedies, remedy)
    tool = remedies[0].description.tool
    if tool:
        # An error of the source may or may not be in the converted file too.
        failed = [check for check, result in draft.results.by_check.items() if result.errors]
        checks = [one for one in draft.checks if one.covers_conversions or (one in failed and not one.converts)]
    else:
        checks = [check for check in draft.checks if check.is_requested and not check.converts]

    model, path = task.model, draft.path
    known: dict[object, CheckResult] = {}
    if remedy.model:
        path = task.runtime.folder / uuid.uuid4().hex / (f"model.{tool}.fixed.onnx" if tool else FIXED_MODEL)
        save(remedy.model, path)
        model = load(path, task.runtime.folder)
    else:
        same = [check for check in checks if not check.depends_on_options and check in draft.results.by_check]
        known = {check: draft.results.by_check[check] for check in same}

    if remedy.changes_results:
        sampling = task.sampling.for_changed(model, number)
    else:
        sampling = task.sampling.for_equivalent(model, task.sampling.unseen(number))
    fixed = task.for_proof(sampling, remedy.options)
    return Draft(fixed, checks, running.run(fixed, checks, known), remedies, path)


def prove(original: Draft, draft: Draft) -> Proof:
    """Decide whether a draft may be offered in place of the original. Raises `UncheckedError` if a trial cannot run."""
    proof = _prove(original, draft)
    logger.debug("the proof of %s %s", draft.task.model, f"fails: {proof.objection}" if proof.objection else "holds")
    return proof


def _prove(original: Draft, draft: Draft) -> Proof:
    if objection := _new_error(original, draft) or _changed_interface(original, draft):
        return Proof(draft, objection)

    coverages = [result.judged for result in draft.results.all if result.judged]
    if compared := _compared_with_source(draft):
        if compared.differed:
            sample, how = next(iter(compared.differed.items()))
            return Proof(draft, f"on {sample.name}, {how}", failed_samples=list(compared.differed))
        # That the outputs vary is for the checks to show. This comparison must only have been made.
        if reason := verdict.why_not_covered(draft.task, replace(compared, outputs={})):
            return Proof(draft, reason.rstrip("."))
        coverages.append(compared)

    if objection := _unjudged_error(original, draft) or _regression(original, draft):
        return Proof(draft, objection)
    return Proof(draft, None, what_is_left(draft), _count_new(original, coverages))


def what_is_left(draft: Draft, checks: Sequence[Check] | None = None) -> list[str]:
    """List what keeps a draft from passing its checks, or only these."""
    checks = draft.checks if checks is None else checks
    results = filter(None, map(draft.results.by_check.get, checks))
    errors = [words.headline(error) for result in results for error in result.errors]
    reasons = verdict.gaps(draft.task, checks, draft.results).reasons
    return [*errors, *(words.capitalized(reason).rstrip(".") for reason in reasons)]


def _new_error(original: Draft, draft: Draft) -> str | None:
    """An error may stay if the original has it too, or could not be checked for it."""
    for check, result in draft.results.by_check.items():
        before = original.results.by_check.get(check)
        for error in result.errors:
            was_hidden = before is None or bool(before.unchecked and not before.errors)
            is_known = before is not None and any(_is_same_error(error, old) for old in before.errors)
            is_own_fault = draft.tool is not None and isinstance(check, Check) and check.covers_conversions
            if is_own_fault or not (is_known or was_hidden):
                return f"{words.headline(error)} ({error.message})"
    return None


def _is_same_error(new: Finding, old: Finding) -> bool:
    if (new.stage, new.kind) != (old.stage, old.kind):
        return False
    if new.kind is Kind.UNFUSED:  # an edit renames the nodes of a site
        return True
    return not set(new.nodes).isdisjoint(old.nodes) or new.message == old.message


def _unjudged_error(original: Draft, draft: Draft) -> str | None:
    """An error is gone only if the check that found it has judged the same sample again."""
    for check in draft.checks:
        before, after = original.results.by_check.get(check), draft.results.by_check.get(check)
        if after is None and not draft.results.errors:
            return f"{check.name or 'it'} was not checked"
        if after and after.unchecked and not after.judged and (check.covers_conversions or (before and before.errors)):
            return after.unchecked.rstrip(".")
        if before and after and after.judged and (doubt := _doubt_on_error(before, after)):
            return doubt
    return None


def _doubt_on_error(before: CheckResult, after: CheckResult) -> str | None:
    assert after.judged
    if all(sample.origin is Origin.EDGE for sample in after.judged.judged):
        return (after.unchecked or "no sample could be judged").rstrip(".")
    # A model with other results draws its samples anew, so they are matched by name.
    showed_errors = {error.sample for error in before.errors}
    for sample, why in after.judged.doubts.items():
        if sample.name in showed_errors:
            return f"it cannot be told whether {sample.name} comes out right: {why}"
    return None


def _compared_with_source(draft: Draft) -> SampleCoverage | None:
    """Compare the draft with the last model that had other results, or else with the original."""
    requirement = None
    for remedy in draft.remedies:
        requirement = None if remedy.changes_results else requirement or remedy.requirement
    if requirement is None:
        return None
    return requirement(draft.task, draft.results.sound_options or draft.task.as_shipped.options)


def _changed_interface(original: Draft, draft: Draft) -> str | None:
    """A tool may retype its inputs, as token ids to int32, and annotate its outputs anew."""
    keeps_shapes = not (draft.tool or any(remedy.changes_declarations for remedy in draft.remedies))
    return regressions.changed_interface(
        original.task.model, draft.task.model, compares_types=not draft.tool, compares_shapes=keeps_shapes
    )


def _regression(original: Draft, draft: Draft) -> str | None:
    before, after = original.task, draft.task
    changes_results = any(remedy.changes_results for remedy in draft.remedies)
    samples = [*before.sampling.drawn.accepted, *before.sampling.survey.accepted, *after.sampling.drawn.accepted]
    if changes_results and not before.sampling.drawn.failure:  # new nodes may have sizes written into them
        samples += before.sampling.other_sizes.accepted
    usual = [sample for sample in dict.fromkeys(samples) if sample.origin is not Origin.EDGE]
    # What a conversion does to edge samples is a warning of its own check. They are beyond float16 on purpose.
    samples = usual if draft.tool else list(dict.fromkeys(samples))

    variants = [
        AsWritten(before.runtime, before.model),
        AsWritten(before.runtime, before.model, before.as_shipped.options),
        AsWritten(after.runtime, after.model, after.as_shipped.options),
    ]
    runs = regressions.BeforeAndAfter(
        before.model, samples, *before.runtime.map(lambda one: one.run(samples), variants)
    )
    # A model that is meant to give other results may rightly give NaN for unusual values.
    if regression := runs.new_failure() or runs.new_nan(usual if changes_results else samples):
        return regression
    trusts_baseline = not any(result.has_blank_baseline for result in original.results.all)
    if regression := runs.new_constant(trusts_baseline=trusts_baseline and not changes_results):
        return regression
    has_wrong_shape = any(error.kind in (Kind.SHAPE, Kind.DTYPE) for error in original.results.errors)
    return None if changes_results and has_wrong_shape else runs.new_shape()


def _count_new(original: Draft, coverages: Sequence[SampleCoverage]) -> int:
    drawn = original.task.sampling.drawn
    judged = [sample for result in original.results.all if result.judged for sample in result.judged.judged]
    seen = {sample.name for sample in (*drawn.accepted, *judged)}
    counts = []
    for coverage in coverages:
        if not coverage.is_for_expected_only:
            counts.append(sum(one.origin is Origin.ORDINARY and one.name not in seen for one in coverage.agreed))
    return min(counts, default=0)
