"""Writes the model in which the missed sites fuse, and proves it like any other fix."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortcheck.compare.comparison import Comparison
from ortcheck.config.session_options import SessionOptions
from ortcheck.fusion import obstacles
from ortcheck.fusion.experiment import changed
from ortcheck.fusion.inventory import Inventory
from ortcheck.fusion.reasons import Miss
from ortcheck.graph.save import discard, save
from ortcheck.patterns.site import Change
from ortcheck.repair.proof import Proof, prove_file
from ortcheck.rules.fusions import Pattern

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rewritten:
    """A proved model in which more sites fuse."""

    proof: Proof
    edits: list[str]
    notes: list[str]
    """What else changed for the caller, and what still does not fuse."""


def rewrite(
    inventory: Inventory, misses: Sequence[Miss], comparison: Comparison, precise: SessionOptions, path: Path
) -> Rewritten | None:
    """Make every cure at `path`. The file stays only if it is right and some pattern misses fewer sites.

    The comparison's candidate has the options that the model is shipped with, and `precise` has no trade-off.
    """
    cure = _distinct([change for miss in misses for change in miss.cure])
    if not cure:
        return None
    save(changed(inventory.graph.model, cure), path)
    proof = prove_file(comparison, path, comparison.candidate.options, precise)
    optimized = proof.fix.runtime.run(proof.fix.model, (), comparison.candidate.options, save=True).graph
    if proof.holds and optimized:
        wanted = list(dict.fromkeys(miss.pattern for miss in misses))
        after = Inventory.of(proof.fix.model, wanted)
        left = {pattern: len(sites) for pattern, sites in after.missed(optimized).items()}
        if sum(left.values()) < sum(len(miss.sites) for miss in misses):
            edits = [str(change.done) for change in cure]
            if comparison.reference.model.proto.functions:
                edits.append("expanded the calls of the model's functions")
            return Rewritten(proof, edits, _notes(cure, left))
    logger.debug("the rewritten model is not offered: it %s", "fuses no more" if proof.holds else "is not proved")
    discard(path)
    return None


def _notes(cure: Sequence[Change], left: Mapping[Pattern, int]) -> list[str]:
    notes = []
    if any(change.key == obstacles.OVERRIDABLE for change in cure):
        notes.append("The rewritten model has fewer inputs: the weights that its edits name are constants now.")
    if unfused := [f"{count} {pattern.name}" for pattern, count in left.items() if count]:
        notes.append(f"Still not fused in the rewritten model: {', '.join(unfused)}.")
    return notes


def _distinct(changes: Sequence[Change]) -> list[Change]:
    """Two patterns may ask for one edit, as Gelu and BiasGelu do, and every site for one opset."""
    return list({change.done: change for change in changes}.values())
