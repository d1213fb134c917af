"""Runs a model as a server does, and compares the results with single runs on one thread."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.compare.metrics.tolerance import Tolerance
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values
from ortcheck.variants.variant import Recorded

Results = dict[Sample, list[Values | Failure]]


@dataclass(frozen=True, eq=False)
class Replay:
    """One multi-threaded session that gets each sample repeatedly. It runs when its results are first needed.

    The samples run backwards and then forwards. So the sizes change between requests, and each size recurs, which is
    when ONNX Runtime starts to use its memory pattern.
    """

    runtime: Runtime
    model: Model
    options: SessionOptions
    samples: Sequence[Sample]
    tolerance: Tolerance | None = None
    concurrency: int = 1
    rounds: int = 1
    """How many times the samples run backwards and forwards."""
    extras: Sequence[Sample] = ()
    """Samples that run once at the end, and are not compared. They share the session to save loading the model."""
    _runs: Results = field(default_factory=dict, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def runs(self) -> Results:
        """Return every result of each sample. A sample has none if the process crashed or hung before it ran."""
        with self._lock:
            if not self._runs:
                requests = [*reversed(self.samples), *self.samples] * self.rounds + [*self.extras]
                results = self.runtime.serve(self.model.source or self.model, requests, self.options, self.concurrency)
                self._runs.update({sample: [] for sample in requests})
                for sample, result in zip(requests, results, strict=False):
                    self._runs[sample].append(result)
        return self._runs

    def with_options(self, options: SessionOptions) -> "Replay":
        """Return the same sequence of requests for a session with other options."""
        return replace(self, options=options, extras=())

    def on_one_thread(self) -> "Replay":
        """Return the same sequence of requests for a session that uses no threads."""
        return replace(self.with_options(self.options.on_one_thread()), concurrency=1)

    def single_runs(self) -> dict[Sample, Values]:
        """Return each sample's outputs from an ordinary trial, except outputs that depend on a random operator.

        Samples that fail in that trial are left out.
        """
        model = self.model
        # These are the trials of the levels check, so for the user's model they are already cached.
        is_saved = model.is_whole and model.source is None
        outcome = self.runtime.run(model.source or model, self.samples, self.options, save=is_saved)
        random = _random_outputs(model)
        singles: dict[Sample, Values] = {}
        for sample in outcome.accepted(self.samples):
            outputs = outcome.outputs(sample) or {}
            singles[sample] = {name: value for name, value in outputs.items() if name not in random}
        return singles

    def changed(self) -> dict[Sample, Values | Failure]:
        """Return the worst run of each sample that fails, or differs from its single run by more than a few ULPs."""
        singles = self.single_runs()
        if len(singles) < len(self.samples):
            # A sample that fails anyway is reported elsewhere, and its crash would end the session for all others.
            return replace(self, samples=list(singles), extras=()).changed() if singles else {}
        found: dict[Sample, Values | Failure] = {}
        for sample, single in singles.items():
            largest = NEGLIGIBLE
            for result in self.runs()[sample]:
                if isinstance(result, Failure):
                    found[sample] = result
                    break
                size = worst_output(single, result)[1].size
                if size > largest:
                    largest, found[sample] = size, result
        return found

    def judge(self) -> Judgement | None:
        """Compare the changed samples with their single runs, allowing for rounding. Return None if none changed."""
        changed = self.changed()
        if not changed:
            return None
        baseline = Recorded(self.runtime, self.model, outputs=self.single_runs())
        candidate = Recorded(self.runtime, self.model, self.options, outputs=changed)
        return compare(Comparison(baseline, candidate, list(changed), self.tolerance))

    def varies(self) -> bool:
        """Return True if any sample fails, or changes by more than rounding explains."""
        judgement = self.judge()
        return bool(judgement and judgement.mismatches)


def _random_outputs(model: Model) -> set[str]:
    """Return the names of the outputs that depend on a random operator."""
    if not model.is_random:
        return set()
    index = model.index
    return {name for name in index.outputs if any(map(tags.is_random, index.contents(index.ancestors([name]))))}
