"""Defines `Mismatch`, a wrong result or a failure that a candidate showed on one sample."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ortcheck.compare.metrics.difference import VISIBLE, Difference
from ortcheck.results import Kind, Level, Origin, percent
from ortcheck.runtime.trial import Failure, Sample


@dataclass(frozen=True, eq=False)
class Mismatch:
    """A failure, a wrong graph region or a wrong output that was seen on one sample, with its cause not yet known."""

    kind: Kind
    sample: Sample | None
    """The inputs on which the mismatch was seen. None if the model does not load and no sample is known."""
    level: Level = Level.DISABLE
    """The graph optimization level of the candidate."""
    failure: Failure | None = None
    is_before_run: bool = False
    """Whether the failure happened while optimizing or loading the model, and so does not depend on `sample`."""
    nodes: frozenset[int] = frozenset()
    """The tags of the nodes at which the mismatch appears. Empty if they are not known."""
    tensor: str = ""
    """The name of the tensor that the wrong graph region computes, or of the wrong output if no region is known."""
    error: Difference = field(default_factory=Difference)
    """The difference between the candidate's and the baseline's value of `tensor`."""
    noise: float = 0
    """The relative error in `tensor` that normal rounding explains."""
    output: str = ""
    """The name of the model output that differs most."""
    effect: Difference = field(default_factory=Difference)
    """The difference between the candidate's and the baseline's value of `output`."""
    description: str = ""
    """Text that replaces `effect` in messages, set by a tolerance that has its own measure of error."""

    @property
    def is_on_edge_sample(self) -> bool:
        """Whether the mismatch was seen on an edge-case sample, which makes it a warning unless `--strict` is given."""
        return self.sample is not None and self.sample.origin is Origin.EDGE

    def resembles(self, other: "Mismatch") -> bool:
        """Return True if both mismatches may come from the same fault, even if one was seen in a cut-down model.

        Two failures must have the same signature. Two wrong results must share a node, if the nodes of both are known.
        """
        if self.failure and other.failure:
            return self.failure.signature == other.failure.signature
        if self.failure or other.failure:
            return False
        if self.nodes and other.nodes:
            return not self.nodes.isdisjoint(other.nodes)
        return True

    def recurs_as(self, other: "Mismatch") -> bool:
        """Return True if `other` resembles this mismatch, is on the same sample, and has exactly the same failure."""
        return other.sample is self.sample and other.failure == self.failure and self.resembles(other)

    def is_excused_by(self, harmless: Iterable["Mismatch"]) -> bool:
        """Return True if this mismatch barely changes the outputs and resembles one of the `harmless` mismatches.

        A mismatch is harmless if it changed no output. Resembling one does not excuse an output error above `VISIBLE`.
        """
        return self.effect.size <= VISIBLE and any(map(self.resembles, harmless))

    def __str__(self) -> str:
        if self.failure:
            return self.failure.summary
        # Start with the output's name: `config/accepted.py` recognizes a known finding by its first word.
        if self.description:
            return f"{self.output} {self.description}"
        rounding = ""
        if self.noise and self.error.size < math.inf:
            rounding = f"; normal rounding error is about {percent(self.noise, digits=1)}"
        if self.tensor == self.output or self.effect.structural:
            return f"{self.output} {self.effect}{rounding}"
        effect = f"{self.output} {self.effect}" if self.effect else "No output changes on this sample"
        return f"{effect}. Where the error arises, {self.tensor} {self.error}{rounding}"
