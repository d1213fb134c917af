"""One way in which an optimized model goes wrong."""

from dataclasses import dataclass

from ortcheck.judge.difference import Difference
from ortcheck.runtime.trial import Failure, Sample


@dataclass(frozen=True)
class Symptom:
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

    def resembles(self, other: "Symptom") -> bool:
        """Whether this is the same fault, perhaps seen in a model that was cut down."""
        if self.failure and other.failure:
            return self.failure.signature == other.failure.signature
        if self.failure or other.failure:
            return False
        return not (self.nodes and other.nodes) or bool(self.nodes & other.nodes)

    @property
    def is_edge(self) -> bool:
        return self.sample is not None and self.sample.origin == "edge"
