"""Counts the fusions in every check, and under `--require-fusion` reports the sites that were missed."""

import contextlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ortcheck.checks.base import Check
from ortcheck.checks.fusions import findings, rewriting
from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import explain_misses
from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task
from ortcheck.errors import UsageError, suggest
from ortcheck.graph.model import Model
from ortcheck.rules.fusions import is_among, patterns


class FusionsCheck(Check):
    """Which sites are fused? A missed site is an error only if its pattern is required."""

    name = "--require-fusion"

    def __init__(self, *, is_requested: bool) -> None:
        self.is_requested = is_requested
        self._lock = threading.Lock()
        self._inventories: dict[Model, Inventory] = {}

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        check = cls(is_requested=bool(task.settings.require_fusion))
        if check.is_requested:
            with contextlib.suppress(LookupError):  # a node lacks an input, so no runtime loads the model
                _require_patterns(task, check._inventory(task.model))
        return [check]

    def prefetch(self, task: Task) -> None:
        if task.sampling.drawn.accepted and task.as_shipped.is_on_cpu:
            self._inventory(task.model)

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        if earlier.sound_options is None:
            return None
        optimized = task.as_shipped.run(()).graph
        if optimized is None or not task.as_shipped.is_on_cpu:
            reason = "fusions are counted only in a model that loads, and on the CPU."
            return CheckResult(unchecked=reason) if self.is_requested else None

        task.progress("counting fusions")
        inventory = self._inventory(task.model)
        required = [pattern for pattern in inventory.sites if is_among(pattern, task.settings.require_fusion)]
        if task.is_proof:
            inventory = replace(inventory, sites={pattern: inventory.sites[pattern] for pattern in required})
        options = replace(task.as_shipped.options, threads=1)
        misses = explain_misses(task.runtime, options, inventory, optimized, thorough=required)
        errors = [miss for miss in misses if miss.pattern in required]
        products = {result.tool.name: result.product for result in earlier.all if result.tool and result.product}
        notes = []
        if errors and not task.settings.no_fix and not any(miss.repair for miss in errors):
            notes.append("No rewrite is known that makes these sites fuse and keeps every value.")
        return CheckResult(
            findings=findings.errors(inventory, errors, options.level),
            remedies=partial(rewriting.remedies, task, inventory, errors, options),
            notes=notes,
            patterns=findings.patterns(inventory, misses, products),
        )

    def _inventory(self, model: Model) -> Inventory:
        """Find the sites once for each model, whether `prefetch` or `run` comes first."""
        with self._lock:
            if model not in self._inventories:
                self._inventories[model] = Inventory.of(model)
            return self._inventories[model]


def _require_patterns(task: Task, inventory: Inventory) -> None:
    """Refuse a name that is no pattern, or that the model does not hold. Such a gate could never fail."""
    holdings = (
        f"{task.subject.path} holds {', '.join(sorted(one.name for one in inventory.sites)) or 'no known pattern'}"
    )
    for name in task.settings.require_fusion:
        wanted = next((pattern for pattern in patterns() if is_among(pattern, [name])), None)
        if wanted is None:
            hint = suggest(name, [pattern.name for pattern in patterns()])
            raise UsageError(f"--require-fusion: no pattern is named {name!r}, and {holdings}; {hint}")
        if wanted not in inventory.sites:
            raise UsageError(f"--require-fusion: there is no {wanted.name} to fuse; {holdings}.")
