"""The question that every search asks: does this model still fail in the same way?"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ortcheck.compare.difference import QUANTIZERS, VISIBLE, VISIBLE_IF_QUANTIZED, compare_outputs
from ortcheck.compare.judge import Judge, Tolerance
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.settings import Settings
from ortcheck.graph.model import Model
from ortcheck.results import Kind
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values
from ortcheck.variants.interface import Choice, Optimizer


@dataclass(frozen=True)
class Case:
    model: Model
    samples: tuple[Sample, ...]
    """One, or none if the fault is in loading and no sample is known."""

    @property
    def values(self) -> Values:
        return self.samples[0].values

    def changed(self, model: Model | None = None, values: Values | None = None) -> "Case":
        model, old = model or self.model, self.samples[0]
        fed = {value.name for value in model.proto.graph.input}
        kept = {name: value for name, value in (old.values if values is None else values).items() if name in fed}
        # What is known of a sample goes by its identity.
        is_same = kept.keys() == old.values.keys() and all(kept[name] is old.values[name] for name in kept)
        return Case(model, (old if is_same else Sample(old.name, kept, old.origin),))

    @property
    def visible_error(self) -> float:
        """The error from which a fault in this model is plain to see."""
        return VISIBLE_IF_QUANTIZED if self.model.operators & QUANTIZERS else VISIBLE


@dataclass
class Bench:
    """Keeps one judge for each model, as a judge remembers what it has measured."""

    runtime: Runtime
    tolerance: Tolerance | None = None
    _judges: dict[object, Judge] = field(default_factory=dict)

    @classmethod
    def of(cls, runtime: Runtime, settings: Settings) -> "Bench":
        is_given = settings.atol is not None or settings.rtol is not None
        return cls(runtime, Tolerance(settings.atol or 0, settings.rtol or 0) if is_given else None)

    def judge(self, model: Model, samples: Sequence[Sample], *, measured: bool = False) -> Judge:
        """With `measured`, the user's tolerance does not apply: it is for the whole model's outputs."""
        tolerance = None if measured else self.tolerance
        key = (model.path, tuple(samples), tolerance)
        return self._judges.setdefault(key, Judge(self.runtime, model, samples, tolerance))


@dataclass(frozen=True)
class Hunt:
    bench: Bench
    optimizer: Optimizer
    choice: Choice
    mismatch: Mismatch

    def apply(self, case: Case, without: Iterable[str] = ()) -> Outcome:
        limit = self.bench.runtime.timeout
        # A search meets its hang many times, on a far smaller model.
        timeout = min(limit, max(limit / 10, 3)) if self.mismatch.kind == Kind.HANG else None
        return self.optimizer.apply(case.model, case.samples, self.choice.plus(without), timeout)

    def judge(self, case: Case) -> Judge:
        return self.bench.judge(case.model, case.samples, measured=bool(self.mismatch.nodes))

    def runs_unoptimized(self, case: Case) -> bool:
        return _failure(self.judge(case).baseline) is None

    def mismatches(self, case: Case, without: Iterable[str] = ()) -> list[Mismatch]:
        return self.judge(case).mismatches(self.apply(case, without))

    def shows(self, case: Case, without: Iterable[str] = ()) -> bool:
        failure = _failure(self.apply(case, without))
        if self.mismatch.failure:
            same = failure is not None and failure.signature == self.mismatch.failure.signature
            return same and self.runs_unoptimized(case)
        if failure or not self.runs_unoptimized(case):
            return False
        return any(map(self.mismatch.resembles, self.mismatches(case, without)))

    def visible(self, case: Case) -> float:
        """How far the optimized outputs are from the unoptimized ones. Far cheaper than judging regions."""
        if self.mismatch.failure:
            return math.inf if self.shows(case) else 0
        trials: list[Callable[[], Outcome]] = [lambda: self.judge(case).baseline, lambda: self.apply(case)]
        both = self.bench.runtime.map(lambda trial: trial(), trials)
        want, got = (outcome.outputs(case.samples[0]) for outcome in both)
        return 0 if want is None or got is None else self._distance(want, got)

    def _distance(self, want: Values, got: Values) -> float:
        """A fault that any simple comparison sees must stay so, and not slip behind a huge value."""
        differences = compare_outputs(want, got).values()
        if any(difference.size == math.inf for difference in differences):
            return math.inf
        is_overt = self.mismatch.effect.overall > VISIBLE
        return max((difference.overall if is_overt else difference.peak for difference in differences), default=0)

    def depends_on(self, culprits: Sequence[str], case: Case, least: float) -> bool:
        """Whether leaving out the culprits moves the outputs by more than `least`, or ends the failure."""
        if self.mismatch.failure:
            return not self.shows(case, culprits)
        ours, theirs = (self.apply(case, without).outputs(case.samples[0]) for without in ((), culprits))
        return ours is not None and theirs is not None and self._distance(theirs, ours) > least


def _failure(outcome: Outcome) -> Failure | None:
    return outcome.failure or next((run for run in outcome.runs.values() if isinstance(run, Failure)), None)
