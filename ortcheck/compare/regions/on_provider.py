"""Judges a run on another execution provider against the unoptimized run on the CPU.

Every node has a different kernel there, so every graph region is measured. The regions are cut from the model file,
because a provider's saved graph runs nowhere else and a provider that compiles saves none.

A provider is allowed to approximate. So a region whose error exceeds its rounding noise is faulty only if that error
alone moves a model output beyond the limit: `VISIBLE` in float32, and `REDUCED_PRECISION_LIMIT` in lower precision.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ortcheck.compare.by_output import OutputJudge, UnexplainedOutputs
from ortcheck.compare.metrics.difference import (
    GROSS,
    VISIBLE,
    VISIBLE_IF_QUANTIZED,
    Difference,
    compare_outputs,
    worst_output,
)
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.regions.judge import RegionJudge, RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.split import EveryRegion, Regions, can_cut, feeds, result_name
from ortcheck.compare.rounding import narrow, precision, propagation
from ortcheck.compare.rounding.activations import RoundingLimit
from ortcheck.compare.rounding.precision import Precision
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags
from ortcheck.graph.model import Model, may_round_its_input
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.variant import Variant

REDUCED_PRECISION_LIMIT = VISIBLE_IF_QUANTIZED
"""The limit on an output's max relative error if the model or the provider computes in less than float32."""
# Regions are examined once an output's error exceeds its limit divided by this. A region with an error above `GROSS` is
# not an approximation, so it is already faulty if it moves an output that far.
_LIMIT_DIVISOR = 10
# The most regions to test for their effect on the outputs. Each test takes a run of the whole model on the CPU.
_MAX_SUSPECTS = 64


@dataclass(frozen=True)
class ProviderFaults:
    """The regions that a provider computes wrongly, in execution order, or else the outputs that remain unexplained."""

    regions: RegionResults | None = None
    wrong: list[Measurement] = field(default_factory=list)
    outputs: UnexplainedOutputs = field(default_factory=UnexplainedOutputs)
    needs_full_precision: bool = False
    """Whether the 8-bit rounding inside MatMulNBits is correct, but hides the errors of all other nodes."""

    @property
    def is_faulty(self) -> bool:
        """Whether a region or an output is wrong."""
        return bool(self.wrong or self.outputs.unexplained)


