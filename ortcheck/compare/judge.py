"""Runs a comparison and decides, for each sample, whether the candidate is correct.

No fixed tolerance on outputs separates faults from rounding. A correct speech model can differ by half its norm between
optimization levels, while a weight that is wrong by 1% can change a classifier's output by only 1e-6. So each sample
goes through up to three stages:

    1. Compare the outputs. A failure is a mismatch, and nearly equal outputs are correct.
    2. Compare each region of the graph that the optimizer rewrote with that region's own rounding noise (`regions/`).
    3. If every region is correct, check that their rounding errors explain the outputs' difference (`by_output.py`).
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from ortcheck.compare import evidence
from ortcheck.compare.by_output import OutputJudge, UnexplainedOutputs
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.metrics.difference import VISIBLE, Difference, compare_outputs, worst_of, worst_output
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions import failures
from ortcheck.compare.regions.judge import RegionJudge, RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.on_provider import ProviderJudge
from ortcheck.compare.rounding import precision
from ortcheck.compare.rounding.noise import MARGIN, NEGLIGIBLE
from ortcheck.errors import UncheckedError
from ortcheck.results import Origin, percent
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values

logger = logging.getLogger(__name__)

# How many samples are judged in parallel. It is fixed, so that the report does not depend on --jobs.
_BATCH_SIZE = 4


def compare(comparison: Comparison, *, stop_early: bool = False) -> Judgement:
    """Run the baseline and the candidate, and return the judgement of every sample.

    With `stop_early`, the samples after the first mismatch that visibly changes an output go to `Judgement.skipped`.
    """
    return compare_all([comparison], stop_early=stop_early)[0]


def compare_all(comparisons: Sequence[Comparison], *, stop_early: bool = False) -> list[Judgement]:
    """Return a judgement for each of several comparisons that differ only in their candidate.

    This is faster than separate calls of `compare`, because the baseline's intermediate tensors are fetched once.
    """
    *others, last = comparisons
    # Start the last candidate first. It has the highest level, so it takes longest, and the others may reuse its run.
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
    """Return a reason if the samples never exercised some rewritten graph region, or None if they were sufficient.

    A region is not exercised if it only sees empty tensors, NaN or a constant. Edge-case samples do not count. This may
    run more trials.
    """
    judge = _judge_for(judgement.comparison, judgement.baseline)
    return judge.why_untested(judgement.candidate)


@dataclass(eq=False)
class _CandidateRun:
    """One candidate's outcome, with the mismatches and inconclusive samples found in it so far."""

    comparison: Comparison
    outcome: Outcome
    mismatches: dict[Sample, list[Mismatch]] = field(default_factory=dict)
    """The mismatches of each sample that has been decided. A correct sample has an empty list."""
    inconclusive: dict[Sample, str] = field(default_factory=dict)
    rejected: dict[Sample, dict[str, str]] = field(default_factory=dict)
    """For each sample, the outputs that exceed the comparison's tolerance. Empty if there is no tolerance."""
    float16_rounding: dict[Sample, Mismatch] = field(default_factory=dict)

    def is_settled(self, sample: Sample) -> bool:
        return sample in self.mismatches

    def mark_right(self, sample: Sample) -> None:
        self.mismatches[sample] = []

    @property
    def is_visibly_wrong(self) -> bool:
        """Whether any mismatch found so far changes an output by more than `VISIBLE`."""
        found = chain.from_iterable(self.mismatches.values())
        return any(mismatch.effect.size > VISIBLE for mismatch in found)


