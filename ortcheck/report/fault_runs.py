"""The runs of a fault's reduced model, as data for its reproducer and its drawings."""

from collections.abc import Mapping
from dataclasses import dataclass

from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure, Outcome
from ortcheck.variants.variant import Variant

DrawnShapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Snapshot:
    """One run of a fault's reduced model, with the optimized graph to draw."""

    title: str
    outcome: Outcome
    shapes: DrawnShapes
    """The shapes that the tensors had in the run. Empty if they are not known."""


@dataclass(frozen=True)
class FaultRuns:
    """The unoptimized, the faulty and the repaired run of a fault's reduced model."""

    candidate: Variant
    """A way of running the reduced model that shows the fault."""
    product: Model | Failure
    """The model that an offline tool wrote, or the failure of the tool."""
    baseline: Outcome
    shapes: DrawnShapes
    faulty: Snapshot
    repaired: Snapshot | None
