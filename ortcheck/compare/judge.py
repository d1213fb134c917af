"""Answers a comparison. For each sample: the outputs first, then the regions, then an account of what still differs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ortcheck.compare import evidence, failures
from ortcheck.compare.by_output import OutputJudge, UnexplainedOutputs
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.metrics.difference import VISIBLE, Difference, compare_outputs, worst_of, worst_output
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions.judge import RegionJudge, RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.on_provider import ProviderJudge
from ortcheck.compare.rounding import precision
from ortcheck.compare.rounding.noise import MARGIN, NEGLIGIBLE
from ortcheck.errors import UncheckedError
from ortcheck.results import Origin
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values

logger = logging.getLogger(__name__)

_BATCH_SIZE = 4  # samples judged side by side; fixed, so that the report does not depend on --jobs


def compare(comparison: Comparison, *, stop_early: bool = False) -> Judgement:
    """Run both variants, and judge every sample.

    With `stop_early`, the samples after the first visible mismatch are left in `Judgement.skipped`.
    """
    return compare_all([comparison], stop_early=stop_early)[0]


def compare_all(comparisons: Sequence[Comparison], *, stop_early: bool = False) -> list[Judgement]:
    """Judge comparisons that differ only in their candidate. They fetch the reference's inner values once."""
    *others, last = comparisons
    # The last goes first: as the highest level it takes longest, and may stand in for the others.
    trials: list[Callable[[], Outcome]] = [last.run_candidate, last.run_baseline]
    trials += [other.run_candidate for other in others]
    last_outcome, baseline, *outcomes = last.runtime.map(lambda trial: trial(), trials)

    judge = _judge_for(last, baseline)
    runs = [_CandidateRun(*pair) for pair in zip(comparisons, [*outcomes, last_outcome], strict=True)]
    judge.examine(runs, stop_early=stop_early)
    judgements = [judge.judgement(run) for run in runs]
    if logger.isEnabledFor(logging.DEBUG):
        for judgement in judgements:
            _log(judgement)
    return judgements


def why_untested(judgement: Judgement) -> str | None:
    """Set if a rewritten region got nothing to work on from any ordinary or given sample. It may take trials."""
    judge = _judge_for(judgement.comparison, judgement.baseline)
    return judge.why_untested(judgement.candidate)


@dataclass(eq=False)
class _CandidateRun:
    """One candidate's outcome, and what has been found of it so far."""

    comparison: Comparison
    outcome: Outcome
    mismatches: dict[Sample, list[Mismatch]] = field(default_factory=dict)
    """For each sample that is settled. One that is right has an empty list."""
    doubts: dict[Sample, str] = field(default_factory=dict)
    rejected: dict[Sample, dict[str, str]] = field(default_factory=dict)
    """With a tolerance, the outputs that are beyond it."""

    def is_settled(self, sample: Sample) -> bool:
        return sample in self.mismatches

    def mark_right(self, sample: Sample) -> None:
        self.mismatches[sample] = []

    @property
    def is_visibly_wrong(self) -> bool:
        return any(mismatch.effect.size > VISIBLE for found in self.mismatches.values() for mismatch in found)


