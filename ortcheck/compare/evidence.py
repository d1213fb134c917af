"""Detects when a comparison that found no mismatch still proves nothing.

Two runs agree trivially if a tensor is always empty, always NaN, or the same for every input. The functions here return
a reason in those cases, which turns the verdict into `unchecked`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from ortcheck.compare.metrics.difference import difference_of, is_discrete
from ortcheck.compare.regions.measurement import Activity, Measurement
from ortcheck.graph import walk, weights
from ortcheck.graph.model import Model
from ortcheck.results import Origin
from ortcheck.runtime.trial import Sample, Values

# Operators that pick a label from scores or pass a label on. None of them has weights that could be wrong.
_LABEL_PICKING = frozenset(
    "ArgMax ArgMin Cast Flatten Identity LogSoftmax Reshape Softmax Squeeze TopK Unsqueeze".split()
)
# An output counts as constant only if it is the same for this many samples with different inputs.
_MIN_DIFFERENT_SAMPLES = 2
# Labels need one more, because two samples often have the same label by chance.
_MIN_DIFFERENT_SAMPLES_FOR_LABELS = 3


class Tested:
    """A record of how well the samples so far have exercised each rewritten graph region."""

    def __init__(self, samples: Sequence[Sample], outputs: Sequence[Values]) -> None:
        """Start with no region tested. `outputs` holds the baseline's outputs for each of the `samples`."""
        self._has_given_sample = any(sample.origin == Origin.GIVEN for sample in samples)
        self._is_empty_on_purpose = _have_empty_input(samples)
        self._outputs = outputs
        self._activities: dict[str, Activity] = {}

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Record the region measurements of one sample, keeping the highest activity seen for each region."""
        for measurement in measurements:
            before = self._activities.get(measurement.tensor, Activity.EMPTY)
            self._activities[measurement.tensor] = max(before, measurement.activity)

    def why_too_little(self) -> str | None:
        """Return a reason if the samples so far left a region untested, or None if they are sufficient."""
        empty = self._regions_with(Activity.EMPTY)
        # A side path that selects rare elements is often empty. Like a branch not taken, that is accepted, unless an
        # output is always empty too.
        if empty and self._has_empty_output() and not self._is_empty_on_purpose:
            return _why_idle(empty[0], "empty tensors")
        if only_nan := self._regions_with(Activity.NAN):
            return _why_idle(only_nan[0], "NaN")
        flat = self._regions_with(Activity.FLAT)
        if not flat or self._has_given_sample:
            return None
        # A trained network may have a few layers that are dead for every input. So constant tensors are accepted,
        # unless they reach half of the regions or all samples give the same outputs.
        if len(flat) >= len(self._regions_with(Activity.VARIED)) or _are_all_alike(self._outputs):
            return _why_idle(flat[0], "one repeated value")
        return None

    def _has_empty_output(self) -> bool:
        """Return True if some output is empty on every sample."""
        return any(all(_is_empty(run[name]) for run in self._outputs) for name in self._outputs[0])

    def _regions_with(self, activity: Activity) -> list[str]:
        return [tensor for tensor, most in self._activities.items() if most is activity]


def _why_idle(tensor: str, what: str) -> str:
    """Return the message for a region that ends at `tensor` and only ever saw `what`, such as "NaN"."""
    return (
        f"every sample gives only {what} at {tensor}, even with optimization disabled, so the optimized nodes there "
        "were never tested; give real data with --inputs."
    )


def _are_all_alike(runs: Sequence[Values]) -> bool:
    """Return True if there are at least two runs and each output holds the same values in all, whatever its shape."""
    if len(runs) < 2:
        return False
    first, *others = runs
    for other in others:
        for name, value in first.items():
            if not _has_same_values(value, other.get(name)):
                return False
    return True


def _has_same_values(one: object, other: object) -> bool:
    """Return True if two non-empty arrays have the same first element and the same set of distinct values."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.size and other.size):
        return False
    return bool(one.flat[0] == other.flat[0]) and np.array_equal(np.unique(one), np.unique(other))


def why_no_evidence(model: Model, runs: Mapping[Sample, Values], source: Model | None = None) -> str | None:
    """Return a reason why agreement on these outputs proves nothing, or None if every output was exercised.

    An output is not exercised if it is always empty, always NaN, or the same for several different samples. `source` is
    the model that produced `runs`, or None if they were recorded elsewhere.
    """
    if reason := why_nothing_compared(model, runs):
        return reason
    by_output = _dependent_outputs(model, runs)
    dependent = list(by_output)
    constant = [name for name, values in by_output.items() if values and is_constant(model, name, values)]
    varied = [name for name in dependent if name not in constant]
    for name in constant:
        if not (varied and _follows_from(varied, name, model, source)):
            return f"{name} is the same on every sample, so comparing it proves nothing; give --inputs that change it."
    return None


def why_nothing_compared(model: Model, runs: Mapping[Sample, Values]) -> str | None:
    """Return a reason if some output is empty on every sample or never has a finite value, and otherwise None."""
    for name, values in _dependent_outputs(model, runs).items():
        if not values and not _have_empty_input(runs):
            return f"{name} is empty on every sample, so nothing was compared; give --inputs that fill it."
        if values and all(map(_has_no_number, values.values())):
            return (
                f"every sample gives only NaN or infinity in {name}, even with optimization disabled; "
                "give --inputs that produce finite values."
            )
    return None


