"""Compares a model with a reference of the same precision, where only rounding noise may differ."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from ortcheck.checks.reference import batches, exact, findings
from ortcheck.checks.reference.batches import Batch
from ortcheck.checks.reference.files import Files
from ortcheck.checks.reference.replacement import with_reference_nodes
from ortcheck.checks.result import CheckResult, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.mismatch import Mismatch
from ortcheck.errors import UncheckedError
from ortcheck.results import Origin, Severity
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Outputs


def check_exact(task: Task, files: Files, batched: Sequence[Batch]) -> CheckResult:
    """Compare the two files, locate the regions where they diverge, and propose a fix.

    A mismatch that occurs only on edge-case samples is a warning, unless `--strict` is set.
    """
    # Mismatched outputs are only suspected at first. Tracing them shows whether rounding noise explains them.
    by_outputs = files.by_outputs()
    on_batches, inconclusive = batches.against_rows(by_outputs.comparison, files.converted, batched)
    judgements = [by_outputs, compare(on_batches)]
    suspicions = {found.sample: found for found in judgements[1].mismatches}
    suspect = [batch for batch in batched if batch.sample in suspicions]

    # Trace the rows of suspected batches too: if they are wrong by themselves, the batch size is not the cause.
    decisive = [sample for sample in files.samples if sample.origin is not Origin.EDGE or task.settings.strict]
    if by_outputs.mismatches or suspect:
        task.progress("finding where it diverges from the reference")
    traced = exact.trace(files.with_samples([*decisive, *batches.all_rows(suspect)]))
    inconclusive |= traced.inconclusive
    for batch in suspect:
        if doubt := next(filter(None, map(traced.inconclusive.get, batch.rows)), None):
            inconclusive[batch.sample] = doubt
    if suspect and not traced.divergences:
        traced = _traced_in_batches(files, suspect, suspicions, inconclusive)

    errors = findings.of_divergences(traced.divergences, Severity.ERROR)
    warnings = []
    differs_on_edges = any(mismatch.is_on_edge_sample for mismatch in by_outputs.mismatches)
    if differs_on_edges and not (errors or task.settings.strict or task.is_proof):
        warnings = findings.of_divergences(exact.first_on_edge_samples(files), Severity.WARNING)

    outputs = {}
    suspected = {}
    for judgement in judgements:
        for sample in judgement.comparison.samples:
            outputs[sample] = judgement.baseline.outputs(sample) or {}
        for mismatch in judgement.mismatches:
            if mismatch.sample:
                suspected[mismatch.sample] = str(mismatch)
    differed = suspected if errors else {}  # without an error, rounding noise has explained every mismatch
    agreed = [sample for sample in (*decisive, *on_batches.samples) if sample not in differed]
    largest = largest_difference("reference", judgements)
    remedies = [findings.replace_regions(traced.repaired, traced.divergences)] if errors and traced.repaired else []
    return CheckResult(
        findings=[*errors, *warnings],
        judged=SampleCoverage(agreed, differed, outputs=outputs).with_inconclusive(inconclusive),
        differences=[largest] if largest else [],
        remedies=lambda: remedies,
        notes=traced.notes,
    )


def _traced_in_batches(
    files: Files, suspect: Sequence[Batch], suspicions: dict[Sample | None, Mismatch], inconclusive: dict[Sample, str]
) -> exact.Traced:
    """Locate a node that makes a row depend on the rest of its batch, given that each row is correct by itself.

    The result is empty if rounding noise explains the difference. Inconclusive batches are added to `inconclusive`.
    """
    wrong = list(suspect)
    if not files.tolerance:
        model = Outputs(files.runtime, files.converted)
        rows, _ = batches.row_by_row(model, files.converted, suspect)
        # `compare` measures the rounding noise of the baseline, so the runnable model must take that role.
        complete = {}
        for sample in rows.outputs:
            joined = rows.run([sample]).outputs(sample) or {}
            whole = model.run([sample]).outputs(sample) or {}
            complete[sample] = {**whole, **joined}  # an output that could not be concatenated is compared with itself
        judgement = compare(Comparison(model, replace(rows, outputs=complete), list(complete)))
        inconclusive |= judgement.inconclusive
        wrong = [batch for batch in suspect if batch.sample not in (*judgement.agreed, *judgement.inconclusive)]
    if not wrong:
        return exact.Traced()
    divergence = replace(batches.locate(files, wrong[0], suspicions[wrong[0].sample]), is_only_in_batches=True)
    repaired = None
    with contextlib.suppress(UncheckedError):  # the finding is reported even without a fix
        if divergence.pairing and divergence.ends:
            repaired = with_reference_nodes(divergence.pairing, divergence.ends)
    return exact.Traced([divergence], repaired)
