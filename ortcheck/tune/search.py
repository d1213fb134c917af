"""Starts from options that are right, judges each change to them, and times those that pass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ortcheck.checks.baseline import cross_check
from ortcheck.checks.levels.findings import why_no_evidence
from ortcheck.checks.result import Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Agreement, Comparison, Judgement
from ortcheck.compare.evidence import decisive_doubt
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import compare_outputs
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.isolate.search import Search, find_faults, without_faults
from ortcheck.isolate.severity import Policy
from ortcheck.pipeline.fix import prove_remedy
from ortcheck.pipeline.offer import write_session
from ortcheck.results import Kind, Origin
from ortcheck.runtime.startup import require_provider
from ortcheck.tune.candidates import OptionChange, changes
from ortcheck.tune.profile import profile
from ortcheck.tune.rewritten import race_rewritten
from ortcheck.tuning_results import Candidate, Tuning
from ortcheck.variants import session
from ortcheck.variants.race import Timing, race
from ortcheck.variants.session import Session

Timings = Mapping[SessionOptions, Timing]


class State(StrEnum):
    """What the judge made of some options."""

    RIGHT = "right"
    ACCEPTED = "lossy, accepted"
    LOSSY = "lossy"
    WRONG = "wrong"
    """Or not known to be right."""


@dataclass(frozen=True)
class Entry:
    """Some changes to the starting options, judged."""

    changes: tuple[OptionChange, ...]
    options: SessionOptions
    state: State
    error: float
    absolute_error: float

    @property
    def is_eligible(self) -> bool:
        """Whether these options may be chosen."""
        return self.state in (State.RIGHT, State.ACCEPTED)


def tune(task: Task) -> Tuning:
    """Find the fastest options that are right, and write them to `session.json` in the task's folder."""
    comparison = _comparison(task)
    task.progress("finding options that are right")
    search = _search_levels(task, comparison)
    start = _right_options(comparison, search)
    task.progress("judging each change")
    entries = [start, *_single_changes(comparison, start.options)]
    best, timings = _fastest(task, comparison, entries)
    if best is start and _undecided(entries, timings):  # the machine may have been busy for a moment only
        best, retimed = _fastest(task, comparison, entries, among=[start, *_undecided(entries, timings)])
        timings |= retimed

    chosen = _with_options(comparison, best.options)
    task.progress("proving the chosen options")
    # The user's tolerance is for lossy switches only.
    proving = task if best.state is State.ACCEPTED else task.without_tolerance()
    if objection := prove_remedy(proving, Remedy(options=best.options)).objection:
        raise UncheckedError(f"the fastest options could not be proved: {objection}. Run ortcheck check to see why.")
    task.progress("profiling it")
    operators, slowest_nodes = profile(chosen.candidate, comparison.samples[0])
    options, snippets = write_session(task, best.options)
    given = [sample for sample in comparison.samples if sample.origin is Origin.GIVEN]
    return Tuning(
        model=str(task.subject.path),
        sha256=task.subject.sha256,
        runtime=task.subject.runtime,
        sample=comparison.samples[0].name,
        culprits=[name for fault in search.faults if not fault.is_trade_off for name in fault.culprits],
        candidates=[_candidate(entry, timings.get(entry.options), is_chosen=entry is best) for entry in entries],
        session=options,
        snippets=snippets,
        is_conclusive=best is not start or not _undecided(entries, timings),
        given_samples=len(given),
        invented_samples=len(comparison.run_baseline().accepted(comparison.samples)) - len(given),
        atol=task.settings.atol,
        operators=operators,
        slowest_nodes=slowest_nodes,
        nodes_on_cpu=best.options.provider.nodes_on_cpu,
        rewrite=race_rewritten(proving, _with_options(comparison, start.options), chosen),
    )


def _fastest(
    task: Task, comparison: Comparison, entries: list[Entry], among: Sequence[Entry] = ()
) -> tuple[Entry, dict[SessionOptions, Timing]]:
    """Race the entries, or only some. If several win, their combination is added to `entries` and raced too."""
    start = entries[0]
    rivals = among or [entry for entry in entries if entry.state is not State.WRONG]
    timings = _race(task, comparison, rivals)
    best = start
    if winners := _winners(rivals, timings):
        finalists = winners[:1]
        if len(winners) > 1:
            made = list(dict.fromkeys(change for entry in winners for change in entry.changes))
            together = _judged(comparison, start.options, made)
            entries.append(together)
            if together.is_eligible:
                finalists.append(together)
        timings |= _race(task, comparison, [start, *finalists])  # the best of many may have been lucky
        for entry in finalists:
            if timings[entry.options].beats(timings[best.options]):
                best = entry
    return best, timings


def _undecided(entries: Sequence[Entry], timings: Timings) -> list[Entry]:
    """Those that might be faster than the start, for all that the timings show."""
    start, *changed = entries
    timed = [entry for entry in changed if entry.is_eligible]
    return [entry for entry in timed if timings[entry.options].is_too_noisy_beside(timings[start.options])]


