"""Searches for the fastest session options that still give the right results.

The search starts from the highest optimization level with all faulty optimizers disabled. Each change to those options
is compared with the unoptimized model and timed. The changes that are faster are then tried in combination.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from ortcheck.checks.baseline import cross_check
from ortcheck.checks.levels.findings import why_no_evidence
from ortcheck.checks.result import Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Agreement, Comparison, Judgement
from ortcheck.compare.evidence import why_inconclusive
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
    """The result of comparing a set of session options with the unoptimized model."""

    RIGHT = "right"
    ACCEPTED = "lossy, accepted"
    LOSSY = "lossy"
    WRONG = "wrong"
    """The results are wrong, or the comparison was inconclusive."""


@dataclass(frozen=True)
class Entry:
    """The starting options with some changes applied, and the result of checking them."""

    changes: tuple[OptionChange, ...]
    options: SessionOptions
    state: State
    error: float
    """The max error of the outputs, relative to their largest absolute value."""
    absolute_error: float

    @property
    def is_eligible(self) -> bool:
        """Whether these options may be chosen."""
        return self.state in (State.RIGHT, State.ACCEPTED)


def tune(task: Task) -> Tuning:
    """Find the fastest session options that give the right results, write `session.json`, and return the report."""
    comparison = _comparison(task)
    task.progress("finding session options that give the right results")
    search = _search_levels(task, comparison)
    start = _right_options(comparison, search)
    task.progress("checking each change to the options")
    entries = [start, *_single_changes(comparison, start.options)]
    best, timings = _fastest(task, comparison, entries)
    if best is start and _too_noisy_to_rule_out(entries, timings):
        # The machine may have been busy only briefly, so time the noisy entries once more.
        best, retimed = _fastest(task, comparison, entries, among=[start, *_too_noisy_to_rule_out(entries, timings)])
        timings |= retimed

    chosen = _with_options(comparison, best.options)
    task.progress("verifying the chosen options")
    # The user's tolerance applies only to options that are lossy by design.
    proving = task if best.state is State.ACCEPTED else task.without_tolerance()
    if rejection_reason := prove_remedy(proving, Remedy(options=best.options)).rejection_reason:
        raise UncheckedError(
            f"the fastest options failed verification: {rejection_reason}. Run ortcheck check to see why."
        )
    task.progress("profiling the model")
    operators, slowest_nodes = profile(chosen.candidate, comparison.samples[0])
    options, snippets = write_session(task, best.options)
    given = [sample for sample in comparison.samples if sample.origin is Origin.GIVEN]
    culprits: list[str] = []
    for fault in search.faults:
        if not fault.is_trade_off:
            culprits += fault.culprits
    return Tuning(
        model=str(task.subject.path),
        sha256=task.subject.sha256,
        runtime=task.subject.runtime,
        sample=comparison.samples[0].name,
        culprits=culprits,
        candidates=[_candidate(entry, timings.get(entry.options), is_chosen=entry is best) for entry in entries],
        session=options,
        snippets=snippets,
        is_conclusive=best is not start or not _too_noisy_to_rule_out(entries, timings),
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
    """Time the entries that are not wrong, or only those in `among`. Return the fastest, and all the timings.

    `entries[0]` holds the starting options, and is returned unless another entry is clearly faster. If several are,
    their combination is appended to `entries`, and timed too if it is eligible.
    """
    start = entries[0]
    contenders = among or [entry for entry in entries if entry.state is not State.WRONG]
    timings = _race(task, comparison, contenders)
    best = start
    if winners := _winners(contenders, timings):
        finalists = winners[:1]
        if len(winners) > 1:
            made = list(dict.fromkeys(change for entry in winners for change in entry.changes))
            together = _judge_changes(comparison, start.options, made)
            entries.append(together)
            if together.is_eligible:
                finalists.append(together)
        # The best of many may have won by chance, so it must win a second time.
        timings |= _race(task, comparison, [start, *finalists])
        for entry in finalists:
            if timings[entry.options].beats(timings[best.options]):
                best = entry
    return best, timings


def _too_noisy_to_rule_out(entries: Sequence[Entry], timings: Timings) -> list[Entry]:
    """Return the eligible entries whose timings vary too much to tell whether they beat the starting options."""
    start, *changed = entries
    timed = [entry for entry in changed if entry.is_eligible]
    return [entry for entry in timed if timings[entry.options].is_too_noisy_beside(timings[start.options])]


def _comparison(task: Task) -> Comparison:
    """Build the comparison of the highest optimization level with the unoptimized model.

    It leaves out edge-case samples, and includes the new samples on which the chosen options will be verified.
    """
    samples = [sample for sample in task.sampling.drawn.accepted if sample.origin is not Origin.EDGE]
    if reason := why_no_evidence(task.sampling, samples):
        raise UncheckedError(reason)
    highest = session.levels(task.runtime, task.subject.model)[-1]
    require_provider(task.runtime, task.subject.model, highest.options)
    return task.comparison(highest, samples + task.sampling.unseen(1))


def _search_levels(task: Task, comparison: Comparison) -> Search:
    """Search all optimization levels for faults. Raise `UncheckedError` if the result cannot be trusted.

    The user's tolerance is ignored: it applies only to options that are lossy by design, and excuses no fault.
    """
    levels = session.levels(task.runtime, task.subject.model)
    measured = replace(comparison, tolerance=None)
    search = find_faults(measured.against_each(levels), Policy(only_warns=True), task.progress)
    if cross_check(search, Results()).is_baseline_unsound:
        raise UncheckedError("the unoptimized model may be wrong, so it cannot be tuned; run ortcheck check on it.")
    if not search.faults and (
        reason := why_inconclusive(search.inconclusive, measured.samples) or search.why_incomplete()
    ):
        raise UncheckedError(reason)
    return search


def _right_options(comparison: Comparison, search: Search) -> Entry:
    """Return the starting options: the highest level that is right with all faults disabled, with default threads.

    Raise `UncheckedError` if not even the unoptimized model is right on the chosen execution provider.
    """
    repaired = replace(without_faults(comparison.candidate, search.faults).options, threads=0)
    options = [replace(repaired, level=level) for level in reversed(comparison.runtime.levels)]
    options.append(SessionOptions(threads=0, provider=repaired.provider))
    for start in options:
        entry = _judge_changes(comparison, start, ())
        if entry.state is State.RIGHT:
            return entry
    raise UncheckedError("no session options give the right results on this provider; run ortcheck check to see why.")


def _with_options(comparison: Comparison, options: SessionOptions) -> Comparison:
    """Return the comparison with a candidate that uses exactly these session options."""
    return comparison.against(Session(comparison.runtime, comparison.candidate.model, options, is_exact=True))


def _single_changes(comparison: Comparison, start: SessionOptions) -> list[Entry]:
    """Check each possible change to the starting options on its own, and return an entry for each.

    A change that acts only on the graph is left out if its optimized graph is the same as an earlier one.
    """
    offered = list(changes(comparison.runtime, start))
    comparisons = [_with_options(comparison, change.apply(start)) for change in offered]
    outcomes = comparison.runtime.map(Comparison.run_candidate, comparisons)
    graphs = {_with_options(comparison, start).run_candidate().graph}
    entries = []
    for change, outcome in zip(offered, outcomes, strict=True):
        if not (change.acts_on_graph and outcome.graph and outcome.graph in graphs):
            entries.append(_judge_changes(comparison, start, [change]))
            graphs.add(outcome.graph)
    return entries


def _judge_changes(comparison: Comparison, start: SessionOptions, made: Sequence[OptionChange]) -> Entry:
    """Apply the changes `made` to the starting options, and compare the result with the unoptimized model."""
    options = start
    for change in made:
        options = change.apply(options)
    within_tolerance = _with_options(comparison, options)
    measured = compare(replace(within_tolerance, tolerance=None))

    state = State.RIGHT if measured.agreement is Agreement.SAME else State.WRONG
    # A change that is lossy by design counts as lossy even if these samples show no difference.
    only_loses_accuracy = all(mismatch.kind is Kind.VALUES for mismatch in measured.mismatches)
    if only_loses_accuracy and any(change.is_lossy for change in made):
        is_accepted = comparison.tolerance and compare(within_tolerance).agreement is Agreement.SAME
        state = State.ACCEPTED if is_accepted else State.LOSSY
    return Entry(tuple(made), options, state, *_errors(measured))


def _errors(judgement: Judgement) -> tuple[float, float]:
    """Return the max error relative to the largest absolute value, and the max absolute error.

    Both are measured on the user's samples if there are any, and otherwise on all samples. They are infinite if nothing
    could be compared.
    """
    samples = judgement.baseline.accepted(judgement.comparison.samples)
    shares, distances = [], []
    for sample in [sample for sample in samples if sample.origin is Origin.GIVEN] or samples:
        outputs = judgement.baseline.outputs(sample) or {}
        for difference in compare_outputs(outputs, judgement.candidate.outputs(sample) or {}).values():
            shares.append(difference.size)
            distances.append(difference.absolute if difference.size < math.inf else math.inf)
    return max(shares, default=math.inf), max(distances, default=math.inf)


def _race(task: Task, comparison: Comparison, entries: Sequence[Entry]) -> dict[SessionOptions, Timing]:
    """Time the entries against each other on the first sample, and return the timings by session options."""
    contenders = {entry.options: _with_options(comparison, entry.options).candidate for entry in entries}
    return race(contenders, comparison.samples[0], task.progress)


def _winners(entries: Sequence[Entry], timings: Timings) -> list[Entry]:
    """Return the fastest eligible entry of each group of changes that beats the starting options, fastest first."""
    start, *changed = entries
    faster = [entry for entry in changed if entry.is_eligible and timings[entry.options].beats(timings[start.options])]
    best_of_group: dict[str, Entry] = {}
    for entry in sorted(faster, key=lambda entry: timings[entry.options].median):
        best_of_group.setdefault(entry.changes[0].group, entry)
    return list(best_of_group.values())


def _candidate(entry: Entry, timing: Timing | None, *, is_chosen: bool) -> Candidate:
    """Build the report's row for an entry. An infinite error is reported as None."""
    name = " + ".join(change.name for change in entry.changes) or f"level {entry.options.level} (the start)"
    error = entry.error if entry.error < math.inf else None
    absolute_error = entry.absolute_error if entry.absolute_error < math.inf else None
    return Candidate(name, entry.state.value, error, timing.each_round if timing else [], is_chosen, absolute_error)