def _dependent_outputs(model: Model, runs: Mapping[Sample, Values]) -> dict[str, dict[Sample, Any]]:
    """Return the non-empty values, by sample, of each output that depends on the values of the model's inputs."""
    found: dict[str, dict[Sample, Any]] = {}
    for sample, outputs in runs.items():
        for name in filter(model.index.value_dependent.__contains__, outputs):
            values = found.setdefault(name, {})
            if not _is_empty(outputs[name]):
                values[sample] = outputs[name]
    return found


def _follows_from(varied: Sequence[str], output: str, model: Model, source: Model | None) -> bool:
    """Return True if a constant `output` is derived from the `varied` outputs, as a label is from class scores.

    Comparing the varied outputs then covers the constant output too. The nodes that only `output` needs must just pick
    a label, or else have no weights and be the same in `model` and `source`.
    """
    own = _own_nodes(model, output, varied)
    if all(node.op_type in _LABEL_PICKING for node in own):
        return True
    operations = _operations(model, own)
    if source is None or operations is None:
        return False
    return operations == _operations(source, _own_nodes(source, output, varied))


def _own_nodes(model: Model, output: str, others: Sequence[str]) -> list[NodeProto]:
    """Return the nodes that are needed to compute `output` but none of the `others`."""
    index = model.index
    positions = (index.ancestors([output]) - index.ancestors(others)).intersection(index.working)
    return [index.nodes[i] for i in sorted(positions)]


def _operations(model: Model, nodes: Sequence[NodeProto]) -> list[object] | None:
    """Return a summary of what the nodes compute that can be compared across models, ignoring names and precision.

    The result is None if a node has weights, a subgraph, or a constant input whose value is not stored.
    """
    operations: list[object] = []
    for node in nodes:
        stored = [model.scopes.constant(name) for name in node.input if name in model.index.constant]
        constants = [weights.array(tensor, model.folder) for tensor in stored if tensor is not None]
        has_weights = any(value.dtype.kind == "f" and value.size > 1 for value in constants)
        if has_weights or len(constants) < len(stored) or any(walk.subgraphs(node)):
            return None
        if node.op_type not in ("Cast", "Identity"):
            attributes = {one.name: str(walk.attribute(node, one.name)) for one in node.attribute}
            values: list[object] = []
            for value in constants:
                if value.dtype.kind == "f" and value.size:
                    values.append(f"{value.item():.3g}")  # few digits, so that float16 and float32 compare equal
                else:
                    values.append(value.tolist())
            operations.append((node.op_type, attributes, values))
    return operations


def is_constant(model: Model, output: str, values: Mapping[Sample, Any]) -> bool:
    """Return True if an output has the same value for several samples that differ in the inputs it depends on."""
    first, *others = values.values()
    if not all(repeats(first, other) for other in others):
        return False
    index = model.index
    read = {output}.union(*(index.reads[i] for i in index.ancestors([output]))).intersection(index.inputs)
    holds_labels = isinstance(first, np.ndarray) and is_discrete(first.dtype)
    needed = _MIN_DIFFERENT_SAMPLES_FOR_LABELS if holds_labels else _MIN_DIFFERENT_SAMPLES
    different: list[Sample] = []
    for sample in values:
        if all(_differ_in(read, sample, other) for other in different):
            different.append(sample)
        if len(different) == needed:
            return True
    return False


def _differ_in(inputs: Collection[str], one: Sample, other: Sample) -> bool:
    """Return True if two samples have different values for any of the named inputs."""
    return any(not repeats(one.values.get(name), other.values.get(name)) for name in inputs)


def repeats(one: Any, other: Any) -> bool:
    """Return True if two values are equal, or are one value or one row repeated at different sizes."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)) or one.shape == other.shape:
        return not difference_of(one, other)
    if one.ndim != other.ndim or not (one.size and other.size):
        return False
    # Along each axis whose size differs, both must repeat the first slice.
    first = one[tuple(slice(None if a == b else 1) for a, b in zip(one.shape, other.shape, strict=True))]
    return not any(difference_of(np.broadcast_to(first, array.shape), array) for array in (one, other))


def _have_empty_input(samples: Iterable[Sample]) -> bool:
    """Return True if all inputs of some sample are empty. Empty results are then what the user means to test."""
    return any(all(map(_is_empty, sample.values.values())) for sample in samples if sample.values)


def _is_empty(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return isinstance(value, np.ndarray) and value.size == 0


def _has_no_number(value: Any) -> bool:
    """Return True if a float tensor, or every tensor of a sequence, holds only NaN and infinity."""
    if isinstance(value, list):
        return all(map(_has_no_number, value))
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).any()


def why_inconclusive(inconclusive: Mapping[Sample, str], samples: Collection[Sample]) -> str | None:
    """Return a reason for the verdict `unchecked` if the inconclusive samples rule out a pass, and otherwise None.

    They do if they include a sample that the user gave, or every sample that is not an edge case.
    """
    usual = [sample for sample in samples if sample.origin != Origin.EDGE]
    undecided = [sample for sample in usual if sample in inconclusive]
    are_all_inconclusive = len(undecided) == len(usual)
    for sample in undecided:
        if sample.origin == Origin.GIVEN or are_all_inconclusive:
            return f"the result for {sample.name} is inconclusive: {inconclusive[sample]}."
    return None
