"""Builds a rewritten model in which ONNX Runtime fuses the sites that it missed in the original."""

from collections.abc import Iterator, Mapping, Sequence

from ortcheck.checks.equivalence import same_results
from ortcheck.checks.fusions import obstacles
from ortcheck.checks.fusions.experiment import changed
from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import UnfusedSites
from ortcheck.checks.result import Remedy
from ortcheck.checks.task import Task
from ortcheck.config.session_options import SessionOptions
from ortcheck.patterns.site import Change
from ortcheck.results import Fix
from ortcheck.rules.fusions import Pattern


def remedies(
    task: Task, inventory: Inventory, misses: Sequence[UnfusedSites], options: SessionOptions
) -> Iterator[Remedy]:
    """Yield the model with all known rewrites applied, if fewer sites then remain unfused under `options`."""
    changes = []
    for miss in misses:
        changes += miss.repair
    repair = _distinct(changes)
    if not repair:
        return
    model = changed(inventory.graph.model, repair)
    optimized = task.runtime.run(model, (), options, save=True).graph
    if optimized is None:
        return
    after = Inventory.of(model, list(dict.fromkeys(miss.pattern for miss in misses)))
    left = {pattern: len(sites) for pattern, sites in after.missed(optimized).items()}
    if sum(left.values()) < sum(len(miss.sites) for miss in misses):
        edits = [str(change.done) for change in repair]
        if task.model.proto.functions:
            edits.append("inlined the model's functions")
        yield Remedy(model, None, Fix(edits=edits), same_results(task), is_for_speed=True, notes=_notes(repair, left))


def _notes(repair: Sequence[Change], left: Mapping[Pattern, int]) -> list[str]:
    """Return notes on the rewritten model: whether it has lost inputs, and how many sites are `left` unfused."""
    notes = []
    if any(change.key == obstacles.OVERRIDABLE for change in repair):
        notes.append("The rewritten model has fewer inputs: the weights named in its edits have become constants.")
    if unfused := [f"{count} {pattern.name}" for pattern, count in left.items() if count]:
        notes.append(f"Still not fused in the rewritten model: {', '.join(unfused)}.")
    return notes


def _distinct(changes: Sequence[Change]) -> list[Change]:
    """Return the changes without duplicates.

    Two patterns may need the same edit, as Gelu and BiasGelu do, and many sites may need the same opset.
    """
    return list({change.done: change for change in changes}.values())
