"""Excludes padded positions from a comparison, by zeroing the output elements that a mask input marks as padding.

Applications do not read a model's outputs at padded positions, so a difference there does not matter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values
from ortcheck.variants.variant import Variant


@dataclass(frozen=True)
class Padding:
    """The mask inputs of a model, which say which positions of its outputs are padding.

    A mask applies to an output if it is a 2-D array of zeros and ones with the shape of the output's first two axes.
    """

    model: Model
    masks: Sequence[str]

    def hidden(self, sample: Sample, outputs: Values) -> Values:
        """Return a copy of `outputs` with zeros at the positions that the masks in `sample` mark as padding."""
        values = dict(outputs)
        for name, value in outputs.items():
            padded = self.positions(sample, name, value)
            if padded is not None:
                values[name] = value.copy()
                values[name][padded] = 0
        return values

    def positions(self, sample: Sample, output: str, value: object) -> Array | None:
        """Return a boolean array over the first two axes of `value`, the value of `output`, that is True at padding.

        Returns None if no mask applies to the output, or if the masks mark none or all of its positions.
        """
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
            return None
        for name in self.masks:
            mask = np.asarray(sample.values.get(name))
            if mask.ndim != 2 or mask.shape != value.shape[:2] or not np.isin(mask, (0, 1)).all():
                continue
            # A fixed second axis holds features or classes, whose number equals the number of tokens only by chance.
            if value.ndim == 2 and self._has_fixed_width(output):
                continue
            # In a "padding mask", 1 means padding in some frameworks and a real token in others. The first position
            # is assumed to be a real token, which settles the convention.
            if "pad" in name.lower() and mask.size:
                token_value = mask.flat[0]
            else:
                token_value = 1
            padded = mask != token_value
            if padded.any() and not padded.all():
                return np.asarray(padded)
        return None

    def _has_fixed_width(self, output: str) -> bool:
        """Return True if the last axis of `output` has a static size in the model."""
        dims = shapes.dims(self.model.types.get(output))
        return bool(dims and isinstance(dims[-1], int))


@dataclass(frozen=True)
class Unpadded(Variant):
    """A variant that runs another variant (`inner`) and sets the padded positions of its outputs to zero.

    It returns no graph, so only the model's outputs can be compared.
    """

    inner: Variant = field(kw_only=True)
    padding: Padding = field(kw_only=True)

    @classmethod
    def of(cls, inner: Variant, padding: Padding) -> "Unpadded":
        """Wrap `inner` so that its outputs are zero at padded positions, keeping its runtime, model and options."""
        return cls(inner.runtime, inner.model, inner.options, inner=inner, padding=padding)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        outcome = self.inner.run(samples, timeout)
        runs: dict[Sample, Values | Failure] = {}
        for sample, result in outcome.runs.items():
            if isinstance(result, Failure):
                runs[sample] = result
            else:
                runs[sample] = self.padding.hidden(sample, result)
        return replace(outcome, runs=runs, graph=None)

    def product(self) -> Model | Failure:
        return self.inner.product()

    def __str__(self) -> str:
        return f"{self.inner}, without padding"
