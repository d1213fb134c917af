"""Hides the positions of an output that an input's mask marks as padding. Nobody reads what a model gives there."""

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
    """`masks` are inputs of `model`. One applies to an output whose first two axes are the mask's."""

    model: Model
    masks: Sequence[str]

    def hidden(self, sample: Sample, outputs: Values) -> Values:
        """With zeros at the padded positions."""
        values = dict(outputs)
        for name, value in outputs.items():
            padded = self.positions(sample, name, value)
            if padded is not None:
                values[name] = value.copy()
                values[name][padded] = 0
        return values

    def positions(self, sample: Sample, output: str, value: object) -> Array | None:
        """Where one output is padding. None if nowhere."""
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
            return None
        for name in self.masks:
            mask = np.asarray(sample.values.get(name))
            if mask.ndim != 2 or mask.shape != value.shape[:2] or not np.isin(mask, (0, 1)).all():
                continue
            if value.ndim == 2 and self._has_fixed_width(output):  # features or classes, as many as tokens by chance
                continue
            # A "padding mask" marks the padding in one framework, and the tokens in another. A text starts with one.
            padded = mask != (mask.flat[0] if "pad" in name.lower() and mask.size else 1)
            if padded.any() and not padded.all():
                return np.asarray(padded)
        return None

    def _has_fixed_width(self, output: str) -> bool:
        dims = shapes.dims(self.model.types.get(output))
        return bool(dims and isinstance(dims[-1], int))


@dataclass(frozen=True)
class Unpadded(Variant):
    """Another variant's outputs, with the padding hidden. It shows no graph."""

    inner: Variant = field(kw_only=True)
    padding: Padding = field(kw_only=True)

    @classmethod
    def of(cls, inner: Variant, padding: Padding) -> "Unpadded":
        """It has the model and the options of `inner`."""
        return cls(inner.runtime, inner.model, inner.options, inner=inner, padding=padding)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        outcome = self.inner.run(samples, timeout)
        runs = {
            sample: result if isinstance(result, Failure) else self.padding.hidden(sample, result)
            for sample, result in outcome.runs.items()
        }
        return replace(outcome, runs=runs, graph=None)

    def __str__(self) -> str:
        return f"{self.inner}, without padding"