class _Judge:
    """The judge of any number of CPU candidates against one run of the baseline."""

    def __init__(self, comparison: Comparison, baseline: Outcome) -> None:
        self._runtime = comparison.runtime
        self._model = comparison.baseline.model
        self._tolerance = comparison.tolerance
        self._memo = comparison.memo
        self._baseline = baseline
        self._samples = baseline.accepted(comparison.samples)

    def examine(self, runs: Sequence[_CandidateRun], *, stop_early: bool) -> None:
        """Decide each sample for each candidate that loaded, and record the results in `runs`."""
        loaded = [run for run in runs if not run.outcome.failure]
        for run in loaded:
            self._settle_by_outputs(run)
        pending = [sample for sample in self._samples if not all(run.is_settled(sample) for run in loaded)]
        # The first sample is a batch of its own, so that `stop_early` can skip all the others.
        first, rest = pending[:1], pending[1:]
        for batch in [first, *_batches_of(rest, _BATCH_SIZE)]:
            continuing = [run for run in loaded if not (stop_early and run.is_visibly_wrong)]
            self._settle_batch(batch, continuing)

    def judgement(self, run: _CandidateRun) -> Judgement:
        """Build the judgement of one candidate from the results that `examine` recorded."""
        if run.outcome.failure:
            mismatches = [self._failed(run, run.outcome.failure, next(iter(self._samples), None))]
        else:
            mismatches = []
            for sample in self._samples:
                mismatches.extend(run.mismatches.get(sample, ()))
        inconclusive = {sample: run.inconclusive[sample] for sample in self._samples if sample in run.inconclusive}
        judged = filter(None, (self._region_results(run.outcome, sample) for sample in self._samples))
        measurements = next((results.measurements for results in judged), [])
        agreed = [sample for sample in self._samples if run.mismatches.get(sample) == [] and sample not in inconclusive]
        return Judgement(
            run.comparison,
            self._baseline,
            run.outcome,
            agreed,
            mismatches,
            inconclusive,
            skipped=[sample for sample in self._samples if not run.is_settled(sample) and sample not in inconclusive],
            measurements=measurements,
            is_by_outputs_alone=self._lacks_regions(run),
            float16_rounding=[run.float16_rounding[sample] for sample in agreed if sample in run.float16_rounding],
        )

    def why_untested(self, outcome: Outcome) -> str | None:
        """Measure regions sample by sample until all are exercised, and return a reason if they never are."""
        samples = [sample for sample in outcome.accepted(self._samples) if sample.origin is not Origin.EDGE]
        tested = evidence.Tested(samples, [self._want(sample) for sample in samples])
        for sample in samples:
            self._judge_regions(sample, [outcome])
            results = self._region_results(outcome, sample)
            if results is None:
                # The regions cannot be measured, so at least the outputs must vary.
                outputs = {other: self._want(other) for other in samples}
                return evidence.why_no_evidence(self._model, outputs, self._model)
            tested.add(results.measurements)
            if tested.why_too_little() is None:
                break
        return tested.why_too_little()

    def _lacks_regions(self, run: _CandidateRun) -> bool:
        """Return True if the candidate's graph regions should have been measured, but were not on any sample.

        For a CPU candidate without a tolerance, measuring them is attempted on at least the first sample.
        """
        ran = run.outcome.accepted(self._samples)
        if self._tolerance or not ran or not run.comparison.candidate.is_on_cpu:
            return False
        return not any(self._region_results(run.outcome, sample) for sample in ran)

    @cached_property
    def _cast_readers(self) -> frozenset[int]:
        return precision.readers_of_cast_constants(self._model)

    def _want(self, sample: Sample) -> Values:
        """Return the baseline's outputs for a sample."""
        return self._baseline.outputs(sample) or {}

    def _settle_by_outputs(self, run: _CandidateRun) -> None:
        """Decide the samples that need no look inside the graph: failures, and samples with nearly equal outputs.

        Without a tolerance the first sample is always left undecided, so that measuring its regions can find faults
        that change no output.
        """
        ran = run.outcome.accepted(self._samples)
        first_that_ran = ran[:1]
        if self._tolerance:
            outputs = {sample: (self._want(sample), run.outcome.outputs(sample) or {}) for sample in ran}
            run.rejected = self._tolerance.rejected(outputs)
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
        """Build the mismatch for the worst of the outputs that exceed the tolerance on a sample."""
        want, got, rejected = self._want(sample), run.outcome.outputs(sample) or {}, run.rejected[sample]
        # A tolerance that describes the outputs lists the worst first.
        first, description = next(iter(rejected.items()))
        names = [first] if description else list(rejected)
        differences = compare_outputs({name: want[name] for name in names}, got)
        return replace(_at_output(run, sample, differences), description=description)

    def _settle_batch(self, samples: list[Sample], runs: list[_CandidateRun]) -> None:
        """Measure the graph regions of each sample in parallel, and decide the sample for each undecided run."""

        def settle(sample: Sample) -> None:
            open_runs = [run for run in runs if not run.is_settled(sample)]
            try:
                self._judge_regions(sample, [run.outcome for run in open_runs])
                for run in open_runs:
                    run.mismatches[sample] = self._mismatches(run, sample)
            except UncheckedError as error:  # keep the results of the other samples
                for run in open_runs:
                    run.inconclusive[sample] = str(error).rstrip(".")

        self._runtime.map(settle, samples)

    def _judge_regions(self, sample: Sample, outcomes: Iterable[Outcome]) -> None:
        """Measure the rewritten regions of each outcome's graph on one sample, and cache the results."""
        # Use the graph that ran and not the file: ONNX Runtime inlines functions and widens float16 at every level.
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
        """Return the cached region measurements of a candidate on a sample, or None if there are none."""
        if not (self._baseline.graph and outcome.graph):
            return None
        return self._memo.results.get((self._baseline.graph, outcome.graph, sample))

    def _mismatches(self, run: _CandidateRun, sample: Sample) -> list[Mismatch]:
        """Return the mismatches of a sample whose regions have been measured. Record in `run` if it is inconclusive."""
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
        """Return a copy of the output's mismatch for each wrong region, with that region's nodes and error added."""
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
        """Build the mismatch for a failure of the candidate to load or run."""
        return Mismatch(
            failure.kind,
            sample,
            run.comparison.candidate.level,
            failure,
            is_before_run=run.outcome.failure is not None,
            nodes=failures.failing_nodes(failure, self._model, self._baseline.graph, run.outcome.graph),
        )