class _Judge:
    """Judges candidates against one run of a reference."""

    def __init__(self, comparison: Comparison, baseline: Outcome) -> None:
        self._runtime = comparison.runtime
        self._model = comparison.baseline.model
        self._tolerance = comparison.tolerance
        self._memo = comparison.memo
        self._baseline = baseline
        self._samples = baseline.accepted(comparison.samples)

    def examine(self, runs: Sequence[_CandidateRun], *, stop_early: bool) -> None:
        """Settle each sample of each run."""
        loaded = [run for run in runs if not run.outcome.failure]
        for run in loaded:
            self._settle_by_outputs(run)
        pending = [sample for sample in self._samples if not all(run.is_settled(sample) for run in loaded)]
        first, rest = pending[:1], pending[1:]  # a visible fault on the first sample spares the others
        for batch in [first, *_batches_of(rest, _BATCH_SIZE)]:
            self._settle_batch(batch, [run for run in loaded if not (stop_early and run.is_visibly_wrong)])

    def judgement(self, run: _CandidateRun) -> Judgement:
        """Gather what `examine` found of one run."""
        if run.outcome.failure:
            mismatches = [self._failed(run, run.outcome.failure, next(iter(self._samples), None))]
        else:
            mismatches = [mismatch for sample in self._samples for mismatch in run.mismatches.get(sample, ())]
        doubts = {sample: run.doubts[sample] for sample in self._samples if sample in run.doubts}
        judged = filter(None, (self._region_results(run.outcome, sample) for sample in self._samples))
        measurements = next((results.measurements for results in judged), [])
        agreed = [sample for sample in self._samples if run.mismatches.get(sample) == [] and sample not in doubts]
        return Judgement(
            run.comparison,
            self._baseline,
            run.outcome,
            agreed,
            mismatches,
            doubts,
            skipped=[sample for sample in self._samples if not run.is_settled(sample) and sample not in doubts],
            measurements=measurements,
            is_by_outputs_alone=self._lacks_regions(run),
        )

    def why_untested(self, outcome: Outcome) -> str | None:
        """Regions are judged on one sample after another, until they have had something to work on."""
        samples = [sample for sample in outcome.accepted(self._samples) if sample.origin is not Origin.EDGE]
        tested = evidence.Tested(samples, [self._want(sample) for sample in samples])
        for sample in samples:
            self._judge_regions(sample, [outcome])
            results = self._region_results(outcome, sample)
            if results is None:
                return evidence.why_no_evidence(
                    self._model, {other: self._want(other) for other in samples}, self._model
                )
            tested.add(results.measurements)
            if tested.why_too_little() is None:
                break
        return tested.why_too_little()

    def _lacks_regions(self, run: _CandidateRun) -> bool:
        """Without a tolerance, they are judged on the first sample at least."""
        ran = run.outcome.accepted(self._samples)
        if self._tolerance or not ran or not run.comparison.candidate.is_on_cpu:
            return False
        return not any(self._region_results(run.outcome, sample) for sample in ran)

    @cached_property
    def _cast_readers(self) -> frozenset[int]:
        return precision.readers_of_cast_constants(self._model)

    def _want(self, sample: Sample) -> Values:
        return self._baseline.outputs(sample) or {}

    def _settle_by_outputs(self, run: _CandidateRun) -> None:
        """Settle what needs no look at the regions: a failure is wrong, and outputs that are close enough are right.

        Without a tolerance the first sample stays open in any case, to show the faults that move no output.
        """
        ran = run.outcome.accepted(self._samples)
        first_that_ran = ran[:1]
        if self._tolerance:
            run.rejected = self._tolerance.rejected(
                {one: (self._want(one), run.outcome.outputs(one) or {}) for one in ran}
            )
        for sample in self._samples:
            got = run.outcome.result(sample)
            if isinstance(got, Failure):
                run.mismatches[sample] = [self._failed(run, got, sample)]
            elif self._tolerance:
                if not run.rejected[sample]:
                    run.mark_right(sample)
            elif sample not in first_that_ran:
                _, effect = worst_output(self._want(sample), got)
                if effect.size <= NEGLIGIBLE:
                    run.mark_right(sample)

    def _beyond_tolerance(self, run: _CandidateRun, sample: Sample) -> Mismatch:
        want, got, rejected = self._want(sample), run.outcome.outputs(sample) or {}, run.rejected[sample]
        # A tolerance that describes the outputs lists the worst first.
        first, description = next(iter(rejected.items()))
        differences = compare_outputs({name: want[name] for name in ([first] if description else rejected)}, got)
        return replace(_at_output(run, sample, differences), description=description)

    def _settle_batch(self, samples: list[Sample], runs: list[_CandidateRun]) -> None:
        def settle(sample: Sample) -> None:
            open_runs = [run for run in runs if not run.is_settled(sample)]
            try:
                self._judge_regions(sample, [run.outcome for run in open_runs])
                for run in open_runs:
                    run.mismatches[sample] = self._mismatches(run, sample)
            except UncheckedError as error:  # what other samples showed must not be lost with this one
                for run in open_runs:
                    run.doubts[sample] = str(error).rstrip(".")

        self._runtime.map(settle, samples)

    def _judge_regions(self, sample: Sample, outcomes: Iterable[Outcome]) -> None:
        """Measure the rewritten regions of these outcomes on one sample, and keep the results in the memo."""
        # The graph that ran, not the file: ONNX Runtime inlines functions and widens float16 at every level.
        baseline = self._baseline.graph
        if baseline is None:
            return
        by_graph = {outcome.graph: outcome for outcome in outcomes if outcome.graph}
        unknown = [graph for graph in by_graph if (baseline, graph, sample) not in self._memo.results]
        if not unknown:
            return
        judge = RegionJudge(
            self._runtime,
            baseline,
            sample,
            self._memo.measurements.setdefault((baseline, sample), {}),
            cast_readers=self._cast_readers,
            seconds=self._baseline.seconds.get(sample, 0),
        )
        regions = {graph: self._memo.regions_of(baseline, graph) for graph in unknown}
        judge.prepare(regions.values())
        for graph in unknown:
            _, effect = worst_output(self._want(sample), by_graph[graph].outputs(sample) or {})
            self._memo.results[baseline, graph, sample] = judge.judge(regions[graph], reshaped=bool(effect.structural))

    def _region_results(self, outcome: Outcome, sample: Sample) -> RegionResults | None:
        if not (self._baseline.graph and outcome.graph):
            return None
        return self._memo.results.get((self._baseline.graph, outcome.graph, sample))

    def _mismatches(self, run: _CandidateRun, sample: Sample) -> list[Mismatch]:
        """Decide a sample whose regions have been measured. If it cannot be decided, add a doubt to `run`."""
        want = self._want(sample)
        got = run.outcome.outputs(sample) or {}
        results = self._region_results(run.outcome, sample)
        if results and results.wrong:
            at_output = _at_output(run, sample, compare_outputs(want, got))
            return self._at_regions(at_output, results, results.wrong)
        if self._tolerance:
            return [self._beyond_tolerance(run, sample)]
        key = (self._baseline.graph or self._model, sample)
        judge = self._memo.output_judges.setdefault(key, OutputJudge(self._runtime, self._model, sample, want))
        return _by_estimate(run, sample, judge.estimate(got, run.outcome.graph, results))

    def _at_regions(self, at_output: Mismatch, results: RegionResults, wrong: Sequence[Measurement]) -> list[Mismatch]:
        is_shape_explained = at_output.effect.structural and any(region.error.structural for region in wrong)
        found = []
        for region in wrong:
            nodes = results.regions.tags(region.tensor, self._model)
            mismatch = replace(at_output, nodes=nodes, tensor=region.tensor, error=region.error, noise=region.noise)
            if is_shape_explained and not region.error.structural:
                # Another region changes the output's shape, so the output says nothing about this one.
                mismatch = replace(mismatch, kind=region.error.kind, output=region.tensor, effect=region.error)
            found.append(mismatch)
        return found

    def _failed(self, run: _CandidateRun, failure: Failure, sample: Sample | None) -> Mismatch:
        return Mismatch(
            failure.kind,
            sample,
            run.comparison.candidate.level,
            failure,
            is_before_run=run.outcome.failure is not None,
            nodes=failures.nodes_behind(failure, self._model, self._baseline.graph, run.outcome.graph),
        )