def _comparison(task: Task) -> Comparison:
    """Build the comparison on the ordinary samples, and on those that the proof of the chosen options will use."""
    samples = [sample for sample in task.sampling.drawn.accepted if sample.origin is not Origin.EDGE]
    if reason := why_no_evidence(task.sampling, samples):
        raise UncheckedError(reason)
    highest = session.levels(task.runtime, task.subject.model)[-1]
    require_provider(task.runtime, task.subject.model, highest.options)
    return task.comparison(highest, samples + task.sampling.unseen(1))


def _search_levels(task: Task, comparison: Comparison) -> Search:
    """The user's tolerance is for lossy switches only, and excuses no fault."""
    levels = session.levels(task.runtime, task.subject.model)
    measured = replace(comparison, tolerance=None)
    search = find_faults(measured.against_each(levels), Policy(only_warns=True), task.progress)
    if cross_check(search, Results()).is_baseline_unsound:
        raise UncheckedError("the unoptimized model may be wrong, so it is no baseline; run ortcheck check on it.")
    if not search.faults and (reason := decisive_doubt(search.doubts, measured.samples) or search.why_incomplete()):
        raise UncheckedError(reason)
    return search


def _right_options(comparison: Comparison, search: Search) -> Entry:
    """The highest level that is right with every fault switched off. ONNX Runtime chooses the number of threads."""
    repaired = replace(without_faults(comparison.candidate, search.faults).options, threads=0)
    options = [replace(repaired, level=level) for level in reversed(comparison.runtime.levels)]
    options.append(SessionOptions(threads=0, provider=repaired.provider))
    for start in options:
        entry = _judged(comparison, start, ())
        if entry.state is State.RIGHT:
            return entry
    raise UncheckedError("no options give right results on this provider; run ortcheck check to see why.")


def _with_options(comparison: Comparison, options: SessionOptions) -> Comparison:
    return comparison.against(Session(comparison.runtime, comparison.candidate.model, options, is_exact=True))


def _single_changes(comparison: Comparison, start: SessionOptions) -> list[Entry]:
    """A change that acts on the graph is left out if it makes one that an earlier entry has."""
    offered = list(changes(comparison.runtime, start))
    questions = [_with_options(comparison, change.apply(start)) for change in offered]
    outcomes = comparison.runtime.map(Comparison.run_candidate, questions)
    graphs = {_with_options(comparison, start).run_candidate().graph}
    entries = []
    for change, outcome in zip(offered, outcomes, strict=True):
        if not (change.acts_on_graph and outcome.graph and outcome.graph in graphs):
            entries.append(_judged(comparison, start, [change]))
            graphs.add(outcome.graph)
    return entries


def _judged(comparison: Comparison, start: SessionOptions, made: Sequence[OptionChange]) -> Entry:
    options = start
    for change in made:
        options = change.apply(options)
    within_tolerance = _with_options(comparison, options)
    measured = compare(replace(within_tolerance, tolerance=None))

    state = State.RIGHT if measured.agreement is Agreement.SAME else State.WRONG
    # A lossy switch that changes the graph counts as lossy, however little these samples show of it.
    only_loses_accuracy = all(mismatch.kind is Kind.VALUES for mismatch in measured.mismatches)
    if only_loses_accuracy and any(change.is_lossy for change in made):
        is_accepted = comparison.tolerance and compare(within_tolerance).agreement is Agreement.SAME
        state = State.ACCEPTED if is_accepted else State.LOSSY
    return Entry(tuple(made), options, state, *_errors(measured))


def _errors(judgement: Judgement) -> tuple[float, float]:
    """The largest as a share of the peak, and the largest absolute one: on the user's samples, if there are any."""
    samples = judgement.baseline.accepted(judgement.comparison.samples)
    shares, distances = [], []
    for sample in [sample for sample in samples if sample.origin is Origin.GIVEN] or samples:
        outputs = judgement.baseline.outputs(sample) or {}
        for difference in compare_outputs(outputs, judgement.candidate.outputs(sample) or {}).values():
            shares.append(difference.size)
            distances.append(difference.absolute if difference.size < math.inf else math.inf)
    return max(shares, default=math.inf), max(distances, default=math.inf)


def _race(task: Task, comparison: Comparison, entries: Sequence[Entry]) -> dict[SessionOptions, Timing]:
    rivals = {entry.options: _with_options(comparison, entry.options).candidate for entry in entries}
    return race(rivals, comparison.samples[0], task.progress)


def _winners(entries: Sequence[Entry], timings: Timings) -> list[Entry]:
    """The best of each group among those that beat the start, fastest first."""
    start, *changed = entries
    faster = [entry for entry in changed if entry.is_eligible and timings[entry.options].beats(timings[start.options])]
    best_of_group: dict[str, Entry] = {}
    for entry in sorted(faster, key=lambda entry: timings[entry.options].median):
        best_of_group.setdefault(entry.changes[0].group, entry)
    return list(best_of_group.values())


def _candidate(entry: Entry, timing: Timing | None, *, is_chosen: bool) -> Candidate:
    name = " + ".join(change.name for change in entry.changes) or f"level {entry.options.level} (the start)"
    error, absolute_error = (value if value < math.inf else None for value in (entry.error, entry.absolute_error))
    return Candidate(name, entry.state.value, error, timing.each_round if timing else [], is_chosen, absolute_error)