class ProviderJudge:
    """The judge of candidates on another execution provider, against the CPU's `baseline` outcome on one sample."""

    def __init__(self, runtime: Runtime, model: Model, sample: Sample, baseline: Outcome) -> None:
        self._runtime = runtime
        self._model = model
        self._sample = sample
        self._want = baseline.outputs(sample) or {}
        self._seconds = baseline.seconds.get(sample, 0)
        self._estimates: list[tuple[Variant, Values, ProviderFaults]] = []
        self._precision_of = cache(lambda output: precision.of_output(self._flat, output))

    def estimate(self, candidate: Variant, outcome: Outcome) -> ProviderFaults:
        """Return the faulty regions or unexplained outputs in `outcome`, which is the result of running `candidate`."""
        got = outcome.outputs(self._sample) or {}
        for earlier, known, estimate in self._estimates:
            if known is got:  # the runtime returns the same object for a cached trial
                return estimate
            is_unoptimized = earlier.model is candidate.model and earlier.options == _unoptimized(candidate).options
            if is_unoptimized and not any(compare_outputs(known, got).values()):
                return estimate  # the optimizers changed nothing, and measuring the regions again is slow
        errors = compare_outputs(self._want, got)
        if all(error.size <= VISIBLE / _LIMIT_DIVISOR for error in errors.values()):
            return ProviderFaults()
        estimate = self._estimate(candidate, outcome, errors)
        self._estimates.append((candidate, got, estimate))
        return estimate

    def is_float16_rounding(self, candidate: Variant, outcome: Outcome) -> bool:
        """Return True if the outputs differ moderately, and only because the slight errors of float16 nodes add up."""
        got = outcome.outputs(self._sample) or {}
        for name, error in compare_outputs(self._want, got).items():
            is_half = self._precision_of(name) is Precision.HALF
            if is_half and error.is_discrete and not error.structural:
                continue  # rounding flips the labels of near ties
            if error.size > (GROSS if is_half else VISIBLE / _LIMIT_DIVISOR):
                return False
        regions = self.estimate(candidate, outcome).regions
        if regions is None or any(region.error.loss > GROSS for region in regions.wrong):
            return False
        if candidate.level is Level.DISABLE:
            return all(one.dtype == np.float16 and one.error.size <= REDUCED_PRECISION_LIMIT for one in regions.wrong)

        # A change of layout can make one region of a whole backbone. So judge the single nodes of the unoptimized
        # model, and require that the optimizers add little.
        unoptimized = _unoptimized(candidate)
        its_outcome = unoptimized.run([self._sample])
        its_outputs = its_outcome.outputs(self._sample)
        if its_outputs is None or worst_output(its_outputs, got)[1].size > REDUCED_PRECISION_LIMIT:
            return False
        is_faulty = self.estimate(unoptimized, its_outcome).is_faulty
        return not is_faulty or self.is_float16_rounding(unoptimized, its_outcome)

    @cached_property
    def _flat(self) -> Model:
        """The model with its functions inlined and each If replaced by the branch that the sample takes."""
        return take_all_branches(self._runtime, self._model.inlined, self._sample)

    def _estimate(self, candidate: Variant, outcome: Outcome, errors: dict[str, Difference]) -> ProviderFaults:
        is_narrow = candidate.options.provider.is_device and narrow.is_narrow(self._runtime, self._runtime.provider)
        limits = {name: self._limit(name, is_narrow=is_narrow) for name in errors}
        if all(error.size <= limits[name] / _LIMIT_DIVISOR for name, error in errors.items()):
            return ProviderFaults()

        regions = self._regions(candidate)
        judge = _RegionsOnProvider(self._runtime, self._flat, self._sample, self._seconds, candidate.options, is_narrow)
        judge.prepare([regions])
        results = judge.judge(regions, reshaped=True)
        if results and (node := self._first_random_node(results)):
            reason = f"the provider generates different random numbers than the CPU for {node}"
            return ProviderFaults(outputs=UnexplainedOutputs(inconclusive=[reason]))

        outputs = OutputJudge(self._runtime, self._model, self._sample, self._want, floors=limits)
        suspects = _suspects(results) if results else []
        if results and self._model.without_activation_rounding is not self._model:
            rounding = [one for one in suspects if _rounds_activations(results.regions, one.tensor)]
            has_new_nan = any(error.loss == math.inf and not error.structural for error in errors.values())
            if not (rounding or has_new_nan):
                return ProviderFaults(needs_full_precision=True)
            suspects = rounding or suspects
        is_faulty = partial(self._is_faulty, judge.wrong_results, outputs, limits)
        are_faulty = self._runtime.map(is_faulty, suspects)
        wrong = [suspect for suspect, faulty in zip(suspects, are_faulty, strict=True) if faulty]
        if wrong:
            return ProviderFaults(results, wrong)

        # No single region is faulty, but the outputs may still be beyond both their limit and their noise.
        got = outcome.outputs(self._sample) or {}
        too_large = _beyond(errors, limits)
        estimate = outputs.by_own_noise(got, too_large) if too_large else UnexplainedOutputs()
        # One ULP seldom flips a quantizer, so the own noise of a quantized output says too little. In float16 it is not
        # so: injecting errors there would round tensors that the CPU keeps in float32, and so explain real faults.
        is_quantized = all(self._precision_of(name) is Precision.QUANTIZED for name in estimate.unexplained)
        if results and (is_quantized and not results.wrong if estimate.unexplained else estimate.inconclusive):
            # Any rounding moves these outputs far. Accept them if the regions' measured errors explain the difference.
            upstream = outputs.by_rounding_upstream(got, too_large, results)
            if not (upstream.unexplained or upstream.inconclusive):
                estimate = UnexplainedOutputs()
        return ProviderFaults(results, outputs=estimate)

    def _limit(self, output: str, *, is_narrow: bool) -> float:
        """Return the max relative error allowed in an output. `is_narrow` says the provider uses less than float32."""
        if is_narrow or self._precision_of(output) is not Precision.SINGLE:
            return REDUCED_PRECISION_LIMIT
        return VISIBLE

    def _regions(self, candidate: Variant) -> Regions:
        """Split the model into one region per node, except that nodes which an optimizer fuses stay together.

        That way they are fused again when the region runs on the provider.
        """
        candidate_model = self._flat
        if candidate.model is not self._model:
            candidate_model = take_all_branches(self._runtime, candidate.model.inlined, self._sample)
        regions = EveryRegion(self._flat, candidate_model)
        if candidate.level is Level.DISABLE:
            return regions
        # Also look at what the CPU's optimizers fuse, because a provider that changes the layout renames tensors, and
        # one that compiles saves no graph. Stop at `extended`, since higher levels add the CPU's own layout changes.
        on_cpu = replace(candidate.options, provider=Provider())
        if on_cpu.level is not Level.BASIC:
            on_cpu = replace(on_cpu, level=Level.EXTENDED)
        fused_on_provider = self._fused_away(candidate.model, candidate.options)
        fused_on_cpu = self._fused_away(candidate.model, on_cpu)
        return regions.without(fused_on_provider | fused_on_cpu)

    def _fused_away(self, model: Model, options: SessionOptions) -> set[str]:
        """Return the tensors that disappear from the graph when it is optimized with `options`."""
        after = self._runtime.run(model, (), options, save=True).graph
        if after is None:
            return set()
        before = self._runtime.run(model, (), replace(options, level=Level.DISABLE), save=True).graph
        return set(before.index.producer).difference(after.index.producer) if before else set()

    def _first_random_node(self, results: RegionResults) -> str | None:
        """Return the output tensor of the first wrong region that contains a random operator, or None if none does."""
        nodes = self._flat.index.nodes
        for wrong in results.wrong:
            if any(tags.is_random(nodes[i]) for i in results.regions.nodes(self._flat, [wrong.tensor])):
                return wrong.tensor
        return None

    def _is_faulty(self, results: Values, outputs: OutputJudge, limits: dict[str, float], suspect: Measurement) -> bool:
        """Return True if the provider's result for one region, substituted into the CPU's run, makes an output wrong.

        A result that cannot be substituted, or that makes the run fail, also counts as faulty.
        """
        result = results[suspect.tensor]
        if suspect.error.structural or not can_cut(result):
            return True
        replaced = {suspect.tensor: result}
        sample = Sample("", {**self._sample.values, **replaced})
        got = self._runtime.run_uncached(propagation.with_values(self._flat, replaced), [sample]).outputs(sample)
        if got is None:
            return True
        errors = compare_outputs(self._want, got)
        if suspect.error.loss > GROSS:
            return any(error.size > limits[name] / _LIMIT_DIVISOR for name, error in errors.items())
        too_large = _beyond(errors, limits)
        return bool(too_large and outputs.by_own_noise(got, too_large).unexplained)