class _JudgeOnProvider(_Judge):
    """For candidates on another provider, whose saved graphs do not run on the CPU."""

    def _judge_regions(self, sample: Sample, outcomes: Iterable[Outcome]) -> None:
        """They are run only where the outputs give cause."""

    def _region_results(self, outcome: Outcome, sample: Sample) -> RegionResults | None:
        return None

    def _mismatches(self, run: _CandidateRun, sample: Sample) -> list[Mismatch]:
        got = run.outcome.outputs(sample) or {}
        new_judge = ProviderJudge(self._runtime, self._model, sample, self._baseline)
        judge = self._memo.provider_judges.setdefault((self._model, sample), new_judge)
        estimate = judge.estimate(run.comparison.candidate, run.outcome)
        if estimate.regions and estimate.wrong:
            at_output = _at_output(run, sample, compare_outputs(self._want(sample), got))
            return self._at_regions(at_output, estimate.regions, estimate.wrong)
        if self._tolerance:
            return [self._beyond_tolerance(run, sample)]
        return _by_estimate(run, sample, estimate.outputs)


def _judge_for(comparison: Comparison, baseline: Outcome) -> _Judge:
    kind = _Judge if comparison.candidate.is_on_cpu else _JudgeOnProvider
    return kind(comparison, baseline)


def _by_estimate(run: _CandidateRun, sample: Sample, estimate: UnexplainedOutputs) -> list[Mismatch]:
    """If the sample cannot be decided, this adds a doubt to `run`."""
    if estimate.unexplained:
        return [_at_output(run, sample, estimate.unexplained)]
    if estimate.doubts:
        run.doubts[sample] = estimate.doubts[0]
    return []


def _at_output(run: _CandidateRun, sample: Sample, differences: dict[str, Difference]) -> Mismatch:
    output, effect = worst_of(differences)
    level = run.comparison.candidate.level
    return Mismatch(effect.kind, sample, level, tensor=output, error=effect, output=output, effect=effect)


def _batches_of(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _log(judgement: Judgement) -> None:
    """One line: what was compared, the answer, and the figures that it rests on."""
    comparison = judgement.comparison
    details = [f"samples: {len(comparison.samples)}", f"rewritten regions: {len(judgement.measurements)}"]
    if judgement.measurements:
        worst = max(judgement.measurements, key=lambda found: found.error.peak / found.noise)
        ratio = worst.error.peak / worst.noise
        details.append(f"the worst, {worst.tensor}, has {ratio:.2g} times its noise, where float32 may have {MARGIN}")
    details.append(f"outputs are off by at most {judgement.worst_output_error():.2g} of their peak")
    for mismatch in judgement.mismatches[:1]:
        details.append(f"on {mismatch.sample.name if mismatch.sample else 'loading'}: {mismatch}")
    details += [f"doubt on {sample.name}: {reason}" for sample, reason in judgement.doubts.items()]
    logger.debug(
        "%s: %s of %s, against %s of %s (%s)",
        judgement.agreement.upper(),
        comparison.candidate,
        comparison.candidate.model,
        comparison.baseline,
        comparison.baseline.model,
        "; ".join(details),
    )
