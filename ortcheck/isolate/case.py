"""Define `Case`: a model together with the sample on which it shows a mismatch."""

from dataclasses import dataclass

from ortcheck.compare.metrics.difference import QUANTIZERS, VISIBLE, VISIBLE_IF_QUANTIZED
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample, Values


@dataclass(frozen=True)
class Case:
    """A model and a sample that reproduce a mismatch. Locating and reducing replace it with smaller cases."""

    model: Model
    samples: tuple[Sample, ...]
    """Exactly one sample, or none if the model fails to load and no sample is known."""

    @classmethod
    def of(cls, model: Model, mismatch: Mismatch) -> "Case":
        """Build a case from a model and the sample on which the mismatch was seen."""
        return cls(model, (mismatch.sample,) if mismatch.sample else ())

    @property
    def values(self) -> Values:
        """The input values of the case's sample."""
        return self.samples[0].values

    @property
    def visible_error(self) -> float:
        """The relative error above which any simple comparison would flag this model. It is higher if quantized."""
        return VISIBLE_IF_QUANTIZED if self.model.operators & QUANTIZERS else VISIBLE

    def changed(self, model: Model, values: Values | None = None) -> "Case":
        """Return a case for another model, fed with the entries of `values` that are inputs of that model.

        `values` defaults to this case's own input values.
        """
        old = self.samples[0]
        offered = old.values if values is None else values
        taken = {value.name for value in model.proto.graph.input}
        kept = {name: value for name, value in offered.items() if name in taken}
        is_same = kept.keys() == old.values.keys() and all(kept[name] is old.values[name] for name in kept)
        if is_same:
            return Case(model, (old,))  # reuse the object, because cached results are keyed by sample identity
        return Case(model, (Sample(old.name, kept, old.origin),))
