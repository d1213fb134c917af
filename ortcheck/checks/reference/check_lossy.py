"""The check of a quantized or float16 file against its reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ortcheck.checks.reference import batches, failing, findings
from ortcheck.checks.reference.batches import Batch
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.lossy import Layers, Lossy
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

_MAX_FAILURES = 12
_TOO_MANY_LAYERS = (
    "No fix is offered: over half of the layers would have to be put back, and that is no longer a converted model. "
    "The ranking shows where the loss comes from."
)
_FAR_BEYOND = 3  # times the limit


def check_lossy(task: Task, files: Files, batched: Sequence[Batch]) -> CheckResult:
    """Compare the two files, unoptimized and as shipped, and rank the layers of one that is beyond its limit."""
    if computes_in_half(files.converted) or computes_in_half(files.reference):
        require_rounding(task.runtime)
    # Edge samples lie outside any range that the file was calibrated for.
    files = files.with_samples([sample for sample in files.samples if sample.origin is not Origin.EDGE])
    lossy = Lossy.of(
        files, Padding(files.converted, task.sampling.masks), [row for batch in batched for row in batch.rows]
    )

    unoptimized = _judged(lossy, batched, UNOPTIMIZED)
    shipped = _judged(lossy, batched, task.as_shipped.options)
    figure = largest_difference("reference", [*unoptimized, *shipped])
    coverage = SampleCoverage.joined(map(SampleCoverage.of, unoptimized))
    result = CheckResult(judged=coverage, differences=[figure] if figure else [])

    if any(mismatch.failure for mismatch in files.by_outputs().mismatches):
        return _with_failures(result, files)
    wrong = mismatches_of(unoptimized)
    if wrong:
        losses = _losses(lossy, unoptimized)
        result = _with_loss(
            task, result, lossy, sorted(wrong, key=lambda found: -losses.get(found.sample, math.inf)), batched
        )
        outputs = sorted({name for judgement in unoptimized for name in judgement.outputs_beyond_tolerance()})
        result = replace(result, findings=[replace(finding, outputs=outputs) for finding in result.findings])
        if not result.errors:
            result = replace(result, unchecked=_why_far_beyond(lossy, losses))
    if result.errors:
        return result
    only_as_shipped = [found for found in mismatches_of(shipped) if found.sample not in coverage.differed]
    errors = [found for found in only_as_shipped if found.sample and found.sample.origin is Origin.GIVEN]
    severity = Severity.ERROR if errors or task.settings.strict else Severity.WARNING
    beyond = beyond_limit_as_shipped(errors or only_as_shipped, "the reference", severity)
    outputs = sorted({name for judgement in shipped for name in judgement.outputs_beyond_tolerance()})
    return replace(result, findings=[*result.findings, *(replace(finding, outputs=outputs) for finding in beyond)])


def _losses(lossy: Lossy, judgements: Sequence[Judgement]) -> dict[Sample | None, float]:
    """Return the loss of each sample's worst output."""
    found = [item for judgement in judgements for item in lossy.measure.of(judgement.usual_runs).items()]
    return {sample: worst_loss({sample: by_name})[1].size for sample, by_name in found}


def _why_far_beyond(lossy: Lossy, losses: Mapping[Sample | None, float]) -> str | None:
    """Generated inputs overstate a loss, but not by this much. The user's own samples outweigh them, though."""
    if any(sample and sample.origin is Origin.GIVEN for sample in losses):
        return None
    sizes = np.array(list(losses.values()))
    is_far = np.sqrt(np.mean(np.square(sizes))) > _FAR_BEYOND * lossy.limit and np.median(sizes) > lossy.limit
    if not is_far and np.median(sizes) <= _FAR_BEYOND * lossy.limit:
        return None
    return "the file is far beyond its limit on most generated inputs; give real --inputs to decide."


def _judged(lossy: Lossy, batched: Sequence[Batch], options: SessionOptions) -> list[Judgement]:
    """Judge the samples that the reference takes whole, and then the batches that it takes row by row."""
    comparison = lossy.comparison(lossy.files.converted, options)
    on_batches, doubts = batches.against_rows(comparison, lossy.files.converted, batched)
    return [_with_doubts(lossy, compare(comparison), {}), _with_doubts(lossy, compare(on_batches), doubts)]


