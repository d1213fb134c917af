"""Finds optimizers that multiply a session's peak memory, as constant folding does when it stores a large tensor.

Only memory decides. The load time is reported too, but it depends on how busy the machine is.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Self

from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Remedy, Results
from ortcheck.checks.task import Task
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph import tags, walk, weights
from ortcheck.graph.diff import Diff
from ortcheck.isolate.minimal import minimal
from ortcheck.results import CPU, Cost, Finding, Kind, Level, Severity, Stage
from ortcheck.runtime.trial import Outcome
from ortcheck.variants import session
from ortcheck.variants.session import Session

_MAX_GROWTH = 2  # the optimized session may have this many times the peak memory of the unoptimized one
# It may also grow by this much, whatever the ratio. Optimizers hold a reordered or converted copy of the weights beside
# the original while they work, and for a small session a few more megabytes do not matter.
_WEIGHT_COPIES = 2
_SLACK_BYTES = 64_000_000
_MIN_SHARE_OF_GROWTH = 0.01  # a new constant that is smaller than this share of the growth is not named


class MemoryCheck(Check):
    """The check that the deployed options do not need far more memory than the unoptimized model."""

    column = "memory"

    def __init__(self, *, is_requested: bool) -> None:
        self.is_requested = is_requested

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        # A device's memory is not measured. Without --strict this only warns, so fixes need not repeat it.
        return [cls(is_requested=task.settings.strict)] if task.runtime.provider.name == CPU else []

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        task = earlier.corrected(task)
        shipped, samples = task.as_shipped, task.usual_samples
        if not samples:
            return None
        # The other checks have already made these trials, so they cost nothing, but their samples may differ.
        unoptimized = session.unoptimized(task.runtime, task.model).run(samples)
        optimized = shipped.run(samples)
        if optimized.failure:
            return None
        if not _is_too_large(task, optimized, unoptimized):
            return CheckResult(costs={Level.DISABLE: unoptimized.cost, shipped.level: optimized.cost})
        task.progress("measuring the memory of each optimizer")
        return _search(task, shipped)


def _is_too_large(task: Task, optimized: Outcome, unoptimized: Outcome) -> bool:
    """Return True if the optimized trial needed far more memory than the unoptimized one."""
    before, after = unoptimized.peak_bytes, optimized.peak_bytes
    if before is None or after is None:
        return False
    return after > max(_MAX_GROWTH * before, before + _WEIGHT_COPIES * task.model.weight_bytes + _SLACK_BYTES)


def _search(task: Task, shipped: Session) -> CheckResult:
    """Measure every level on the same samples and, if the growth is confirmed, find the optimizers that cause it."""

    @cache
    def measure(options: SessionOptions) -> Outcome:
        outcome = task.runtime.run_uncached(task.model.source or task.model, task.usual_samples, options)
        return replace(outcome, runs={})

    def is_small(options: SessionOptions) -> bool:
        return not measure(options).failure and not _is_too_large(task, measure(options), measure(UNOPTIMIZED))

    levels = [Level.DISABLE, *task.runtime.levels]
    by_level = {level: shipped.at(level).options for level in levels[: levels.index(shipped.level) + 1]}
    costs = {level: measure(options).cost for level, options in by_level.items()}
    small_levels = [level for level, options in by_level.items() if is_small(options)]
    if shipped.level in small_levels or not small_levels:
        return CheckResult(costs=costs)

    culprits: list[str] = []
    for steps in shipped.suspects(shipped.run(())):
        if is_small(shipped.options.without(steps)):
            culprits = minimal(steps, lambda some: is_small(shipped.options.without(some)))
            break
    smaller = shipped.without(culprits) if culprits else shipped.at(small_levels[-1])
    before, after = measure(smaller.options), measure(shipped.options)
    nodes = _nodes(task, smaller, shipped, (after.peak_bytes or 0) - (before.peak_bytes or 0))
    level = next(level for level in by_level if level not in small_levels)
    finding = _finding(task, level, culprits, nodes, before.cost, after.cost)
    return CheckResult(findings=[finding], remedies=lambda: [Remedy(options=smaller.options)], costs=costs)


def _nodes(task: Task, smaller: Session, larger: Session, growth: int) -> list[str]:
    """Name the nodes whose results the larger session stores as big constants, or else all nodes that it rewrites."""
    before, after = smaller.run(()).graph, larger.run(()).graph
    if before is None or after is None:
        return []
    stored: set[str] = set()
    for graph in walk.graphs(after.proto):
        stored.update(one.name for one in graph.initializer if weights.total_size(one) > _MIN_SHARE_OF_GROWTH * growth)
    folded = [node for node in walk.all_nodes(before.proto) if stored.intersection(node.output)]
    found = tags.within(folded) or Diff(before, after).touched(tags.within(before.index.nodes))
    return list(tags.labels(task.model.proto, found))


def _finding(task: Task, level: Level, culprits: list[str], nodes: list[str], before: Cost, after: Cost) -> Finding:
    """Build the warning. `before` is the cost without the culprits, and `after` the cost with them."""
    cause = " + ".join(culprits) or f"Optimization level {level}"
    change = f"disable {cause}" if culprits else "use a lower level"
    advice = "" if task.settings.strict else " With --strict, ortcheck writes those session options."
    return Finding(
        Stage.SESSION,
        Severity.ERROR if task.settings.strict else Severity.WARNING,
        Kind.MEMORY,
        level,
        culprits=culprits,
        nodes=nodes,
        message=(
            f"Peak memory grows from {before.peak_megabytes:,.0f} MB to {after.peak_megabytes:,.0f} MB, and loading "
            f"takes {after.load_milliseconds:,.0f} ms instead of {before.load_milliseconds:,.0f} ms."
        ),
        explanation=f"To save that memory, {change}, which may make each run slower.{advice}",
        title=f"{cause} multiplies the memory use",
    )
