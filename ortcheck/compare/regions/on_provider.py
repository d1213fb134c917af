"""Judges a run on another provider against the CPU's. There every node has another kernel, so every region is run.

A provider may approximate. So a region that is beyond its noise is a fault only if it alone moves an output plainly.
"""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from ortcheck.compare.by_output import OutputJudge, UnexplainedOutputs
from ortcheck.compare.metrics.difference import GROSS, VISIBLE, VISIBLE_IF_QUANTIZED, Difference, compare_outputs
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.regions.judge import RegionJudge, RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.split import EveryRegion, Regions, can_cut
from ortcheck.compare.rounding import narrow, precision, propagation
from ortcheck.compare.rounding.precision import Precision
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.results import Level
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.variant import Variant

PLAIN_IF_NARROW = VISIBLE_IF_QUANTIZED
"""Of an output's peak, where the model or the provider computes in less than float32. Otherwise it is `VISIBLE`."""
_FAINTER = 10  # how many times less a grossly wrong region need move an output, as it is no approximation
_MAX_SUSPECTS = 64  # each takes a run of the model on the CPU


@dataclass(frozen=True)
class ProviderFaults:
    """The regions that are at fault, in running order. Without any, what is left to say of the outputs."""

    regions: RegionResults | None = None
    wrong: list[Measurement] = field(default_factory=list)
    outputs: UnexplainedOutputs = field(default_factory=UnexplainedOutputs)


class ProviderJudge:
    """Judges what candidates give on one sample, against the `reference` outcome of `model` on the CPU."""

    def __init__(self, runtime: Runtime, model: Model, sample: Sample, baseline: Outcome) -> None:
        self._runtime = runtime
        self._model = model
        self._sample = sample
        self._want = baseline.outputs(sample) or {}
        self._seconds = baseline.seconds.get(sample, 0)
        self._estimates: list[tuple[Values, ProviderFaults]] = []
        self._precision_of = cache(lambda output: precision.of_output(self._flat, output))

    def estimate(self, candidate: Variant, outcome: Outcome) -> ProviderFaults:
        """`outcome` is that of the candidate."""
        got = outcome.outputs(self._sample) or {}
        for known, estimate in self._estimates:
            if known is got:  # the runtime gives the same outputs for the same trial
                return estimate
        errors = compare_outputs(self._want, got)
        if all(error.size <= VISIBLE / _FAINTER for error in errors.values()):
            return ProviderFaults()
        estimate = self._estimate(candidate, outcome, errors)
        self._estimates.append((got, estimate))
        return estimate

    @cached_property
    def _flat(self) -> Model:
        return take_all_branches(self._runtime, self._model.inlined, self._sample)

    def _estimate(self, candidate: Variant, outcome: Outcome, errors: dict[str, Difference]) -> ProviderFaults:
        is_narrow = narrow.is_narrow(self._runtime, self._runtime.provider)
        limits = {name: self._limit(name, is_narrow=is_narrow) for name in errors}
        if all(error.size <= limits[name] / _FAINTER for name, error in errors.items()):
            return ProviderFaults()

        regions = self._regions(candidate)
        judge = _RegionsOnProvider(self._runtime, self._flat, self._sample, self._seconds, candidate.options, is_narrow)
        judge.prepare([regions])
        results = judge.judge(regions, reshaped=True)
        if results and (node := self._first_random_node(results)):
            return ProviderFaults(
                outputs=UnexplainedOutputs(doubts=[f"the provider draws other random numbers in {node}"])
            )

        outputs = OutputJudge(self._runtime, self._model, self._sample, self._want, floors=limits)
        suspects = _suspects(results) if results else []
        is_guilty = partial(self._is_faulty, judge.wrong_results, outputs, limits)
        wrong = [
            found for found, faulty in zip(suspects, self._runtime.map(is_guilty, suspects), strict=True) if faulty
        ]
        if wrong:
            return ProviderFaults(results, wrong)

        got = outcome.outputs(self._sample) or {}
        plain = _beyond(errors, limits)
        estimate = outputs.by_own_noise(got, plain) if plain else UnexplainedOutputs()
        if results and estimate.doubts and not estimate.unexplained:
            # Any rounding moves these outputs far. If the regions' own is enough for that, nothing is hidden.
            upstream = outputs.by_rounding_upstream(got, plain, results)
            if not (upstream.unexplained or upstream.doubts):
                estimate = UnexplainedOutputs()
        return ProviderFaults(results, outputs=estimate)

    def _limit(self, output: str, *, is_narrow: bool) -> float:
        if is_narrow or self._precision_of(output) is not Precision.SINGLE:
            return PLAIN_IF_NARROW
        return VISIBLE

    def _regions(self, candidate: Variant) -> Regions:
        """Each node is a region. But nodes that an optimizer makes one of stay together, to be fused there too."""
        theirs = self._flat
        if candidate.model is not self._model:
            theirs = take_all_branches(self._runtime, candidate.model.inlined, self._sample)
        regions = EveryRegion(self._flat, theirs)
        if candidate.level is Level.DISABLE:
            return regions
        # The CPU's optimizers tell too: a provider that changes the layout renames tensors, and one that compiles saves
        # no graph. The CPU's own layout comes after `extended`.
        on_cpu = replace(candidate.options, provider=Provider())
        if on_cpu.level is not Level.BASIC:
            on_cpu = replace(on_cpu, level=Level.EXTENDED)
        return regions.without(
            self._fused_away(candidate.model, candidate.options) | self._fused_away(candidate.model, on_cpu)
        )

    def _fused_away(self, model: Model, options: SessionOptions) -> set[str]:
        """The tensors that the graph has with optimization off, and not with these options."""
        after = self._runtime.run(model, (), options, save=True).graph
        if after is None:
            return set()
        before = self._runtime.run(model, (), replace(options, level=Level.DISABLE), save=True).graph
        return set(before.index.producer).difference(after.index.producer) if before else set()

    def _first_random_node(self, results: RegionResults) -> str | None:
        nodes = self._flat.index.nodes
        for wrong in results.wrong:
            if any(tags.is_random(nodes[i]) for i in results.regions.nodes(self._flat, [wrong.tensor])):
                return wrong.tensor
        return None

    def _is_faulty(self, results: Values, outputs: OutputJudge, limits: dict[str, float], suspect: Measurement) -> bool:
        """Put the provider's result for this one region into the CPU's run, and see how far the outputs move."""
        result = results[suspect.tensor]
        if suspect.error.structural or not can_cut(result):
            return True
        replaced = {suspect.tensor: result}
        sample = Sample("", {**self._sample.values, **replaced})
        got = self._runtime.run_afresh(propagation.with_values(self._flat, replaced), [sample]).outputs(sample)
        if got is None:
            return True
        errors = compare_outputs(self._want, got)
        if suspect.error.loss > GROSS:
            return any(error.size > limits[name] / _FAINTER for name, error in errors.items())
        plain = _beyond(errors, limits)
        return bool(plain and outputs.by_own_noise(got, plain).unexplained)