def _with_doubts(lossy: Lossy, judgement: Judgement, known: dict[Sample, str]) -> Judgement:
    """Turn a change of shape into a doubt if a close decision may explain it, as when one more box is found."""
    doubts, mismatches = dict(judgement.doubts), []
    for found in judgement.mismatches:
        if found.sample and found.kind is Kind.SHAPE and lossy.files.reference.index.is_sized_by_values(found.output):
            loss = lossy.measure.of(judgement.usual_runs).get(found.sample, {}).get(found.output, Loss())
            if not lossy.limit < loss.size < math.inf:
                doubts[found.sample] = f"{found}, which may follow from a close decision"
                continue
            found = replace(found, kind=Kind.VALUES)  # the rows were matched, and too many changed
        mismatches.append(found)
    doubts |= {sample: why for sample, why in known.items() if all(found.sample is not sample for found in mismatches)}
    agreed = [sample for sample in judgement.agreed if sample not in doubts]
    return replace(judgement, agreed=agreed, mismatches=mismatches, doubts=doubts)


def _with_loss(
    task: Task, result: CheckResult, lossy: Lossy, wrong: Sequence[Mismatch], batched: Sequence[Batch]
) -> CheckResult:
    """Noise harms a quantized model more than real data does, so a loss on generated samples is only a warning.

    `wrong` has the worst first.
    """
    if failure := next((found.failure for found in wrong if found.is_before_run), None):
        raise UncheckedError(f"it does not load with its float16 tensors rounded ({failure.summary}).")

    def is_binding(sample: Sample | None) -> bool:
        return task.settings.strict or (sample is not None and sample.origin is Origin.GIVEN)

    errors = [found for found in wrong if is_binding(found.sample) or found.kind is not Kind.VALUES]
    severity = Severity.ERROR if errors else Severity.WARNING
    worst = (errors or wrong)[0]
    if worst.failure:  # the file runs on the CPU, which computes most float16 nodes in float32
        failed = findings.of_loss(Divergence(worst), severity, [])
        return replace(result, findings=[replace(failed, message=f"With every float16 tensor rounded, {worst}")])
    if task.is_proof and not errors:
        return replace(result, findings=[findings.of_loss(Divergence(worst), severity, [])])

    # The layers are measured on samples that the reference takes, so a batch is represented by its rows.
    held_to = [*filter(is_binding, lossy.files.samples)]
    held_to += [row for batch in batched if is_binding(batch.sample) for row in batch.rows]
    sample = worst.sample
    for batch in (batch for batch in batched if batch.sample is worst.sample):
        on_rows = compare(lossy.comparison(lossy.files.converted).with_samples(batch.rows)).mismatches
        if not on_rows:
            divergence = replace(batches.locate(lossy.files, batch, worst), is_only_in_batches=True)
            return replace(result, findings=findings.of_divergences([divergence], severity))
        sample = max(on_rows, key=lambda found: found.effect.loss).sample
    assert sample
    files = lossy.files.with_samples(list(dict.fromkeys([*held_to, sample])))
    return _with_ranking(task, result, Layers(replace(lossy, files=files), sample), worst, severity)


def _with_ranking(task: Task, result: CheckResult, layers: Layers, worst: Mismatch, severity: Severity) -> CheckResult:
    task.progress("ranking the layers by the damage that each does")
    try:
        faulty = layers.to_restore(task.as_shipped.options)
    except UncheckedError as error:
        finding = findings.of_loss(Divergence(worst), severity, [])
        return replace(result, findings=[finding], notes=[f"The layers could not be ranked: {error}"])
    divergence = Divergence(worst, layers.pairing, [end for layer in faulty for end in layer.ends])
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
    """Replace each region that fails in turn. The check of the fixed model then tells whether the rest is right."""
    divergences: list[Divergence] = []
    remedies = []
    for _ in range(_MAX_FAILURES):
        failure = next((found for found in files.by_outputs().mismatches if found.failure), None)
        if failure is None:
            remedies.append(findings.replace_regions(files.converted, divergences))
            break
        if divergences and failure.failure == divergences[-1].mismatch.failure:
            break
        divergence = failing.locate(files, failure)
        divergences.append(divergence)
        if divergence.pairing is None:
            break
        try:
            files = files.on(with_reference_nodes(divergence.pairing, divergence.ends))
        except UncheckedError:  # the finding stands without a fix
            break
    return replace(result, findings=findings.of_divergences(divergences, Severity.ERROR), remedies=lambda: remedies)