class _JudgeOnProvider(_Judge):
    """The judge of candidates on an execution provider other than the CPU, whose saved graphs do not run on the CPU."""

    def _judge_regions(self, sample: Sample, outcomes: Iterable[Outcome]) -> None:
        """Do nothing. `ProviderJudge` runs the regions later, and only if the outputs differ enough."""

    def _region_results(self, outcome: Outcome, sample: Sample) -> RegionResults | None:
        return None

    def _mismatches(self, run: _CandidateRun, sample: Sample) -> list[Mismatch]:
        got = run.outcome.outputs(sample) or {}
        new_judge = ProviderJudge(self._runtime, self._model, sample, self._baseline)
        judge = self._memo.provider_judges.setdefault((self._model, sample), new_judge)
        estimate = judge.estimate(run.comparison.candidate, run.outcome)
        if estimate.needs_full_precision and not self._tolerance:
            return _in_full_precision(run, sample)
        at_output = _at_output(run, sample, compare_outputs(self._want(sample), got))
        # Noise amplifies rounding: with float16 sums, ResNet-50 is three times as far off on it as on a photo.
        is_lenient = sample.origin is Origin.ORDINARY and not (self._tolerance or run.comparison.is_strict)
        if estimate.is_faulty and is_lenient and judge.is_float16_rounding(run.comparison.candidate, run.outcome):
            run.float16_rounding[sample] = at_output
            return []
        if estimate.regions and estimate.wrong:
            return self._at_regions(at_output, estimate.regions, estimate.wrong)
        if self._tolerance:
            return [self._beyond_tolerance(run, sample)]
        return _by_estimate(run, sample, estimate.outputs)


def _in_full_precision(run: _CandidateRun, sample: Sample) -> list[Mismatch]:
    """Compare a sample again with MatMulNBits in full precision on both sides, and return the mismatches."""
    sides = (run.comparison.baseline, run.comparison.candidate)
    baseline, candidate = (side.on(run.comparison.memo.in_float32(side.model)) for side in sides)
    judgement = compare(replace(run.comparison, baseline=baseline, candidate=candidate, samples=[sample]))
    run.inconclusive |= judgement.inconclusive
    if not (judgement.agreed or judgement.mismatches or judgement.inconclusive):
        run.inconclusive[sample] = "the model does not run with MatMulNBits in full precision"
    for accepted in judgement.float16_rounding:
        run.float16_rounding[sample] = accepted
    return judgement.mismatches


def _judge_for(comparison: Comparison, baseline: Outcome) -> _Judge:
    kind = _Judge if comparison.candidate.is_on_cpu else _JudgeOnProvider
    return kind(comparison, baseline)


def _by_estimate(run: _CandidateRun, sample: Sample, estimate: UnexplainedOutputs) -> list[Mismatch]:
    """Return a mismatch for the worst output that rounding does not explain, or an empty list if there is none.

    If the sample is inconclusive, the reason is recorded in `run`.
    """
    if estimate.unexplained:
        return [_at_output(run, sample, estimate.unexplained)]
    if estimate.inconclusive:
        run.inconclusive[sample] = estimate.inconclusive[0]
    return []


def _at_output(run: _CandidateRun, sample: Sample, differences: dict[str, Difference]) -> Mismatch:
    """Build a mismatch that is located at the output with the worst of the `differences`."""
    output, effect = worst_of(differences)
    level = run.comparison.candidate.level
    return Mismatch(effect.kind, sample, level, tensor=output, error=effect, output=output, effect=effect)


def _batches_of(samples: list[Sample], size: int) -> list[list[Sample]]:
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _log(judgement: Judgement) -> None:
    """Log one debug line with what was compared, the result, and the measurements behind it."""
    comparison = judgement.comparison
    details = [f"samples: {len(comparison.samples)}", f"rewritten regions: {len(judgement.measurements)}"]
    if judgement.measurements:
        worst = max(judgement.measurements, key=lambda found: found.error.peak / found.noise)
        ratio = worst.error.peak / worst.noise
        details.append(f"worst region: {worst.tensor}, at {ratio:.2g} times its noise (the float32 limit is {MARGIN})")
    details.append(f"outputs: max error {percent(judgement.worst_output_error())} of the largest value")
    for mismatch in judgement.mismatches[:1]:
        details.append(f"on {mismatch.sample.name if mismatch.sample else 'loading'}: {mismatch}")
    details += [f"inconclusive on {sample.name}: {reason}" for sample, reason in judgement.inconclusive.items()]
    logger.debug(
        "%s: %s of %s, against %s of %s (%s)",
        judgement.agreement.upper(),
        comparison.candidate,
        comparison.candidate.model,
        comparison.baseline,
        comparison.baseline.model,
        "; ".join(details),
    )
