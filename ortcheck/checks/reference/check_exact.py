"""The check against a reference of the same precision."""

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
    """Compare the two files, and locate where they diverge. What only edge samples show is a warning."""
    by_outputs = files.by_outputs()
    on_batches, doubts = batches.against_rows(by_outputs.comparison, files.converted, batched)
    judgements = [by_outputs, compare(on_batches)]
    suspicions = {found.sample: found for found in judgements[1].mismatches}
    suspect = [batch for batch in batched if batch.sample in suspicions]

    # If the rows of a batch are wrong by themselves, the regions show where.
    binding = [sample for sample in files.samples if sample.origin is not Origin.EDGE or task.settings.strict]
    if by_outputs.mismatches or suspect:
        task.progress("finding where it parts from the reference")
    traced = exact.trace(files.with_samples([*binding, *(row for batch in suspect for row in batch.rows)]))
    doubts |= traced.doubts
    for batch in suspect:
        if doubt := next(filter(None, map(traced.doubts.get, batch.rows)), None):
            doubts[batch.sample] = doubt
    if suspect and not traced.divergences:
        traced = _traced_in_batches(files, suspect, suspicions, doubts)

    errors = findings.of_divergences(traced.divergences, Severity.ERROR)
    warnings = []
    differs_on_edges = any(mismatch.is_on_edge_sample for mismatch in by_outputs.mismatches)
    if differs_on_edges and not (errors or task.settings.strict or task.is_proof):
        warnings = findings.of_divergences(exact.first_on_edge_samples(files), Severity.WARNING)

    outputs = {sample: one.baseline.outputs(sample) or {} for one in judgements for sample in one.comparison.samples}
    suspected = {found.sample: str(found) for one in judgements for found in one.mismatches if found.sample}
    differed = suspected if errors else {}  # without an error, rounding has explained each suspicion
    agreed = [sample for sample in (*binding, *on_batches.samples) if sample not in differed]
    figure = largest_difference("reference", judgements)
    remedies = [findings.replace_regions(traced.repaired, traced.divergences)] if errors and traced.repaired else []
    return CheckResult(
        findings=[*errors, *warnings],
        judged=SampleCoverage(agreed, differed, outputs=outputs).with_doubts(doubts),
        differences=[figure] if figure else [],
        remedies=lambda: remedies,
        notes=traced.notes,
    )


def _traced_in_batches(
    files: Files, suspect: Sequence[Batch], suspicions: dict[Sample | None, Mismatch], doubts: dict[Sample, str]
) -> exact.Traced:
    """Each row is right alone. So look for a row that depends on its batch by more than rounding. Adds to `doubts`."""
    wrong = list(suspect)
    if not files.tolerance:
        model = Outputs(files.runtime, files.converted)
        rows, _ = batches.row_by_row(model, files.converted, suspect)
        # The judge measures the noise of its first variant, which must be the one that can be run.
        complete = {
            sample: {**(model.run([sample]).outputs(sample) or {}), **rows.outputs[sample]} for sample in rows.outputs
        }
        judgement = compare(Comparison(model, replace(rows, outputs=complete), list(complete)))
        doubts |= judgement.doubts
        wrong = [batch for batch in suspect if batch.sample not in (*judgement.agreed, *judgement.doubts)]
    if not wrong:
        return exact.Traced()
    divergence = replace(batches.locate(files, wrong[0], suspicions[wrong[0].sample]), is_only_in_batches=True)
    repaired = None
    with contextlib.suppress(UncheckedError):  # the finding stands without a fix
        repaired = (
            with_reference_nodes(divergence.pairing, divergence.ends)
            if divergence.pairing and divergence.ends
            else None
        )
    return exact.Traced([divergence], repaired)
