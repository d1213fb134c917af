"""One way in which a candidate differs from its reference."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ortcheck.compare.metrics.difference import VISIBLE, Difference
from ortcheck.results import Kind, Level, Origin
from ortcheck.runtime.trial import Failure, Sample


@dataclass(frozen=True, eq=False)
class Mismatch:
    """What was seen on one sample: a failure, a wrong region, or a wrong output. It does not yet say who did it."""

    kind: Kind
    sample: Sample | None
    """None if the model does not load and no sample is known."""
    level: Level = Level.DISABLE
    """The candidate's."""
    failure: Failure | None = None
    is_before_run: bool = False
    """Whether the failure comes in optimizing or loading, so that `sample` has no part in it."""
    nodes: frozenset[int] = frozenset()
    """The tags of the nodes where it shows, as far as that is known."""
    tensor: str = ""
    """Where the wrong region ends."""
    error: Difference = field(default_factory=Difference)
    """How far off `tensor` is."""
    noise: float = 0
    """The relative error that rounding explains there."""
    output: str = ""
    """The output that moves most."""
    effect: Difference = field(default_factory=Difference)
    """How far off `output` is."""
    description: str = ""
    """The same in words, where a tolerance measures it in a way of its own."""

    @property
    def is_on_edge_sample(self) -> bool:
        """Then it is only a warning, unless the user is strict."""
        return self.sample is not None and self.sample.origin is Origin.EDGE

    def resembles(self, other: "Mismatch") -> bool:
        """Whether this is the same fault, perhaps seen in a model that was cut down."""
        if self.failure and other.failure:
            return self.failure.signature == other.failure.signature
        if self.failure or other.failure:
            return False
        if self.nodes and other.nodes:
            return not self.nodes.isdisjoint(other.nodes)
        return True

    def recurs_as(self, other: "Mismatch") -> bool:
        """Stricter than `resembles`: on the same sample, and if a failure then with the very same message."""
        return other.sample is self.sample and other.failure == self.failure and self.resembles(other)

    def is_among(self, harmless: Iterable["Mismatch"]) -> bool:
        """Whether it resembles one that moved no output. One that visibly does is not excused by that."""
        return self.effect.size <= VISIBLE and any(map(self.resembles, harmless))

    def __str__(self) -> str:
        if self.failure:
            return self.failure.summary
        if self.description:
            return f"{self.output} {self.description}"
        rounding = ""
        if self.noise and self.error.size < math.inf:
            rounding = f"; rounding explains {self.noise:.1g}"
        if self.tensor == self.output or self.effect.structural:
            return f"{self.output} {self.effect}{rounding}"
        effect = f"{self.output} {self.effect}" if self.effect else "No output moves on this sample"
        return f"{effect}. At the site, {self.tensor} {self.error}{rounding}"
