"""Verifies a fix, whether it is an edited model or a set of session options.

The fix is written, read back, and given the same checks as the original, on more samples. It passes if it:

1. has no error that the original did not have;
2. gives the results of the model that it was made from, unless those results were the fault;
3. is no worse than the original as shipped: see `repair/regressions.py`.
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
    """A model and its session options, with the checks' results. The user's own model is a draft with no remedies."""

    task: Task
    checks: Sequence[Check]
    results: Results = field(default_factory=Results)
    remedies: tuple[Remedy, ...] = ()
    """The remedies that have been applied, in order."""
    path: Path | None = None
    """The scratch file that holds the edited model. None if the model is unedited."""

    @property
    def tool(self) -> str | None:
        """The name of the offline tool that produced this draft's model. None if no tool did."""
        return self.remedies[0].description.tool if self.remedies else None


@dataclass(frozen=True)
class Proof:
    """The outcome of verifying a draft."""

    draft: Draft
    rejection_reason: str | None = None
    """The reason why the draft must not be offered as a fix. None if it passed verification."""
    unfixed: list[str] = field(default_factory=list)
    """Descriptions of what was wrong or unchecked in the original and still is in the draft."""
    new_samples: int = 0
    """The number of samples that the draft got right and that the check of the original had not used."""
    failed_samples: Sequence[Sample] = ()
    """The samples on which the draft differs from the model that it was made from."""


def apply(draft: Draft, remedy: Remedy) -> Draft:
    """Apply a remedy to a draft, run the checks on the result, and return the new draft.

    Raise `UncheckedError` if the checks cannot run.
    """
    task = draft.task
    number = task.proof_round + 1
    remedies = (*draft.remedies, remedy)
    tool = remedies[0].description.tool
    if tool:
        # The converted model may have inherited the errors of its source, so the checks that failed run again.
        failed = [check for check, result in draft.results.by_check.items() if result.errors]
        checks = [one for one in draft.checks if one.covers_conversions or (one in failed and not one.converts)]
    else:
        checks = [check for check in draft.checks if check.is_requested and not check.converts]

    model, path = task.model, draft.path
    known: dict[object, CheckResult] = {}
    if remedy.model:
        # Reading the file back ensures that the checks see exactly what the user will get.
        path = task.runtime.folder / uuid.uuid4().hex / (f"model.{tool}.fixed.onnx" if tool else FIXED_MODEL)
        save(remedy.model, path)
        model = load(path, task.runtime.folder)
    else:
        same = [check for check in checks if not check.depends_on_options and check in draft.results.by_check]
        known = {check: draft.results.by_check[check] for check in same}

    if remedy.changes_results:
        sampling = task.sampling.for_changed_results(model, number)
    else:
        sampling = task.sampling.for_equivalent(model, task.sampling.unseen(number))
    fixed = task.for_proof(sampling, remedy.options)
    return Draft(fixed, checks, running.run(fixed, checks, known), remedies, path)


def prove(original: Draft, draft: Draft) -> Proof:
    """Verify that a draft may be offered in place of the original. Raise `UncheckedError` if a run cannot be made."""
    proof = _prove(original, draft)
    logger.debug("verifying %s: %s", draft.task.model, proof.rejection_reason or "passed")
    return proof


def _prove(original: Draft, draft: Draft) -> Proof:
    if rejection_reason := _new_error(original, draft) or _changed_interface(original, draft):
        return Proof(draft, rejection_reason)

    coverages = [result.judged for result in draft.results.all if result.judged]
    if compared := _compared_with_source(draft):
        if compared.differed:
            sample, how = next(iter(compared.differed.items()))
            return Proof(draft, f"on {sample.name}, {how}", failed_samples=list(compared.differed))
        # The checks already require that the outputs vary between samples. Here the samples only need to be judged.
        if reason := verdict.why_not_covered(draft.task, replace(compared, outputs={})):
            return Proof(draft, reason.rstrip("."))
        coverages.append(compared)

    if rejection_reason := _unjudged_error(original, draft) or _regression(original, draft):
        return Proof(draft, rejection_reason)
    return Proof(draft, None, remaining_problems(draft), _count_new(original, coverages))


def remaining_problems(draft: Draft, checks: Sequence[Check] | None = None) -> list[str]:
    """Describe the errors and unchecked parts that keep a draft from passing all its checks, or the given `checks`."""
    checks = draft.checks if checks is None else checks
    results = filter(None, map(draft.results.by_check.get, checks))
    errors = []
    for result in results:
        errors += [words.headline(error) for error in result.errors]
    reasons = verdict.gaps(draft.task, checks, draft.results).reasons
    return [*errors, *(words.capitalized(reason).rstrip(".") for reason in reasons)]


def _new_error(original: Draft, draft: Draft) -> str | None:
    """Describe the first error that the draft has introduced, or return None if there is none.

    An error is not new if the original has it too, or could not be checked for it. In a tool's fixed output, every
    error of the levels check counts as new.
    """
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
    """Return True if an error in a draft is the same as an error in the original."""
    if (new.stage, new.kind) != (old.stage, old.kind):
        return False
    if new.kind is Kind.UNFUSED:  # rewriting a fusion site renames its nodes, so they cannot be compared
        return True
    return not set(new.nodes).isdisjoint(old.nodes) or new.message == old.message


