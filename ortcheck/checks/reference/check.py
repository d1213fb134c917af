"""Checks a model against `--reference`, the file that it was converted from."""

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
    """Does the model give what the file that it was made from gives?"""

    name = "--reference"

    def __init__(self, reference: Model, model: Model) -> None:
        self._reference = reference
        self._bridges = {model: bridge(reference, model)}  # it refuses files that cannot be paired, before the work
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

        if guessed:  # a fix could swap them
            note = f"No fix is offered, as it is not known which of the reference's outputs {', '.join(guessed)} are."
            result = replace(result, remedies=tuple, notes=[*result.notes, f"{note} Give them the reference's names."])

        every_row = files.with_samples([*files.samples, *(row for batch in batched for row in batch.rows)])
        overflows = findings.of_divergences(narrowing.overflows(every_row, reference.uncast), Severity.ERROR)
        rejected = {}
        for sample in task.sampling.drawn.usual:
            failure = outcome.runs.get(sample)
            if isinstance(failure, Failure) and not any(batch.sample is sample for batch in batched):
                rejected[sample] = f"the reference does not run it ({failure.summary})"
        return replace(
            result,
            findings=[*overflows, *result.findings],
            judged=result.judged and replace(result.judged.with_doubts(rejected), source=reference.model),
            notes=[*reference.notes, *result.notes],
        )


def _samples(task: Task, reference: Bridge) -> tuple[list[Sample], list[batches.Batch]]:
    """Return the samples to give the reference whole, and the batches that it takes only row by row.

    These are the model's own samples, unless the reference takes none: then the reference says what to generate.
    """
    sampling, runtime = task.sampling, task.runtime
    # Those that the model rejects count too, since the reference may take them.
    samples = list(dict.fromkeys([*sampling.given.samples, *sampling.drawn.accepted, *sampling.drawn.rejected]))
    outcome = runtime.run(reference.model, samples)
    if outcome.failure:
        raise UncheckedError(f"the reference does not load ({outcome.failure.summary}).")
    batched = batches.split(runtime, reference, sampling.drawn.usual)
    usual = [sample for sample in outcome.accepted(samples) if sample.origin is not Origin.EDGE]

    has_none = not (usual or batched or (sampling.given.samples and not sampling.drawn.failure))
    lacks_new = task.is_proof and not batched and all(sample.origin is Origin.GIVEN for sample in usual)
    if has_none or lacks_new:
        # The reference may refuse a named size. The verdict then says so.
        own = replace(sampling, model=reference.model, settings=replace(task.settings, dim={}, shape={}))
        more = [*(own.drawn.accepted if has_none else ()), *(own.unseen(task.proof_round) if task.is_proof else ())]
        samples = list(dict.fromkeys([*samples, *more]))
        usual = [
            one for one in runtime.run(reference.model, samples).accepted(samples) if one.origin is not Origin.EDGE
        ]
    if not batched and not sampling.given.samples:
        batched = batches.stack(runtime, reference, task.model, usual)
    return samples, batched


def _why_none_runs(task: Task, reference: Bridge, samples: Sequence[Sample]) -> str:
    for sample in task.sampling.given.samples:
        failure = task.runtime.run(reference.model, samples).result(sample)
        if isinstance(failure, Failure):
            return f"the reference does not run {sample.name} ({failure.summary})."
    return "the reference accepted none of the samples; give --inputs."
