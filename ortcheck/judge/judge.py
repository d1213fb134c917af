"""Compares optimized runs of a model with its unoptimized run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.judge import noise
from ortcheck.judge.difference import EPS, PLAIN, Difference, close, compare, worst_output
from ortcheck.judge.local import LocalJudge, Reading, Verdict
from ortcheck.judge.regions import Regions
from ortcheck.judge.symptom import Symptom
from ortcheck.results import CPU
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values

_WAVE = 4  # samples judged side by side, after the first; fixed, so that the report does not depend on --jobs


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float


class Judge:
    """With a `tolerance`, outputs decide. Without, regions decide, and outputs only say how much a fault matters."""

    def __init__(
        self, runtime: Runtime, model: Model, samples: Sequence[Sample], tolerance: Tolerance | None = None
    ) -> None:
        self.runtime, self.model, self.samples, self.tolerance = runtime, model, tuple(samples), tolerance
        self.readings: dict[Model, list[Reading]] = {}
        """For each optimized graph, what its regions measured on the first sample."""
        self._symptoms: dict[tuple[Outcome, Sample], list[Symptom]] = {}
        self._baseline: Outcome | None = None
        self._known: dict[Sample, dict[bytes, Reading]] = {}

    @property
    def baseline(self) -> Outcome:
        # Not `cached_property`: on Python 3.11 its one lock would make all judges take turns.
        self._baseline = self._baseline or self.runtime.run_as_shipped(self.model, self.samples)
        return self._baseline

    def symptoms(self, outcome: Outcome) -> list[Symptom]:
        return self.examine([outcome])[0]

    def examine(self, outcomes: Sequence[Outcome]) -> list[list[Symptom]]:
        """The symptoms of each outcome, on those of its samples that the unoptimized model accepts.

        Once an outcome is plainly wrong, its regions are not judged on further samples.
        """
        valid = [sample for sample in self.samples if self.baseline.outputs(sample) is not None]
        split: dict[Model, Regions] = {}
        work: dict[Sample, list[tuple[Outcome, Regions | None]]] = {sample: [] for sample in valid}
        for outcome in outcomes:
            first = next((s for s in valid if s in outcome.runs and outcome.outputs(s) is not None), None)
            for sample in (s for s in valid if s in outcome.runs and (outcome, s) not in self._symptoms):
                evident = self._by_outputs(outcome, sample, is_first=sample is first)
                if evident is not None:
                    self._symptoms[outcome, sample] = evident
                elif outcome.graph is None or self.baseline.graph is None:
                    work[sample].append((outcome, None))
                else:
                    if outcome.graph not in split:
                        split[outcome.graph] = Regions(self.baseline.graph, outcome.graph)
                    work[sample].append((outcome, split[outcome.graph]))
        pending, plain = [sample for sample in valid if work[sample]], set[Outcome]()
        for start in range(1 - _WAVE, len(pending), _WAVE):
            wave = pending[max(start, 0) : start + _WAVE]
            self.runtime.map(lambda s: self._by_regions(s, [job for job in work[s] if job[0] not in plain]), wave)
            found = ((outcome, self._symptoms.get((outcome, s), ())) for outcome in outcomes for s in wave)
            plain.update(outcome for outcome, seen in found if any(s.effect.size > PLAIN for s in seen))
        return [
            [self._failed(outcome, outcome.failure, next(iter(valid), None))]
            if outcome.failure
            else [symptom for sample in valid for symptom in self._symptoms.get((outcome, sample), ())]
            for outcome in outcomes
        ]

    def _by_outputs(self, outcome: Outcome, sample: Sample, *, is_first: bool) -> list[Symptom] | None:
        """None where the outputs alone cannot tell."""
        want, got = self.baseline.outputs(sample) or {}, outcome.result(sample)
        if isinstance(got, Failure):
            return [self._failed(outcome, got, sample)]
        if self.tolerance:
            accepted = all(close(want[name], got.get(name), self.tolerance.atol, self.tolerance.rtol) for name in want)
            return [] if accepted else None
        return None if is_first or worst_output(want, got)[1].size > noise.MARGIN * EPS else []

    def _by_regions(self, sample: Sample, work: list[tuple[Outcome, Regions | None]]) -> None:
        # The graph that ran, not the file: ONNX Runtime inlines functions and widens float16 at every level.
        reference, known = self.baseline.graph or self.model, self._known.setdefault(sample, {})
        all_halves, seconds = noise.casts_constants_to_half(self.model), self.baseline.seconds.get(sample, 0)
        local = LocalJudge(self.runtime, reference, sample, known, all_halves=all_halves, seconds=seconds)
        local.prepare(regions for _, regions in work if regions)
        for outcome, regions in work:
            want, got = self.baseline.outputs(sample) or {}, outcome.outputs(sample) or {}
            output, effect = worst_output(want, got)
            whole = Symptom(effect.kind, sample, tensor=output, error=effect, output=output, effect=effect)
            verdict = local.judge(regions, reshaped=bool(effect.mismatch)) if regions else None
            if verdict and outcome.graph:
                self.readings.setdefault(outcome.graph, verdict.readings)
            found = [
                replace(
                    whole,
                    nodes=verdict.regions.tags(r.tensor, self.model),
                    tensor=r.tensor,
                    error=r.error,
                    noise=r.noise,
                )
                for r in (verdict.wrong if verdict else ())
                if verdict
            ]
            if not found and (self.tolerance or not self._explains(verdict, outcome, sample, effect)):
                found = [whole]
            self._symptoms[outcome, sample] = found

    def _explains(self, verdict: Verdict | None, outcome: Outcome, sample: Sample, effect: Difference) -> bool:
        """Whether rounding accounts for the outputs, given that no region is known to be wrong."""
        if effect.size <= noise.MARGIN * EPS:
            return True
        got = outcome.outputs(sample) or {}
        if verdict and outcome.graph:
            if effect.size <= PLAIN:
                return True
            # The regions were cut from a saved copy, which must be what ran.
            again = self.runtime.run(outcome.graph, [sample]).outputs(sample)
            if again is not None and worst_output(got, again)[1].size <= min(effect.size, 1) / noise.MARGIN:
                # If every region is exact, nothing was rounded: the sign of a zero, say, has changed.
                return any(reading.error for reading in verdict.readings)
        return self._within_jitter(sample, got)

    def _within_jitter(self, sample: Sample, got: Values) -> bool:
        """The last resort: compare each output with how far it moves when inputs and weights do, by one bit."""
        want, random = self.baseline.outputs(sample) or {}, np.random.default_rng(0)
        draws = [Sample("", {name: noise.jitter(v, random) for name, v in sample.values.items()}) for _ in range(4)]
        outcome = self.runtime.run_afresh(noise.jitter_constants(self.model, noise.is_weight), draws)
        runs = [outputs for draw in draws if (outputs := outcome.outputs(draw))]
        # Another provider has other kernels, which approximate functions in other ways.
        floor = max(noise.least_for(self.model), PLAIN if self.runtime.provider.name != CPU else 0)
        return all(
            compare(value, got.get(name)).size
            <= max([floor, *(noise.MARGIN * compare(value, run[name]).size for run in runs)])
            for name, value in want.items()
        )

    def _failed(self, outcome: Outcome, failure: Failure, sample: Sample | None) -> Symptom:
        """With the nodes behind the one that the message names."""
        nodes = tags.within(node for node in self.model.index.nodes if failure.node and node.name == failure.node)
        if not nodes and failure.node and outcome.graph and self.baseline.graph:
            index, regions = outcome.graph.index, Regions(self.baseline.graph, outcome.graph)
            pending = [i for i, node in enumerate(index.nodes) if node.name == failure.node][:1]
            while pending and not nodes:
                results = index.nodes[pending.pop()].output
                nodes = frozenset().union(*(regions.tags(name, self.model) for name in results if name in regions.cuts))
                pending += [i for name in results for i in index.consumers.get(name, ())]
        return Symptom(failure.kind, sample, failure, nodes, is_before_run=outcome.failure is not None)
