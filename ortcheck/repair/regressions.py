"""Detects ways in which a fix is worse than the original model.

These tests do not need to know the correct outputs, so they apply to every fix. Each returns a clause for the user
about the fixed model, or None if it finds nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortcheck.compare import evidence
from ortcheck.compare.metrics.difference import difference_of
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.trial import Failure, Outcome, Sample


def changed_interface(original: Model, fixed: Model, *, compares_types: bool, compares_shapes: bool) -> str | None:
    """Describe how the fixed model's inputs, outputs or metadata differ from the original's, or return None.

    Element types and metadata are compared only with `compares_types`, and declared shapes only with `compares_shapes`.
    """
    old, new = _interface(original), _interface(fixed)
    if [value.name for value in old] != [value.name for value in new]:
        return "it has different inputs or outputs"
    for before, after in zip(old, new, strict=True):
        one, other = shapes.element(before.type), shapes.element(after.type)
        if compares_types and one.tensor_type.elem_type != other.tensor_type.elem_type:
            return f"it changes the type of {before.name}"
        if compares_shapes and shapes.dims(one) != shapes.dims(other):
            return f"it changes the declared shape of {before.name}"
        # ONNX Runtime rejects all other sizes of a dimension that became fixed, even if no sample shows that.
        if before.name in original.index.inputs and _fixes_a_size(shapes.dims(one), shapes.dims(other)):
            return f"it makes a dynamic dimension of {before.name} static"
    if compares_types and original.proto.metadata_props != fixed.proto.metadata_props:
        return "it changes the metadata"
    return None


def _interface(model: Model) -> list[ValueInfoProto]:
    """Return the model's inputs and outputs, without the initializers listed as inputs, which callers do not feed."""
    return [*model.index.inputs.values(), *model.proto.graph.output]


def _fixes_a_size(old: shapes.Dims | None, new: shapes.Dims | None) -> bool:
    """Return True if a dimension that is dynamic in `old` has a fixed size in `new`."""
    pairs = zip(old or (), new or (), strict=False)
    return any(isinstance(after, int) and not isinstance(before, int) for before, after in pairs)


@dataclass(frozen=True)
class BeforeAndAfter:
    """Three runs of the same samples: the original unoptimized, the original as deployed, and the fix as deployed."""

    model: Model
    samples: Sequence[Sample]
    baseline: Outcome
    original: Outcome
    fixed: Outcome

    def new_failure(self) -> str | None:
        """Describe a failure of the fix to load, or to run a sample that the original runs, or return None."""
        if self.fixed.failure:
            return f"it does not load ({self.fixed.failure.summary})"
        for sample in self.original.accepted(self.baseline.accepted(self.samples)):
            if isinstance(failure := self.fixed.result(sample), Failure):
                return f"it fails on {sample.name}, which the original runs ({failure.summary})"
        return None

    def new_nan(self, samples: Sequence[Sample]) -> str | None:
        """Describe an output that has NaN or infinity in the fix but not in the original, or return None."""
        for sample in samples:
            before = self.original.outputs(sample) or {}
            unoptimized = self.baseline.outputs(sample) or {}
            for name, value in (self.fixed.outputs(sample) or {}).items():
                # On an edge-case sample, NaN is often the right answer, which a faulty optimizer may have hidden.
                is_right = sample.origin is Origin.EDGE and not _is_finite(unoptimized.get(name))
                if name in before and _is_finite(before[name]) and not _is_finite(value) and not is_right:
                    return f"it gives NaN or infinity in {name} on {sample.name}, and the original does not"
        return None

    def new_constant(self, *, trusts_baseline: bool) -> str | None:
        """Describe an output that varies with the inputs in the original but is constant in the fix, or return None.

        With `trusts_baseline`, an output that is also constant in the unoptimized run is accepted. An example is an
        alarm flag that only the fault ever sets.
        """
        usual = [sample for sample in self.samples if sample.origin is not Origin.EDGE]
        ran = self.fixed.accepted(self.original.accepted(usual))
        for name in self.model.index.outputs if ran else ():
            before, after = (_values(outcome, ran, name) for outcome in (self.original, self.fixed))
            if not evidence.is_constant(self.model, name, after) or evidence.is_constant(self.model, name, before):
                continue
            unoptimized = _values(self.baseline, ran, name)
            if not (trusts_baseline and evidence.is_constant(self.model, name, unoptimized)):
                return f"it gives the same {name} on every sample, and the original does not"
        return None

    def new_shape(self) -> str | None:
        """Describe an output whose shape or type differs from the original's, both unoptimized and as deployed, if any.

        Outputs whose size depends on the data, such as those of NonMaxSuppression, are ignored.
        """
        for sample in self.samples:
            originals = list(filter(None, (self.baseline.outputs(sample), self.original.outputs(sample))))
            for name, value in (self.fixed.outputs(sample) or {}).items():
                changes = [difference_of(outputs.get(name), value).structural for outputs in originals]
                if changes and all(changes) and not self.model.index.is_sized_by_values(name):
                    return f"on {sample.name}, {name} {changes[0]}"
        return None


def _values(outcome: Outcome, samples: Sequence[Sample], name: str) -> Mapping[Sample, Any]:
    """Return the value of one output for each sample, with None where the sample did not produce it."""
    return {sample: (outcome.outputs(sample) or {}).get(name) for sample in samples}


def _is_finite(value: Any) -> bool:
    """Return False if a float tensor, or any tensor in a sequence, contains NaN or infinity."""
    if isinstance(value, list):
        return all(map(_is_finite, value))
    return not (isinstance(value, np.ndarray) and value.dtype.kind == "f") or bool(np.isfinite(value).all())