def _unjudged_error(original: Draft, draft: Draft) -> str | None:
    """Return why the draft's checks cannot confirm that the errors are gone, or None if they can.

    An error counts as gone only if the check that found it has judged the same sample again.
    """
    for check in draft.checks:
        before, after = original.results.by_check.get(check), draft.results.by_check.get(check)
        if after is None and not draft.results.errors:
            return f"{check.name or 'the model'} was not checked"
        if after and after.unchecked and not after.judged and (check.covers_conversions or (before and before.errors)):
            return after.unchecked.rstrip(".")
        if before and after and after.judged and (doubt := _why_fix_unconfirmed(before, after)):
            return doubt
    return None


def _why_fix_unconfirmed(before: CheckResult, after: CheckResult) -> str | None:
    """Return why `after` does not confirm that the errors in `before` are gone, or None if it does.

    They are unconfirmed if only edge-case samples were judged, or if a sample that showed an error is inconclusive.
    """
    assert after.judged
    if all(sample.origin is Origin.EDGE for sample in after.judged.judged):
        return (after.unchecked or "no sample could be judged").rstrip(".")
    # A fix that changes the model's results gets new sample objects, so samples are matched by name.
    showed_errors = {error.sample for error in before.errors}
    for sample, why in after.judged.inconclusive.items():
        if sample.name in showed_errors:
            return f"the result on {sample.name} is inconclusive: {why}"
    return None


def _compared_with_source(draft: Draft) -> SampleCoverage | None:
    """Compare the draft with the model whose results it must preserve. Return None if no remedy requires that.

    That model is the original or, if a remedy deliberately changed the results, the model after the last such remedy.
    """
    requirement = None
    for remedy in draft.remedies:
        if remedy.changes_results:
            requirement = None
        elif requirement is None:
            requirement = remedy.requirement
    if requirement is None:
        return None
    return requirement(draft.task, draft.results.options_without_faults or draft.task.as_shipped.options)


def _changed_interface(original: Draft, draft: Draft) -> str | None:
    """Describe how the draft's inputs, outputs or metadata differ from the original's, or return None if they do not.

    An offline tool may change input types, such as token ids to int32, and declared shapes. A remedy with
    `changes_declarations` may change declared shapes.
    """
    keeps_shapes = not (draft.tool or any(remedy.changes_declarations for remedy in draft.remedies))
    return regressions.changed_interface(
        original.task.model, draft.task.model, compares_types=not draft.tool, compares_shapes=keeps_shapes
    )


def _regression(original: Draft, draft: Draft) -> str | None:
    """Describe a way in which the draft, as shipped, is worse than the original, or return None if there is none.

    It looks for new failures, new NaN or infinite values, outputs that became constant, and changed output shapes.
    """
    before, after = original.task, draft.task
    changes_results = any(remedy.changes_results for remedy in draft.remedies)
    samples = [*before.sampling.drawn.accepted, *before.sampling.survey.accepted, *after.sampling.drawn.accepted]
    if changes_results and not before.sampling.drawn.failure:  # the new nodes may have hard-coded sizes
        samples += before.sampling.other_sizes.accepted
    usual = [sample for sample in dict.fromkeys(samples) if sample.origin is not Origin.EDGE]
    # A conversion's own check warns about edge-case samples, which exceed the range of float16 on purpose.
    samples = usual if draft.tool else list(dict.fromkeys(samples))

    variants = [
        AsWritten(before.runtime, before.model),
        AsWritten(before.runtime, before.model, before.as_shipped.options),
        AsWritten(after.runtime, after.model, after.as_shipped.options),
    ]
    outcomes = before.runtime.map(lambda variant: variant.run(samples), variants)
    runs = regressions.BeforeAndAfter(before.model, samples, *outcomes)
    # A fix that is meant to change the results may correctly give NaN on edge-case samples.
    if regression := runs.new_failure() or runs.new_nan(usual if changes_results else samples):
        return regression
    trusts_baseline = not any(result.has_uniform_baseline for result in original.results.all)
    if regression := runs.new_constant(trusts_baseline=trusts_baseline and not changes_results):
        return regression
    has_wrong_shape = any(error.kind in (Kind.SHAPE, Kind.DTYPE) for error in original.results.errors)
    return None if changes_results and has_wrong_shape else runs.new_shape()


def _count_new(original: Draft, coverages: Sequence[SampleCoverage]) -> int:
    """Count the agreeing ordinary samples that the original was not checked on. Return the minimum over checks."""
    drawn = original.task.sampling.drawn
    judged = []
    for result in original.results.all:
        if result.judged:
            judged += result.judged.judged
    seen = {sample.name for sample in (*drawn.accepted, *judged)}
    counts = []
    for coverage in coverages:
        if not coverage.is_for_expected_only:
            counts.append(sum(one.origin is Origin.ORDINARY and one.name not in seen for one in coverage.agreed))
    return min(counts, default=0)
