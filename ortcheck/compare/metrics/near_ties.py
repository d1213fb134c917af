"""Finds the labels that a small loss of precision may legitimately change.

A label is a near tie if the scores from which an ArgMax, ArgMin, TopK or comparison chose it were almost equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_COMPARISONS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_DECISIONS = _COMPARISONS | {"ArgMax", "ArgMin", "TopK"}
# Operators that pass labels on unchanged.
_PASSING = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Operators that map each label to another value.
_RECODING = frozenset({"ArrayFeatureExtractor", "Gather", "LabelEncoder", "Mul", "Not", "Where"})


@dataclass(frozen=True)
class NearTies:
    """The near ties in one output of labels, found by reading the scores that the labels were chosen from."""

    runtime: Runtime
    model: Model
    output: str
    samples: Sequence[Sample]
    limit: float
    """The gap up to which two scores are tied, as a fraction of the scores' standard deviation."""

    @property
    def are_known(self) -> bool:
        """Whether the scores behind the labels could be read. If not, `at` finds no ties even where there are some."""
        return bool(self._operands)

    def at(self, sample: Sample, want: Array, got: Array) -> Array:
        """Return a boolean mask of the labels in one sample that are near ties. It is all False if no label changed."""
        gaps = None
        if sample in self._operands and (want != got).any():
            gaps = self._gaps(sample, want, got)
        if gaps is None or gaps.size != want.size:
            return np.zeros(want.shape, bool)
        return np.asarray(gaps.reshape(want.shape) <= self.limit * self._spread)

    @cached_property
    def _decision(self) -> NodeProto | None:
        """The single node that decides the output's labels, or None if the labels cannot be traced to one node."""
        index, name = self.model.index, self.output
        is_recoded = False
        while name in index.producer:
            node = index.nodes[index.producer[name]]
            if node.op_type in _DECISIONS:
                # For TopK, `_gaps` uses the labels as indices into the scores, which recoded labels are not.
                return None if node.op_type == "TopK" and is_recoded else node
            operands = [operand for operand in node.input if operand in index.value_dependent]
            if node.op_type not in _PASSING | _RECODING or len(operands) != 1:
                return None
            is_recoded |= node.op_type in _RECODING
            name = operands[0]
        return None

    @cached_property
    def _operands(self) -> dict[Sample, Values]:
        """The values that the deciding node compares, by sample. Empty if there is no such node."""
        node = self._decision
        if node is None:
            return {}
        names = list(node.input if node.op_type in _COMPARISONS else node.input[:1])
        probed = self.runtime.probe(self.model, self.samples, names)
        operands: dict[Sample, Values] = {}
        for sample, values in probed.items():
            if all(name in values for name in names):
                operands[sample] = {name: np.asarray(values[name], np.float64) for name in names}
        return operands

    @cached_property
    def _spread(self) -> float:
        """The standard deviation of the finite scores over all samples, or their magnitude if they are all equal."""
        dependent = self.model.index.value_dependent
        arrays = []
        for values in self._operands.values():
            arrays += [value for name, value in values.items() if name in dependent]
        scores = np.concatenate([array.ravel() for array in arrays])
        scores = scores[np.isfinite(scores)]
        return float(scores.std() or np.abs(scores).max()) if scores.size else 0

    def _gaps(self, sample: Sample, want: Array, got: Array) -> Array | None:
        """Return how far the scores would have to move to change each label, or None if that cannot be computed."""
        node, operands = self._decision, self._operands[sample]
        assert node
        scores = operands[node.input[0]]
        if node.op_type in _COMPARISONS:
            return np.asarray(np.abs(scores - operands[node.input[1]]))
        axis = walk.attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
        if scores.shape[axis] < 2:
            return None
        if node.op_type != "TopK":
            ranked = np.sort(scores if node.op_type == "ArgMax" else -scores, axis)
            return np.asarray(np.take(ranked, -1, axis) - np.take(ranked, -2, axis))
        # In a ranking nearly every entry has a close neighbour, so use the gap to the entry that replaced it.
        shape = list(scores.shape)
        shape[axis] = -1
        try:
            picked = [np.take_along_axis(scores, ids.astype(np.int64).reshape(shape), axis) for ids in (want, got)]
        except (IndexError, ValueError):
            return None
        return np.asarray(np.abs(picked[0] - picked[1]))
