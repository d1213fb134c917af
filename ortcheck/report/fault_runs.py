"""The runs of a fault's small model, as data for its reproducer and its drawings."""

from collections.abc import Mapping
from dataclasses import dataclass

from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure, Outcome
from ortcheck.variants.variant import Variant

DrawnShapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Snapshot:
    """A fault's small model after an optimizer, to be drawn."""

    title: str
    outcome: Outcome
    shapes: DrawnShapes
    """The real ones of its tensors; empty if they are not known."""


@dataclass(frozen=True)
class FaultRuns:
    """The runs of a fault's small model that its reproducer and its drawings show."""

    candidate: Variant
    """One that shows the fault, on the small model."""
    product: Model | Failure
    reference: Outcome
    shapes: DrawnShapes
    faulty: Snapshot
    repaired: Snapshot | None