class _RegionsOnProvider(RegionJudge):
    """A region judge that runs regions on the provider, and keeps the result tensors of the wrong regions."""

    def __init__(
        self, runtime: Runtime, model: Model, sample: Sample, seconds: float, options: SessionOptions, is_narrow: bool
    ) -> None:
        super().__init__(runtime, model, sample, {}, seconds=seconds, options=options)
        self._is_narrow = is_narrow
        self.wrong_results: dict[str, Any] = {}

    def _compare_with_noise(self, regions: Regions, results: Values) -> dict[str, Measurement]:
        measurements = super()._compare_with_noise(regions, results)
        wrong = [name for name, found in measurements.items() if found.is_wrong]
        if rounded := [name for name in wrong if _rounds_activations(regions, name)]:
            model = regions.apart(regions.baseline, rounded, self._values)
            sample = Sample("", feeds(model, self._values))
            limit = RoundingLimit(self._runtime, model, [sample])
            for name in rounded:
                is_right = limit.explains(sample, result_name(name), results[name])
                measurements[name] = replace(measurements[name], is_wrong=not is_right)
        self.wrong_results |= {name: results[name] for name, found in measurements.items() if found.is_wrong}
        return measurements

    def _computes_in_half(self, regions: Regions, target: str) -> bool:
        return self._is_narrow or super()._computes_in_half(regions, target)

    def _perhaps_renamed(self, results: RegionResults, *, reshaped: bool) -> set[str]:
        """Return an empty set. Both sides are cut from the model file, so no optimizer has reused a name."""
        return set()


def _rounds_activations(regions: Regions, target: str) -> bool:
    """Return True if the region of `target` has a MatMulNBits that may round its input."""
    nodes = regions.baseline.index.contents(regions.nodes(regions.baseline, [target]))
    return any(map(may_round_its_input, nodes))


def _unoptimized(candidate: Variant) -> Variant:
    """Return a copy of the candidate that runs on the same provider with optimization disabled."""
    return replace(candidate, options=replace(candidate.options, level=Level.DISABLE))


def _suspects(results: RegionResults) -> list[Measurement]:
    """Return up to `_MAX_SUSPECTS` regions with the largest errors beyond their noise, in execution order."""
    clear = [found for found in results.wrong if found.error.size > VISIBLE / _LIMIT_DIVISOR]
    worst = sorted(clear, key=lambda found: -found.error.size)[:_MAX_SUSPECTS]
    return [found for found in clear if found in worst]


def _beyond(errors: dict[str, Difference], limits: dict[str, float]) -> dict[str, Difference]:
    """Return the entries of `errors` that exceed the limit of their output."""
    return {name: error for name, error in errors.items() if error.size > limits[name]}
