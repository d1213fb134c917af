"""Compares optimized runs of a model with its unoptimized run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ortcheck.compare import evidence, precision
from ortcheck.compare.by_output import OutputJudge
from ortcheck.compare.by_region import RegionJudge, Verdict
from ortcheck.compare.difference import VISIBLE, Difference, close, compare_outputs, worst_of, worst_output
from ortcheck.compare.measurement import Activity, Measurement
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.noise import NEGLIGIBLE
from ortcheck.compare.regions import Regions
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values

_BATCH_SIZE = 4  # samples judged side by side; fixed, so that the report does not depend on --jobs


@dataclass(frozen=True)
class Tolerance:
    atol: float
    rtol: float


@dataclass(frozen=True)
class _Answer:
    """What one run showed. With neither mismatches nor doubt, it is right."""

    mismatches: list[Mismatch] = field(default_factory=list)
    doubt: str | None = None
    """Why it cannot be told."""


class Judge:
    """With a `tolerance`, outputs decide. Without, regions decide, and rounding must account for the outputs."""

    def __init__(
        self, runtime: Runtime, model: Model, samples: Sequence[Sample], tolerance: Tolerance | None = None
    ) -> None:
        self.runtime, self.model, self.samples, self.tolerance = runtime, model, tuple(samples), tolerance
        self.measurements: dict[Model, list[Measurement]] = {}
        """For each optimized graph, what its regions measured on the first sample."""
        self._answers: dict[tuple[Outcome, Sample], _Answer] = {}
        self._baseline: Outcome | None = None
        self._regions: dict[Model, Regions] = {}
        self._verdicts: dict[tuple[Model, Sample], Verdict | None] = {}
        self._known: dict[Sample, dict[bytes, Measurement]] = {}
        self._output_judges: dict[Sample, OutputJudge] = {}

    @property
    def baseline(self) -> Outcome:
        # Not `cached_property`: on Python 3.11 its one lock would make all judges take turns.
        self._baseline = self._baseline or self.runtime.run_as_shipped(self.model, self.samples)
        return self._baseline

    def mismatches(self, outcome: Outcome) -> list[Mismatch]:
        return self.examine([outcome])[0]

    def examine(self, outcomes: Sequence[Outcome]) -> list[list[Mismatch]]:
        """The mismatches of each outcome, on those of its samples that the unoptimized model accepts.

        Once an outcome is plainly wrong, its regions are not judged on further samples.
        """
        open_questions = self._answer_by_outputs(outcomes)
        pending = [sample for sample in self.samples if open_questions.get(sample)]
        first, rest = pending[:1], pending[1:]  # a plain fault on the first sample spares the others
        for batch in [first, *(rest[start : start + _BATCH_SIZE] for start in range(0, len(rest), _BATCH_SIZE))]:
            settled = set(filter(self._is_plainly_wrong, outcomes))
            jobs = [
                partial(self._answer_by_regions, sample, [o for o in open_questions[sample] if o not in settled])
                for sample in batch
            ]
            self.runtime.map(lambda job: job(), jobs)
        return [self._mismatches_of(outcome) for outcome in outcomes]

    def doubts(self, outcome: Outcome) -> dict[Sample, str]:
        """After `examine`: the samples on which the outcome is neither right nor wrong, with the reason."""
        answers = {sample: self._answers.get((outcome, sample), _Answer()) for sample in self.samples}
        return {sample: answer.doubt for sample, answer in answers.items() if answer.doubt}

    def why_untested(self, outcome: Outcome) -> str | None:
        """Set if there is a rewritten region that no ordinary or given sample gave anything to work on."""
        usual = [s for s in self._judged_samples(outcome) if s.origin != Origin.EDGE and outcome.outputs(s) is not None]
        idle_states = {Activity.NAN}
        if evidence.ignores_its_inputs(self.baseline, usual):
            idle_states.add(Activity.FLAT)
        idle: list[Measurement] = []
        for sample in usual:
            self._judge_regions(sample, [outcome])
            verdict = self._verdict(outcome, sample)
            if verdict is None:
                return evidence.why_no_numbers([self._want(other) for other in usual])
            idle_here = {
                measurement.tensor: measurement
                for measurement in verdict.measurements
                if measurement.activity in idle_states
            }
            idle = list(idle_here.values()) if sample is usual[0] else [r for r in idle if r.tensor in idle_here]
            if not idle:
                return None
        return evidence.why_idle(idle[0]) if idle else None

    def _judged_samples(self, outcome: Outcome) -> list[Sample]:
        """Those that the outcome has run, and that the unoptimized model accepts."""
        return [s for s in self.samples if s in outcome.runs and self.baseline.outputs(s) is not None]

    def _mismatches_of(self, outcome: Outcome) -> list[Mismatch]:
        if outcome.failure:
            valid = (sample for sample in self.samples if self.baseline.outputs(sample) is not None)
            return [self._failed(outcome, outcome.failure, next(valid, None))]
        answers = (self._answers.get((outcome, sample), _Answer()) for sample in self.samples)
        return [mismatch for answer in answers for mismatch in answer.mismatches]

    def _is_plainly_wrong(self, outcome: Outcome) -> bool:
        return not outcome.failure and any(mismatch.effect.size > VISIBLE for mismatch in self._mismatches_of(outcome))

    def _answer_by_outputs(self, outcomes: Iterable[Outcome]) -> dict[Sample, list[Outcome]]:
        """Settle what the outputs alone can tell. For each sample, the outcomes that are left open."""
        open_questions: dict[Sample, list[Outcome]] = {}
        for outcome in outcomes:
            samples = self._judged_samples(outcome)
            first = next((sample for sample in samples if outcome.outputs(sample) is not None), None)
            for sample in samples:
                if (outcome, sample) in self._answers:
                    continue
                got = outcome.result(sample)
                if isinstance(got, Failure):
                    self._answers[outcome, sample] = _Answer([self._failed(outcome, got, sample)])
                elif self._outputs_suffice(sample, got, is_first=sample is first):
                    self._answers[outcome, sample] = _Answer()
                else:
                    open_questions.setdefault(sample, []).append(outcome)
        return open_questions

    def _outputs_suffice(self, sample: Sample, got: Values, *, is_first: bool) -> bool:
        """Whether a run is right with no look at its regions. They are always judged once, for faint faults."""
        if self.tolerance:
            return not self._beyond_tolerance(sample, got)
        return not is_first and worst_output(self._want(sample), got)[1].size <= NEGLIGIBLE

    def _beyond_tolerance(self, sample: Sample, got: Values) -> dict[str, Difference]:
        assert self.tolerance
        atol, rtol = self.tolerance.atol, self.tolerance.rtol
        beyond = {name: want for name, want in self._want(sample).items() if not close(want, got.get(name), atol, rtol)}
        return compare_outputs(beyond, got)

    def _want(self, sample: Sample) -> Values:
        return self.baseline.outputs(sample) or {}

    def _answer_by_regions(self, sample: Sample, outcomes: list[Outcome]) -> None:
        try:
            self._judge_regions(sample, outcomes)
            for outcome in outcomes:
                self._answers[outcome, sample] = self._answer(outcome, sample)
        except UncheckedError as error:  # what other samples showed must not be lost with this one
            for outcome in outcomes:
                self._answers.setdefault((outcome, sample), _Answer(doubt=str(error).rstrip(".")))

    def _judge_regions(self, sample: Sample, outcomes: Iterable[Outcome]) -> None:
        # The graph that ran, not the file: ONNX Runtime inlines functions and widens float16 at every level.
        reference = self.baseline.graph
        graphs = {o.graph: o for o in outcomes if o.graph and (o.graph, sample) not in self._verdicts}
        if reference is None or not graphs:
            return
        local = RegionJudge(
            self.runtime,
            reference,
            sample,
            self._known.setdefault(sample, {}),
            cast_readers=precision.readers_of_cast_constants(self.model),
            seconds=self.baseline.seconds.get(sample, 0),
        )
        regions = {graph: self._regions_of(reference, graph) for graph in graphs}
        local.prepare(regions.values())
        for graph, outcome in graphs.items():
            _, effect = worst_output(self._want(sample), outcome.outputs(sample) or {})
            verdict = local.judge(regions[graph], reshaped=bool(effect.structural))
            self._verdicts[graph, sample] = verdict
            if verdict:
                self.measurements.setdefault(graph, verdict.measurements)

    def _regions_of(self, reference: Model, graph: Model) -> Regions:
        if graph not in self._regions:
            self._regions[graph] = Regions(reference, graph)
        return self._regions[graph]

    def _verdict(self, outcome: Outcome, sample: Sample) -> Verdict | None:
        return self._verdicts.get((outcome.graph, sample)) if outcome.graph else None

    def _answer(self, outcome: Outcome, sample: Sample) -> _Answer:
        want, got = self._want(sample), outcome.outputs(sample) or {}
        verdict = self._verdict(outcome, sample)
        if verdict and verdict.wrong:
            at_output = _at_output(sample, compare_outputs(want, got))
            return _Answer([self._at_region(at_output, verdict, measurement) for measurement in verdict.wrong])
        if self.tolerance:
            return _Answer([_at_output(sample, self._beyond_tolerance(sample, got))])
        judge = self._output_judges.setdefault(sample, OutputJudge(self.runtime, self.model, sample, want))
        account = judge.account(got, outcome.graph, verdict)
        if account.unexplained:
            return _Answer([_at_output(sample, account.unexplained)])
        return _Answer(doubt=next(iter(account.doubts), None))

    def _at_region(self, at_output: Mismatch, verdict: Verdict, measurement: Measurement) -> Mismatch:
        nodes = verdict.regions.tags(measurement.tensor, self.model)
        return replace(
            at_output, nodes=nodes, tensor=measurement.tensor, error=measurement.error, noise=measurement.noise
        )

    def _failed(self, outcome: Outcome, failure: Failure, sample: Sample | None) -> Mismatch:
        """With the nodes behind the one that the message names."""
        nodes = tags.within(node for node in self.model.index.nodes if failure.node and node.name == failure.node)
        if not nodes and failure.node and outcome.graph and self.baseline.graph:
            index, regions = outcome.graph.index, Regions(self.baseline.graph, outcome.graph)
            pending = [i for i, node in enumerate(index.nodes) if node.name == failure.node][:1]
            while pending and not nodes:
                results = index.nodes[pending.pop()].output
                nodes = frozenset().union(*(regions.tags(name, self.model) for name in results if name in regions.cuts))
                pending += [i for name in results for i in index.consumers.get(name, ())]
        return Mismatch(failure.kind, sample, failure, nodes, is_before_run=outcome.failure is not None)


def _at_output(sample: Sample, differences: dict[str, Difference]) -> Mismatch:
    output, effect = worst_of(differences)
    return Mismatch(effect.kind, sample, tensor=output, error=effect, output=output, effect=effect)
