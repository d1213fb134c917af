"""Says when finding no fault is no pass. A sample that exercises nothing, or cannot be judged, is no evidence."""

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

# These pick a label from scores, or pass it on. None of them has weights that could be wrong.
_LABEL_PICKING = frozenset(
    "ArgMax ArgMin Cast Flatten Identity LogSoftmax Reshape Softmax Squeeze TopK Unsqueeze".split()
)
_MIN_DIFFERENT_SAMPLES = 2
_MIN_DIFFERENT_SAMPLES_FOR_LABELS = 3  # two samples often have the same label by chance


class Tested:
    """Keeps track of the rewritten regions that some sample has given something to work on."""

    def __init__(self, samples: Sequence[Sample], outputs: Sequence[Values]) -> None:
        """`outputs` are the reference's, for each sample."""
        self._is_real = any(sample.origin == Origin.GIVEN for sample in samples)
        self._is_empty_on_purpose = _have_empty_input(samples)
        self._outputs = outputs
        self._activities: dict[str, Activity] = {}

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Take in one sample. Each region keeps the most that it has had."""
        for measurement in measurements:
            before = self._activities.get(measurement.tensor, Activity.EMPTY)
            self._activities[measurement.tensor] = max(before, measurement.activity)

    def why_too_little(self) -> str | None:
        """The reason for `unchecked`, if there is one so far."""
        empty = self._regions_with(Activity.EMPTY)
        # A model may select rare elements on a side path. That is like a branch not taken, unless an output is empty.
        if empty and self._has_empty_output() and not self._is_empty_on_purpose:
            return _why_idle(empty[0], "empty tensors")
        if only_nan := self._regions_with(Activity.NAN):
            return _why_idle(only_nan[0], "NaN")
        flat = self._regions_with(Activity.FLAT)
        if not flat or self._is_real:
            return None
        # A trained network may have a few layers that are dead for every input. Those are like branches not taken.
        if len(flat) >= len(self._regions_with(Activity.VARIED)) or _are_all_alike(self._outputs):
            return _why_idle(flat[0], "one value throughout")
        return None

    def _has_empty_output(self) -> bool:
        return any(all(_is_empty(run[name]) for run in self._outputs) for name in self._outputs[0])

    def _regions_with(self, activity: Activity) -> list[str]:
        return [tensor for tensor, most in self._activities.items() if most is activity]


def _why_idle(tensor: str, what: str) -> str:
    return (
        f"even unoptimized, every sample brings only {what} to {tensor}, so its rewrite was never tested; "
        "give --inputs that are real."
    )


def _are_all_alike(runs: Sequence[Values]) -> bool:
    """Whether several samples give the same outputs, whatever their sizes."""
    if len(runs) < 2:
        return False
    first, *others = runs
    return all(_has_same_values(value, other.get(name)) for other in others for name, value in first.items())


def _has_same_values(one: object, other: object) -> bool:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.size and other.size):
        return False
    return bool(one.flat[0] == other.flat[0]) and np.array_equal(np.unique(one), np.unique(other))


def why_no_evidence(model: Model, runs: Mapping[Sample, Values], source: Model | None = None) -> str | None:
    """Return why agreeing on these outputs shows nothing, or None if every output was exercised.

    An output is not exercised if it is always empty, always NaN, or the same for several different samples.
    `source` is the model that gave `runs`, unless they were recorded elsewhere.
    """
    if reason := why_nothing_compared(model, runs):
        return reason
    by_output = _dependent_outputs(model, runs)
    dependent = list(by_output)
    constant = [name for name, values in by_output.items() if values and is_constant(model, name, values)]
    varied = [name for name in dependent if name not in constant]
    for name in constant:
        if not (varied and _follows_from(varied, name, model, source)):
            return f"{name} is the same on every sample, so agreeing on it shows nothing; give --inputs that change it."
    return None


def why_nothing_compared(model: Model, runs: Mapping[Sample, Values]) -> str | None:
    """Return which output is empty or NaN on all of these samples, if any is."""
    for name, values in _dependent_outputs(model, runs).items():
        if not values and not _have_empty_input(runs):
            return f"{name} is empty on every sample, so nothing was compared; give --inputs that fill it."
        if values and all(map(_has_no_number, values.values())):
            return f"even unoptimized, every sample gives only NaN or infinity in {name}; give --inputs that do not."
    return None


def _dependent_outputs(model: Model, runs: Mapping[Sample, Values]) -> dict[str, dict[Sample, Any]]:
    """Gather each output that depends on the inputs' values, from the samples on which it is not empty."""
    found: dict[str, dict[Sample, Any]] = {}
    for sample, outputs in runs.items():
        for name in filter(model.index.value_dependent.__contains__, outputs):
            values = found.setdefault(name, {})
            if not _is_empty(outputs[name]):
                values[sample] = outputs[name]
    return found


