"""Searches for the session options that serve a goal best and still give correct results.

Each change to the starting options is checked and measured alone. The changes that help are then tried in combination.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortcheck.checks.result import Remedy
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Comparison
from ortcheck.config.session_options import SessionOptions
from ortcheck.config.settings import cores
from ortcheck.errors import UncheckedError
from ortcheck.pipeline.fix import prove_remedy
from ortcheck.pipeline.offer import write_session
from ortcheck.results import Origin
from ortcheck.runtime import machine
from ortcheck.runtime.trial import Sample
from ortcheck.tune import entries as checked
from ortcheck.tune.candidates import tuned_cores
from ortcheck.tune.entries import Entry, State, with_options
from ortcheck.tune.profile import profile
from ortcheck.tune.rewritten import race_rewritten
from ortcheck.tuning_results import Candidate, Goal, Tuning
from ortcheck.variants.race import Rounds, Timing, race


def tune(task: Task, goal: Goal) -> Tuning:
    """Find the best session options for a goal, write `session.json`, and return the report."""
    task = replace(task, sampling=replace(task.sampling, settings=replace(task.settings, strict=False)))
    used_fresh_sessions = task.runtime.uses_fresh_sessions
    comparison = checked.build_comparison(task)
    task.progress("finding session options that give correct results")
    highest, notes = checked.repeatable_options(task, comparison.candidate.options)
    if task.runtime.uses_fresh_sessions != used_fresh_sessions:
        return tune(task.restarted(), goal)
    faults = checked.search_levels(task, comparison)
    start = checked.right_options(with_options(comparison, highest), faults)
    task.progress("checking each change to the options")
    entries = [start, *checked.single_changes(comparison, start.options, goal)]

    given = [sample for sample in comparison.samples if sample.origin is Origin.GIVEN]
    contest = _Contest(task, comparison, goal, given or comparison.samples[:1], entries)
    best = contest.best()

    chosen = with_options(comparison, best.options)
    task.progress("verifying the chosen options")
    # The user's tolerance applies only to options that are lossy by design.
    proving = task if best.state is State.ACCEPTED else task.without_tolerance()
    if reason := prove_remedy(proving, Remedy(options=best.options)).rejection_reason:
        raise UncheckedError(f"the best options failed verification: {reason}. Run ortcheck check to see why.")
    task.progress("profiling the model")
    operators, slowest_nodes = profile(chosen.candidate, comparison.samples[0])
    # A single thread that only prevents a race suits any machine.
    options, snippets = write_session(task, best.options, None if highest.threads else tuned_cores(best.options))
    culprits: list[str] = []
    for fault in faults.faults:
        if not fault.is_trade_off:
            culprits += fault.culprits
    return Tuning(
        model=str(task.subject.path),
        sha256=task.subject.sha256,
        runtime=task.subject.runtime,
        sample=comparison.samples[0].name,
        culprits=culprits,
        candidates=[_candidate(entry, contest.rounds.get(entry.options), goal, entry is best) for entry in entries],
        session=options,
        snippets=snippets,
        is_conclusive=best is not start or not (contest.was_busy or contest.too_noisy_to_rule_out()),
        given_samples=len(given),
        invented_samples=len(comparison.run_baseline().accepted(comparison.samples)) - len(given),
        atol=task.settings.atol,
        operators=operators,
        slowest_nodes=slowest_nodes,
        nodes_on_cpu=best.options.provider.nodes_on_cpu,
        rewrite=race_rewritten(proving, with_options(comparison, start.options), chosen, contest.samples, goal),
        notes=notes,
        goal=goal,
        concurrency=task.settings.concurrency,
        timed_samples=len(contest.samples),
        cpu=machine.cpu_name(),
        cores=cores(),
        was_busy=contest.was_busy,
    )


@dataclass
class _Contest:
    """The measurements of all entries, and the choice among them. `entries[0]` holds the starting options."""

    task: Task
    comparison: Comparison
    goal: Goal
    samples: Sequence[Sample]
    entries: list[Entry]
    rounds: dict[SessionOptions, Rounds] = field(default_factory=dict)
    """The latest measurement of each entry, by its options."""

    @property
    def was_busy(self) -> bool:
        """Whether other processes disturbed the latest measurement. They do not affect memory."""
        return self.goal is not Goal.MEMORY and self.rounds[self.entries[0].options].was_busy

    def best(self) -> Entry:
        """Measure the entries, and return the best. That is the start, unless another entry is clearly better."""
        start = self.entries[0]
        best = self._best_of([entry for entry in self.entries if entry.state is not State.WRONG])
        if best is start and not self.was_busy and (noisy := self.too_noisy_to_rule_out()):
            # The machine may have been busy only briefly, so measure the noisy entries once more.
            return self._best_of([start, *noisy])
        return best

    def too_noisy_to_rule_out(self) -> list[Entry]:
        """Return the eligible entries whose rounds vary too much to tell whether they beat the starting options."""
        start, *changed = self.entries
        measured = [entry for entry in changed if entry.is_eligible and entry.options in self.rounds]
        return [entry for entry in measured if self._timing(entry).is_too_noisy_beside(self._timing(start))]

    def _best_of(self, contenders: list[Entry]) -> Entry:
        """Measure the contenders, and return the best. If several beat the start, add and try their combination."""
        start = self.entries[0]
        self._race(contenders)
        winners = self._winners(contenders)
        if not winners or self.was_busy:
            return start
        finalists = winners[:1]
        if len(winners) > 1:
            together = checked.judge_changes(self.comparison, start.options, [entry.changes[0] for entry in winners])
            if together.options not in self.rounds:
                self.entries.append(together)
                finalists += [together] if together.is_eligible else []
        # The best of many may have won by chance, so it must win a second time.
        self._race([start, *finalists])
        best = start
        for entry in finalists:
            if not self.was_busy and self._timing(entry).beats(self._timing(best)):
                best = entry
        return best

    def _winners(self, contenders: Sequence[Entry]) -> list[Entry]:
        """Return the best eligible entry of each group of changes that beats the starting options, the best first."""
        start = self._timing(self.entries[0])
        better = [entry for entry in contenders if entry.is_eligible and self._timing(entry).beats(start)]
        best_of_group: dict[str, Entry] = {}
        for entry in sorted(better, key=lambda entry: self._timing(entry).median):
            best_of_group.setdefault(entry.changes[0].group, entry)
        return list(best_of_group.values())

    def _race(self, entries: Sequence[Entry]) -> None:
        variants = {entry.options: with_options(self.comparison, entry.options).candidate for entry in entries}
        self.rounds |= race(variants, self.samples, self.task.progress, self.task.settings.concurrency)

    def _timing(self, entry: Entry) -> Timing:
        return self.rounds[entry.options].timing(self.goal)


def _candidate(entry: Entry, rounds: Rounds | None, goal: Goal, is_chosen: bool) -> Candidate:
    """Build the report's row for an entry. A figure that is infinite, or was not measured, becomes None."""

    def finite(value: float, unit: float = 1) -> float | None:
        return float(f"{value * unit:.4g}") if math.isfinite(value) else None

    name = " + ".join(change.name for change in entry.changes) or f"level {entry.options.level} (the start)"
    candidate = Candidate(name, entry.state.value, finite(entry.error), [], is_chosen, finite(entry.absolute_error))
    if rounds is None:
        return candidate
    return replace(
        candidate,
        milliseconds=rounds.timing(Goal.LATENCY).each_round,
        p95_milliseconds=finite(rounds.figure(lambda one: float(np.percentile(one.latencies, 95))).median, 1000),
        runs_per_second=finite(rounds.figure(lambda one: one.runs_per_second).median),
        load_milliseconds=finite(rounds.figure(lambda one: one.load).median, 1000),
        first_run_milliseconds=finite(rounds.figure(lambda one: one.first_run).median, 1000),
        peak_megabytes=finite(rounds.timing(Goal.MEMORY).median, 1e-6),
        spread=finite(rounds.timing(goal).spread),
    )
