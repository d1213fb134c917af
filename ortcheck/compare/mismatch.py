"""One way in which an optimized model goes wrong."""

from collections.abc import Iterable
from dataclasses import dataclass

from ortcheck.compare.difference import VISIBLE, Difference
from ortcheck.results import Origin
from ortcheck.runtime.trial import Failure, Sample


@dataclass(frozen=True)
class Mismatch:
    kind: str
    sample: Sample | None
    """None if the model does not load and no sample is known."""
    failure: Failure | None = None
    nodes: frozenset[int] = frozenset()
    """The tags of the nodes where it shows, as far as that is known."""
    tensor: str = ""
    """Where the wrong region ends."""
    error: Difference = Difference()  # noqa: RUF009 - frozen
    noise: float = 0
    """The relative error that rounding explains there."""
    output: str = ""
    effect: Difference = Difference()  # noqa: RUF009 - frozen
    """What happens to `output`, the one that moves most."""
    is_before_run: bool = False
    """Whether it comes in optimizing or loading, so that `sample` has no part in it."""

    def resembles(self, other: "Mismatch") -> bool:
        """Whether this is the same fault, perhaps seen in a model that was cut down."""
        if self.failure and other.failure:
            return self.failure.signature == other.failure.signature
        if self.failure or other.failure:
            return False
        return not (self.nodes and other.nodes) or bool(self.nodes & other.nodes)

    def is_among(self, harmless: Iterable["Mismatch"]) -> bool:
        """Those moved no output. One that plainly does is not excused by looking like them."""
        return self.effect.size <= VISIBLE and any(map(self.resembles, harmless))

    @property
    def is_edge(self) -> bool:
        return self.sample is not None and self.sample.origin == Origin.EDGE
