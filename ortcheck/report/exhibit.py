"""The runs of a fault's small model, as data for its reproducer and its drawings."""

from collections.abc import Mapping
from dataclasses import dataclass

from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure, Outcome
from ortcheck.variants.variant import Variant

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Snapshot:
    """A fault's small model after an optimizer, to be drawn."""

    title: str
    outcome: Outcome
    shapes: Shapes
    """The real ones of its tensors; empty if they are not known."""


@dataclass(frozen=True)
class Exhibit:
    """The runs of a fault's small model that its reproducer and its drawings show."""

    candidate: Variant
    """One that shows the fault, on the small model."""
    product: Model | Failure
    reference: Outcome
    shapes: Shapes
    faulty: Snapshot
    cured: Snapshot | None
