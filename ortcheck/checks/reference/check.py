"""Checks a model against the `--reference` file that it was converted from.

The reference is first given the model's inputs and outputs. Files of the same precision are then compared by
`check_exact`, and quantized or float16 files by `check_lossy`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from ortcheck.checks.base import Check
from ortcheck.checks.reference import batches, findings, narrowing, quantizers
from ortcheck.checks.reference.check_exact import check_exact
from ortcheck.checks.reference.check_lossy import check_lossy
from ortcheck.checks.reference.files import Files
from ortcheck.checks.reference.interface import Bridge, bridge
from ortcheck.checks.reference.output_order import paired_by_value
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.compare.metrics.tolerance import given_in
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.results import Origin, Severity
from ortcheck.runtime.trial import Failure, Sample


class ReferenceCheck(Check):
    """The check that a model gives the same outputs as the file that it was converted from."""

    name = "--reference"
    column = "reference"

    def __init__(self, reference: Model, model: Model) -> None:
        self._reference = reference
        # Pair the inputs and outputs here, so that incompatible files are refused before any check runs.
        self._bridges = {model: bridge(reference, model)}
        self._pairs_by_value: dict[str, str] | None = None

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        if task.settings.reference is None:
            return []
        task.progress("reading the reference")
        return [cls(load(task.settings.reference, task.runtime.folder), task.model)]

    def run(self, task: Task, earlier: Results) -> CheckResult:
        task.progress("comparing it with the reference")
        reference = self._bridges.get(task.model) or bridge(self._reference, task.model, self._pairs_by_value)
        samples, batched = _samples(task, reference)
        guessed: list[str] = []
        if reference.ambiguous_outputs:
            self._pairs_by_value, guessed = paired_by_value(task.runtime, reference, task.model, samples, batched)
            reference = bridge(self._reference, task.model, self._pairs_by_value)

        outcome = task.runtime.run(reference.model, samples)
        files = Files(task.runtime, reference.model, task.model, outcome.accepted(samples), given_in(task.settings))
        if all(sample.origin is Origin.EDGE for sample in files.samples) and not batched:
            raise UncheckedError(_why_none_runs(task, reference, samples))
        check = check_lossy if quantizers.is_lossy(files.reference, files.converted) else check_exact
        result = check(task, files, batched)

        if guessed:  # a fix based on a wrong guess would swap these outputs
            note = (
                f"No fix is offered, because {', '.join(guessed)} could not be matched with the reference's outputs. "
                "Give the outputs the same names in both files."
            )
            result = replace(result, remedies=tuple, notes=[*result.notes, note])

        every_row = files.with_samples([*files.samples, *batches.all_rows(batched)])
        overflows = findings.of_divergences(narrowing.overflows(every_row, reference.uncast), Severity.ERROR)
        rejected = {}
        for sample in task.sampling.drawn.usual:
            failure = outcome.runs.get(sample)
            if isinstance(failure, Failure) and not any(batch.sample is sample for batch in batched):
                rejected[sample] = f"the reference fails on this sample ({failure.summary})"
        return replace(
            result,
            findings=[*overflows, *result.findings],
            judged=result.judged and replace(result.judged.with_inconclusive(rejected), source=reference.model),
            notes=[*reference.notes, *result.notes],
        )


def _samples(task: Task, reference: Bridge) -> tuple[list[Sample], list[batches.Batch]]:
    """Return the samples to run on the reference as they are, and the batches that it must run row by row.

    Normally these are the converted model's samples. If the reference accepts none of them, new samples are generated
    from the reference's own inputs.
    """
    sampling, runtime = task.sampling, task.runtime
    # Include the samples that the converted model rejects: if the reference runs them, that is a mismatch.
    samples = list(dict.fromkeys([*sampling.given.samples, *sampling.drawn.accepted, *sampling.drawn.rejected]))
    outcome = runtime.run(reference.model, samples)
    if outcome.failure:
        raise UncheckedError(f"the reference does not load ({outcome.failure.summary}).")
    batched = batches.split(runtime, reference, sampling.drawn.usual)
    usual = [sample for sample in outcome.accepted(samples) if sample.origin is not Origin.EDGE]

    # A fix is verified on samples that it was not built from, so that needs generated ones too.
    has_no_samples = not (usual or batched or (sampling.given.samples and not sampling.drawn.failure))
    needs_new_samples = task.is_proof and not batched and all(sample.origin is Origin.GIVEN for sample in usual)
    if has_no_samples or needs_new_samples:
        # Ignore --dim and --shape, which the reference may reject. The verdict then says that they were not tested.
        reference_sampling = replace(sampling, model=reference.model, settings=replace(task.settings, dim={}, shape={}))
        more: list[Sample] = []
        if has_no_samples:
            more.extend(reference_sampling.drawn.accepted)
        if task.is_proof:
            more.extend(reference_sampling.unseen(task.proof_round))
        samples = list(dict.fromkeys([*samples, *more]))
        accepted = runtime.run(reference.model, samples).accepted(samples)
        usual = [sample for sample in accepted if sample.origin is not Origin.EDGE]
    if not batched and not sampling.given.samples:
        batched = batches.stack(runtime, reference, task.model, usual)
    return samples, batched


def _why_none_runs(task: Task, reference: Bridge, samples: Sequence[Sample]) -> str:
    """Return the clause that tells the user why the reference ran no usable sample."""
    for sample in task.sampling.given.samples:
        failure = task.runtime.run(reference.model, samples).result(sample)
        if isinstance(failure, Failure):
            return f"the reference fails on {sample.name} ({failure.summary})."
    return "the reference accepted none of the samples; give --inputs."
