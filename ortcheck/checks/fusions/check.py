"""Counts the fused patterns in every run and, under `--require-fusion`, reports those that were not fused.

A pattern is a computation that ONNX Runtime can fuse, such as LayerNorm. A site is one occurrence of it in the model.
"""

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
from ortcheck.rules.fusions import is_named_in, patterns


class FusionsCheck(Check):
    """The check of which patterns are fused. An unfused pattern is an error only under `--require-fusion`."""

    name = "--require-fusion"

    def __init__(self, *, is_requested: bool) -> None:
        self.is_requested = is_requested
        self.column = "fusions" if is_requested else ""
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
        if earlier.options_without_faults is None:
            return None
        optimized = task.as_shipped.run(()).graph
        if optimized is None or not task.as_shipped.is_on_cpu:
            reason = "fusions can be counted only on the CPU, and only if the model loads."
            return CheckResult(unchecked=reason) if self.is_requested else None

        task.progress("counting fusions")
        inventory = self._inventory(task.model)
        required = [pattern for pattern in inventory.sites if is_named_in(pattern, task.settings.require_fusion)]
        if task.is_proof:  # only the required patterns can affect whether a fix passes
            inventory = replace(inventory, sites={pattern: inventory.sites[pattern] for pattern in required})
        options = task.as_shipped.options
        misses = explain_misses(task.runtime, options, inventory, optimized, thorough=required)
        errors = [miss for miss in misses if miss.pattern in required]
        products = {result.tool.name: result.product for result in earlier.all if result.tool and result.product}
        notes = []
        if errors and not task.settings.no_fix and not any(miss.repair for miss in errors):
            notes.append("No rewrite is known that makes these nodes fuse without changing the model's results.")
        return CheckResult(
            findings=findings.errors(inventory, errors, options.level),
            remedies=partial(rewriting.remedies, task, inventory, errors, options),
            notes=notes,
            patterns=findings.patterns(inventory, misses, products),
        )

    def _inventory(self, model: Model) -> Inventory:
        """Return the model's fusion sites, cached by model so that `prefetch` and `run` share them."""
        with self._lock:
            if model not in self._inventories:
                self._inventories[model] = Inventory.of(model)
            return self._inventories[model]


def _require_patterns(task: Task, inventory: Inventory) -> None:
    """Raise `UsageError` if `--require-fusion` names an unknown pattern, or one that is not in the model.

    A requirement on a pattern that is not there could never fail.
    """
    present = ", ".join(sorted(pattern.name for pattern in inventory.sites)) or "no known pattern"
    contents = f"{task.subject.path} contains {present}"
    for name in task.settings.require_fusion:
        wanted = next((pattern for pattern in patterns() if is_named_in(pattern, [name])), None)
        if wanted is None:
            hint = suggest(name, [pattern.name for pattern in patterns()])
            raise UsageError(f"--require-fusion: no pattern is named {name!r}, and {contents}; {hint}")
        if wanted not in inventory.sites:
            raise UsageError(f"--require-fusion: there is no {wanted.name} to fuse; {contents}.")