def _follows_from(varied: Sequence[str], output: str, model: Model, source: Model | None) -> bool:
    """Return True if the outputs that varied cover this one too, as a classifier's scores cover its label.

    The nodes that only this output needs must pick a label, or else have no weights and be the same in both models.
    """
    own = _own_nodes(model, output, varied)
    if all(node.op_type in _LABEL_PICKING for node in own):
        return True
    steps = _steps(model, own)
    return source is not None and steps is not None and steps == _steps(source, _own_nodes(source, output, varied))


def _own_nodes(model: Model, output: str, others: Sequence[str]) -> list[NodeProto]:
    index = model.index
    positions = (index.ancestors([output]) - index.ancestors(others)).intersection(index.working)
    return [index.nodes[i] for i in sorted(positions)]


def _steps(model: Model, nodes: Sequence[NodeProto]) -> list[object] | None:
    """Describe what nodes do, whatever their names and precision. None if they have weights or subgraphs."""
    steps: list[object] = []
    for node in nodes:
        stored = [model.scopes.constant(name) for name in node.input if name in model.index.constant]
        constants = [weights.array(tensor, model.folder) for tensor in stored if tensor is not None]
        has_weights = any(value.dtype.kind == "f" and value.size > 1 for value in constants)
        if has_weights or len(constants) < len(stored) or any(walk.subgraphs(node)):
            return None
        if node.op_type not in ("Cast", "Identity"):
            attributes = {one.name: str(walk.attribute(node, one.name)) for one in node.attribute}
            values = [
                f"{value.item():.3g}" if value.dtype.kind == "f" and value.size else value.tolist()
                for value in constants
            ]
            steps.append((node.op_type, attributes, values))
    return steps


def is_constant(model: Model, output: str, values: Mapping[Sample, Any]) -> bool:
    """Return True if an output stays the same over several samples that differ in the inputs that it reads."""
    first, *others = values.values()
    if not all(_repeats(first, other) for other in others):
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
    return any(not _repeats(one.values.get(name), other.values.get(name)) for name in inputs)


def _repeats(one: Any, other: Any) -> bool:
    """Return True if two values are equal, or are one value or one row repeated at different sizes."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)) or one.shape == other.shape:
        return not difference_of(one, other)
    if one.ndim != other.ndim or not (one.size and other.size):
        return False
    # Along each axis whose size differs, both must repeat the first slice.
    first = one[tuple(slice(None if a == b else 1) for a, b in zip(one.shape, other.shape, strict=True))]
    return not any(difference_of(np.broadcast_to(first, array.shape), array) for array in (one, other))


def _have_empty_input(samples: Iterable[Sample]) -> bool:
    """Return True if a sample holds no value at all. Empty results are then what the user means to test."""
    return any(all(map(_is_empty, sample.values.values())) for sample in samples if sample.values)


def _is_empty(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return isinstance(value, np.ndarray) and value.size == 0


def _has_no_number(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_has_no_number, value))
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).any()


def decisive_doubt(doubts: Mapping[Sample, str], samples: Collection[Sample]) -> str | None:
    """The reason for `unchecked`, if one of the user's samples is in doubt, or every ordinary one."""
    usual = [sample for sample in samples if sample.origin != Origin.EDGE]
    in_doubt = [sample for sample in usual if sample in doubts]
    decisive = [sample for sample in in_doubt if sample.origin == Origin.GIVEN or len(in_doubt) == len(usual)]
    if not decisive:
        return None
    return f"it cannot be told whether {decisive[0].name} comes out right: {doubts[decisive[0]]}."
