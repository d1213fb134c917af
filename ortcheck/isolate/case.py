"""A model together with the sample that makes it go wrong."""

from dataclasses import dataclass

from ortcheck.compare.metrics.difference import QUANTIZERS, VISIBLE, VISIBLE_IF_QUANTIZED
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample, Values


@dataclass(frozen=True)
class Case:
    """What locating and reducing make smaller."""

    model: Model
    samples: tuple[Sample, ...]
    """One, or none if the fault is in loading and no sample is known."""

    @classmethod
    def of(cls, model: Model, mismatch: Mismatch) -> "Case":
        """The whole model, on the sample that showed the mismatch."""
        return cls(model, (mismatch.sample,) if mismatch.sample else ())

    @property
    def values(self) -> Values:
        """Those of the sample."""
        return self.samples[0].values

    @property
    def visible_error(self) -> float:
        """The error from which anyone would see a fault in this model."""
        return VISIBLE_IF_QUANTIZED if self.model.operators & QUANTIZERS else VISIBLE

    def changed(self, model: Model, values: Values | None = None) -> "Case":
        """With another model, and those of the values (by default the present ones) that it takes."""
        old = self.samples[0]
        offered = old.values if values is None else values
        taken = {value.name for value in model.proto.graph.input}
        kept = {name: value for name, value in offered.items() if name in taken}
        is_same = kept.keys() == old.values.keys() and all(kept[name] is old.values[name] for name in kept)
        if is_same:
            return Case(model, (old,))  # what is known of a sample goes by its identity
        return Case(model, (Sample(old.name, kept, old.origin),))