class _RegionsOnProvider(RegionJudge):
    """Runs the regions with the candidate's options, and keeps the results of those that are beyond their noise."""

    def __init__(
        self, runtime: Runtime, model: Model, sample: Sample, seconds: float, options: SessionOptions, is_narrow: bool
    ) -> None:
        super().__init__(runtime, model, sample, {}, seconds=seconds, options=options)
        self._is_narrow = is_narrow
        self.wrong_results: dict[str, Any] = {}

    def _weigh(self, regions: Regions, results: Values) -> dict[str, Measurement]:
        measurements = super()._weigh(regions, results)
        self.wrong_results |= {name: results[name] for name, found in measurements.items() if found.is_wrong}
        return measurements

    def _computes_in_half(self, regions: Regions, target: str) -> bool:
        return self._is_narrow or super()._computes_in_half(regions, target)

    def _perhaps_renamed(self, results: RegionResults, *, reshaped: bool) -> set[str]:
        """Both sides are cut from the file, so each name keeps its meaning."""
        return set()


def _suspects(results: RegionResults) -> list[Measurement]:
    """The worst of the regions that are beyond their noise, in running order."""
    clear = [found for found in results.wrong if found.error.size > VISIBLE / _FAINTER]
    worst = sorted(clear, key=lambda found: -found.error.size)[:_MAX_SUSPECTS]
    return [found for found in clear if found in worst]


def _beyond(errors: dict[str, Difference], limits: dict[str, float]) -> dict[str, Difference]:
    return {name: error for name, error in errors.items() if error.size > limits[name]}
