"""Compares a quantized or float16 model with its reference, where some loss of precision is expected.

The loss is an output's error relative to the output's spread. It must stay within a limit, both with optimization
disabled and with the session options that users will run.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ortcheck.checks.reference import batches, failing, findings
from ortcheck.checks.reference.batches import Batch
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.lossy import Layers, Lossy, ends_of
from ortcheck.checks.reference.replacement import with_reference_nodes
from ortcheck.checks.result import CheckResult, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Judgement, mismatches_of
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.loss import Loss, worst_loss
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.report.findings import beyond_limit_as_shipped
from ortcheck.results import Kind, Origin, Severity
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import require_rounding
from ortcheck.variants.tools.float16 import computes_in_half
from ortcheck.variants.unpadded import Padding

_MAX_FAILURES = 12  # bounds the time spent on a model that fails in many places
_TOO_MANY_LAYERS = (
    "No fix is offered, because over half of the layers would have to be restored from the reference, which would undo "
    "most of the conversion. The ranking of layers shows where the error comes from."
)
_FAR_BEYOND = 3  # a loss of this many times the limit is too large to blame on generated inputs


def check_lossy(task: Task, files: Files, batched: Sequence[Batch]) -> CheckResult:
    """Compare the two files with and without optimization, and rank the layers if the loss exceeds its limit."""
    if computes_in_half(files.converted) or computes_in_half(files.reference):
        require_rounding(task.runtime)
    # Edge-case samples lie outside any range that the file was calibrated for.
    files = files.with_samples([sample for sample in files.samples if sample.origin is not Origin.EDGE])
    lossy = Lossy.of(files, Padding(files.converted, task.sampling.masks), batches.all_rows(batched))

    unoptimized = _judged(lossy, batched, UNOPTIMIZED)
    shipped = _judged(lossy, batched, task.as_shipped.options)
    largest = largest_difference("reference", [*unoptimized, *shipped])
    coverage = SampleCoverage.joined(map(SampleCoverage.of, unoptimized))
    result = CheckResult(judged=coverage, differences=[largest] if largest else [])

    if any(mismatch.failure for mismatch in files.by_outputs().mismatches):
        return _with_failures(result, files)
    wrong = mismatches_of(unoptimized)
    if wrong:
        losses = _losses(lossy, unoptimized)
        worst_first = sorted(wrong, key=lambda found: -losses.get(found.sample, math.inf))
        result = _with_loss(task, result, lossy, worst_first, batched)
        outputs = _outputs_beyond_tolerance(unoptimized)
        result = replace(result, findings=[replace(finding, outputs=outputs) for finding in result.findings])
        if not result.errors:
            result = replace(result, unchecked=_why_far_beyond(lossy, losses))
    if result.errors:
        return result

    # An optimization that trades precision for speed can push a file over its limit.
    only_as_shipped = [found for found in mismatches_of(shipped) if found.sample not in coverage.differed]
    errors = [found for found in only_as_shipped if found.sample and found.sample.origin is Origin.GIVEN]
    severity = Severity.ERROR if errors or task.settings.strict else Severity.WARNING
    beyond = beyond_limit_as_shipped(errors or only_as_shipped, "the reference", severity)
    outputs = _outputs_beyond_tolerance(shipped)
    return replace(result, findings=[*result.findings, *(replace(finding, outputs=outputs) for finding in beyond)])


def _outputs_beyond_tolerance(judgements: Sequence[Judgement]) -> list[str]:
    """Return the sorted names of the outputs that exceed the tolerance in any of the comparisons."""
    names: set[str] = set()
    for judgement in judgements:
        names.update(judgement.outputs_beyond_tolerance())
    return sorted(names)


def _losses(lossy: Lossy, judgements: Sequence[Judgement]) -> dict[Sample | None, float]:
    """Return the largest loss of any output, for each sample."""
    losses: dict[Sample | None, float] = {}
    for judgement in judgements:
        for sample, by_name in lossy.measure.of(judgement.ordinary_outputs).items():
            _, loss = worst_loss({sample: by_name})
            losses[sample] = loss.size
    return losses


def _why_far_beyond(lossy: Lossy, losses: Mapping[Sample | None, float]) -> str | None:
    """Return the reason to call the result unchecked if the loss is far over its limit, or else None.

    Generated inputs overstate the loss, but not several times over. If the user gave samples, those decide instead, and
    the result is None.
    """
    if any(sample and sample.origin is Origin.GIVEN for sample in losses):
        return None
    sizes = np.array(list(losses.values()))
    is_far = np.sqrt(np.mean(np.square(sizes))) > _FAR_BEYOND * lossy.limit and np.median(sizes) > lossy.limit
    if not is_far and np.median(sizes) <= _FAR_BEYOND * lossy.limit:
        return None
    return (
        "the error against the reference is far over the limit on most generated inputs, which can overstate it; "
        "give real --inputs to decide."
    )


def _judged(lossy: Lossy, batched: Sequence[Batch], options: SessionOptions) -> list[Judgement]:
    """Compare the files under `options`, and return two results: for whole samples, and for row-by-row batches."""
    comparison = lossy.comparison(lossy.files.converted, options)
    on_batches, inconclusive = batches.against_rows(comparison, lossy.files.converted, batched)
    return [_with_doubts(lossy, compare(comparison), {}), _with_doubts(lossy, compare(on_batches), inconclusive)]


def _with_doubts(lossy: Lossy, judgement: Judgement, known: dict[Sample, str]) -> Judgement:
    """Return `judgement` with shape mismatches after data-dependent operators marked as inconclusive.

    A tiny error can make NonMaxSuppression, for example, keep one more box. If the rows can be matched and too many of
    them changed, the mismatch becomes one of values. `known` holds further inconclusive samples, which are added unless
    they have a mismatch.
    """
    inconclusive, mismatches = dict(judgement.inconclusive), []
    for found in judgement.mismatches:
        if found.sample and found.kind is Kind.SHAPE and lossy.files.reference.index.is_sized_by_values(found.output):
            loss = lossy.measure.of(judgement.ordinary_outputs).get(found.sample, {}).get(found.output, Loss())
            if not lossy.limit < loss.size < math.inf:
                inconclusive[found.sample] = f"{found}, possibly because lower precision flipped a close decision"
                continue
            found = replace(found, kind=Kind.VALUES)  # the rows were matched, and too many changed
        mismatches.append(found)
    for sample, why in known.items():
        if all(found.sample is not sample for found in mismatches):
            inconclusive[sample] = why
    agreed = [sample for sample in judgement.agreed if sample not in inconclusive]
    return replace(judgement, agreed=agreed, mismatches=mismatches, inconclusive=inconclusive)


def _with_loss(
    task: Task, result: CheckResult, lossy: Lossy, wrong: Sequence[Mismatch], batched: Sequence[Batch]
) -> CheckResult:
    """Add the finding for outputs that exceed the loss limit to `result`, with a ranking of the layers.

    `wrong` is sorted worst first. Wrong values on generated samples are only a warning, unless `--strict` is set,
    because random inputs harm a quantized model more than real data does.
    """
    if failure := next((found.failure for found in wrong if found.is_before_run), None):
        raise UncheckedError(f"the model does not load with the nodes that force float16 rounding ({failure.summary}).")

    def is_decisive(sample: Sample | None) -> bool:
        return task.settings.strict or (sample is not None and sample.origin is Origin.GIVEN)

    errors = [found for found in wrong if is_decisive(found.sample) or found.kind is not Kind.VALUES]
    severity = Severity.ERROR if errors else Severity.WARNING
    worst = (errors or wrong)[0]
    if worst.failure:  # the file ran as written, so it fails only with float16 rounding forced
        failed = findings.of_loss(Divergence(worst), severity, [])
        return replace(result, findings=[replace(failed, message=f"With every float16 tensor rounded, {worst}")])
    if task.is_proof and not errors:  # a warning about a fix under test does not need the slow ranking
        return replace(result, findings=[findings.of_loss(Divergence(worst), severity, [])])

    # The layers are measured on samples that the reference takes, so a batch is represented by its rows.
    decisive = [*filter(is_decisive, lossy.files.samples)]
    decisive += batches.all_rows(batch for batch in batched if is_decisive(batch.sample))
    sample = worst.sample
    for batch in batched:
        if batch.sample is not worst.sample:
            continue
        on_rows = compare(lossy.comparison(lossy.files.converted).with_samples(batch.rows)).mismatches
        if not on_rows:
            divergence = replace(batches.locate(lossy.files, batch, worst), is_only_in_batches=True)
            return replace(result, findings=findings.of_divergences([divergence], severity))
        sample = max(on_rows, key=lambda found: found.effect.loss).sample
    assert sample
    files = lossy.files.with_samples(list(dict.fromkeys([*decisive, sample])))
    return _with_ranking(task, result, Layers(replace(lossy, files=files), sample, task.progress), worst, severity)


def _with_ranking(task: Task, result: CheckResult, layers: Layers, worst: Mismatch, severity: Severity) -> CheckResult:
    """Rank the layers by the loss that each causes, and add the finding, ranking and proposed fix to `result`."""
    task.announce([findings.of_loss(Divergence(worst), severity, [])])
    task.progress("pairing the layers of the two files")
    try:
        faulty = layers.to_restore(task.as_shipped.options)
    except UncheckedError as error:
        finding = findings.of_loss(Divergence(worst), severity, [])
        return replace(result, findings=[finding], notes=[f"The layers could not be ranked: {error}"])
    divergence = Divergence(worst, layers.pairing, ends_of(faulty))
    ranked = findings.layers(layers.along_the_model, divergence)
    notes = [] if faulty or severity is Severity.WARNING else [_TOO_MANY_LAYERS]
    return replace(
        result,
        findings=[findings.of_loss(divergence, severity, ranked)],
        layers=ranked,
        notes=notes,
        remedies=lambda: [findings.restored_layers(layers.restored(faulty), ranked)] if faulty else [],
    )


def _with_failures(result: CheckResult, files: Files) -> CheckResult:
    """Add to `result` a finding for each region that makes the converted model fail, and a fix if one is found.

    Each failing region is replaced with the reference's nodes in turn, to reveal the next. The loss is not measured
    here: the check of the fixed model does that.
    """
    divergences: list[Divergence] = []
    remedies = []
    for _ in range(_MAX_FAILURES):
        failure = next((found for found in files.by_outputs().mismatches if found.failure), None)
        if failure is None:
            remedies.append(findings.replace_regions(files.converted, divergences))
            break
        if divergences and failure.failure == divergences[-1].mismatch.failure:
            break  # replacing the last region did not help
        divergence = failing.locate(files, failure)
        divergences.append(divergence)
        if divergence.pairing is None:
            break
        try:
            files = files.on(with_reference_nodes(divergence.pairing, divergence.ends))
        except UncheckedError:  # the finding is reported even without a fix
            break
    return replace(result, findings=findings.of_divergences(divergences, Severity.ERROR), remedies=lambda: remedies)
