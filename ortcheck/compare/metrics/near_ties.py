"""Finds the labels that a small loss may rightly change, as the decision behind them was close."""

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
_PASSING = frozenset({"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_RECODING = frozenset({"ArrayFeatureExtractor", "Gather", "LabelEncoder", "Mul", "Not", "Where"})


@dataclass(frozen=True)
class NearTies:
    """Reads the scores behind one output of labels. They are known if one decision gives each label."""

    runtime: Runtime
    model: Model
    output: str
    samples: Sequence[Sample]
    limit: float
    """Two scores are tied if they are within this share of the scores' standard deviation."""

    @property
    def are_known(self) -> bool:
        """Whether a label that is not found to be tied is known not to be."""
        return bool(self._operands)

    def at(self, sample: Sample, want: Array, got: Array) -> Array:
        """Return a mask of the labels whose decision was close."""
        gaps = self._gaps(sample, want, got) if sample in self._operands and (want != got).any() else None
        if gaps is None or gaps.size != want.size:
            return np.zeros(want.shape, bool)
        return np.asarray(gaps.reshape(want.shape) <= self.limit * self._spread)

    @cached_property
    def _decision(self) -> NodeProto | None:
        index, name = self.model.index, self.output
        is_recoded = False
        while name in index.producer:
            node = index.nodes[index.producer[name]]
            if node.op_type in _DECISIONS:
                return None if node.op_type == "TopK" and is_recoded else node
            operands = [operand for operand in node.input if operand in index.value_dependent]
            if node.op_type not in _PASSING | _RECODING or len(operands) != 1:
                return None
            is_recoded |= node.op_type in _RECODING
            name = operands[0]
        return None

    @cached_property
    def _operands(self) -> dict[Sample, Values]:
        node = self._decision
        if node is None:
            return {}
        names = list(node.input if node.op_type in _COMPARISONS else node.input[:1])
        probed = self.runtime.probe(self.model, self.samples, names)
        found = {sample: values for sample, values in probed.items() if all(name in values for name in names)}
        return {
            sample: {name: np.asarray(values[name], np.float64) for name in names} for sample, values in found.items()
        }

    @cached_property
    def _spread(self) -> float:
        dependent = self.model.index.value_dependent
        arrays = [value for values in self._operands.values() for name, value in values.items() if name in dependent]
        scores = np.concatenate([array.ravel() for array in arrays])
        scores = scores[np.isfinite(scores)]
        return float(scores.std() or np.abs(scores).max()) if scores.size else 0

    def _gaps(self, sample: Sample, want: Array, got: Array) -> Array | None:
        """Return, for each label, how far the scores would have to move in order to change it."""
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
        # In a ranking nearly every entry has a close neighbour, so it matters which one took its place.
        shape = list(scores.shape)
        shape[axis] = -1
        try:
            picked = [np.take_along_axis(scores, ids.astype(np.int64).reshape(shape), axis) for ids in (want, got)]
        except (IndexError, ValueError):
            return None
        return np.asarray(np.abs(picked[0] - picked[1]))
