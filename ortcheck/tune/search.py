"""Starts from options that are right, judges each change to them, and times those that pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from ortcheck.compare.difference import worst_output
from ortcheck.compare.judge import Judge
from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import Settings
from ortcheck.diagnose.defects import require_evidence
from ortcheck.errors import UncheckedError
from ortcheck.graph.load import load, sha256
from ortcheck.inputs import given
from ortcheck.inputs.sampling import Sampling
from ortcheck.isolate.hunt import Bench
from ortcheck.isolate.investigate import Investigation
from ortcheck.report import files
from ortcheck.results import Candidate, Kind, Origin, RuntimeInfo, Tuning
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome
from ortcheck.tune.candidates import Change, changes
from ortcheck.tune.timing import Timing, race
from ortcheck.variants.levels import Level, levels


@dataclass(frozen=True)
class Entry:
    changes: tuple[Change, ...]
    options: SessionOptions
    state: str
    """`right`, `lossy, accepted`, `lossy` or `wrong`."""
    error: float

    @property
    def is_eligible(self) -> bool:
        return self.state in ("right", "lossy, accepted")


@dataclass
class Tuner:
    path: Path
    runtime: Runtime
    settings: Settings
    progress: Callable[[str], None]

    def run(self, folder: Path) -> Tuning:
        runtime, settings = self.runtime, self.settings
        self._model = model = load(self.path, runtime.folder)
        sampling = Sampling(model, runtime, settings, given.read(model, settings.inputs, ()))
        drawn = sampling.drawn
        samples = [sample for sample in drawn.accepted if sample.origin != Origin.EDGE]
        require_evidence(drawn, samples)
        runtime.require_provider(model)
        samples += sampling.unseen(1)
        self._measured = Judge(runtime, model, samples)
        self._tolerant = Bench.of(runtime, settings).judge(model, samples)
        self.progress("finding options that are right")
        found = Investigation(Bench(runtime), levels(runtime), model, samples, is_serious=False, progress=self.progress)
        found.run()
        # Without a number of threads, ONNX Runtime chooses.
        starts = (
            replace(Level(runtime, level).options(found.cure_of_all), threads=0) for level in runtime.levels[::-1]
        )
        entries = (
            self._entry(options, ()) for options in (*starts, SessionOptions(threads=0, provider=runtime.provider))
        )
        safe = next((entry for entry in entries if entry.state == "right"), None)
        if safe is None:
            raise UncheckedError("no options give right results on this provider; run ortcheck check to see why.")
        field = [safe, *self._changed(safe.options)]
        times = race(runtime, model, samples[0], [e.options for e in field if e.state != "wrong"], self.progress)
        best = safe
        if winners := self._winners(field, times):
            # A second race, as the best of many may have been lucky.
            together = self._entry(safe.options, [change for entry in winners for change in entry.changes])
            field += [together] if len(winners) > 1 else []
            finalists = [winners[0], *([together] if len(winners) > 1 and together.is_eligible else [])]
            times |= race(runtime, model, samples[0], [entry.options for entry in (safe, *finalists)], self.progress)
            for entry in finalists:
                best = entry if times[entry.options].beats(times[best.options]) else best
        info, digest = RuntimeInfo(runtime.version, runtime.provider.name), sha256(self.path)
        stored = files.write_session(folder, best.options, runtime, digest, with_threads=True)
        culprits = [name for fault in found.faults if not fault.is_trade_off for name in fault.culprits]
        candidates = [_candidate(entry, times.get(entry.options), entry is best) for entry in field]
        return Tuning(
            str(self.path),
            digest,
            info,
            samples[0].name,
            culprits,
            candidates,
            *files.described(stored, self.path, runtime),
        )

    def _outcome(self, options: SessionOptions) -> Outcome:
        return self.runtime.run(self._model, self._measured.samples, options, save=True)

    def _changed(self, safe: SessionOptions) -> list[Entry]:
        self.progress("judging each change")
        graph, found = self._outcome(safe).graph, list(changes(self.runtime, safe))
        outcomes = self.runtime.map(lambda change: self._outcome(change.applied(safe)), found)
        seen, entries = {graph}, []
        for change, outcome in zip(found, outcomes, strict=True):
            if not (change.acts_on_graph and outcome.graph and outcome.graph in seen):
                entries.append(self._entry(safe, [change]))
                seen.add(outcome.graph)
        return entries

    def _entry(self, start: SessionOptions, made: Sequence[Change]) -> Entry:
        options = reduce(lambda options, change: change.applied(options), made, start)
        outcome, baseline = self._outcome(options), self._measured.baseline
        pairs = ((baseline.outputs(sample), outcome.outputs(sample)) for sample in self._measured.samples)
        error = max((worst_output(want, got)[1].size for want, got in pairs if want and got), default=float("inf"))
        mismatches = self._measured.mismatches(outcome)
        # A lossy switch that changes the graph counts as lossy, however little these samples show of it.
        is_lossy = any(change.is_lossy for change in made) and all(
            mismatch.kind == Kind.VALUES for mismatch in mismatches
        )
        if is_lossy:
            accepted = self._tolerant.tolerance is not None and not self._tolerant.mismatches(outcome)
            return Entry(tuple(made), options, "lossy, accepted" if accepted else "lossy", error)
        return Entry(tuple(made), options, "wrong" if mismatches else "right", error)

    @staticmethod
    def _winners(field: Sequence[Entry], times: dict[SessionOptions, Timing]) -> list[Entry]:
        """The best of each group among those that beat the start, fastest first."""
        faster = [e for e in field[1:] if e.is_eligible and times[e.options].beats(times[field[0].options])]
        best: dict[str, Entry] = {}
        for entry in sorted(faster, key=lambda entry: times[entry.options].median):
            best.setdefault(entry.changes[0].group, entry)
        return list(best.values())


def _candidate(entry: Entry, timing: Timing | None, is_chosen: bool) -> Candidate:
    name = " + ".join(change.name for change in entry.changes) or f"level {entry.options.level} (the start)"
    rounds = [round(1000 * seconds, 4) for seconds in timing.rounds if seconds < float("inf")] if timing else []
    return Candidate(name, entry.state, entry.error if entry.error < float("inf") else None, rounds, is_chosen)
