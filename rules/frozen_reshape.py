"""The model declares an axis as dynamic, but the target shape of a Reshape has that axis fixed at the size of the
export's example input. This happens when tracing meets int(x.shape[0]), or when the axis is made dynamic by hand.
Computing the target shape from the input's shape fixes it.

    Reshape(x, [1, 7, 4, 8])  ->  Reshape(x, [1, 7, 4, 8] * [Shape(x)[0], 1, 1, 1] / [1, 1, 1, 1])

Such a hard-coded size is called frozen. Frozen sizes are found by comparing the inputs of each Reshape on two samples:
a working sample, on which the model runs, and a failing sample with other sizes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from ortcheck.compare.metrics.difference import VISIBLE, difference_of
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin, Stage
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Sample, Values

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[N,3,4] x) => (float[N,3,2,2] y)
<int64[4] target = {2, 3, 2, 2}>
{
    split = Reshape(x, target)
    y = Softmax(split)
}
"""
# Each Reshape costs at least one run for each failing sample, so these limits bound the time of the search.
_MAX_RESHAPES = 400
_MAX_FAILING_SAMPLES = 6


@dataclass(frozen=True)
class FrozenTarget:
    """The entries of one Reshape's target shape that are hard-coded, but should follow the shape of its input."""

    length: int
    """The number of entries in the target shape."""
    shape: tuple[int, ...]
    """The shape of the Reshape's input on the working sample, which has the hard-coded sizes."""
    entries: dict[int, int]
    """A map from each dynamic axis of the input to the index of the target entry that must scale with that axis."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a single site with all Reshape nodes whose target shape hard-codes the size of a dynamic axis.

    The site's details map each node's tag to its `FrozenTarget`. A site is yielded only if the rewrite makes a failing
    sample run, so that a real limit on the model's sizes is not mistaken for this fault.
    """
    if not (evidence.samples and evidence.rejected and "Reshape" in model.operators):
        return
    working = evidence.samples[0]
    targets: dict[int, FrozenTarget] = {}
    repaired = None
    for failing in _at_other_sizes(evidence):
        extended = _find_frozen(model, evidence, working, failing, targets)
        if extended is not None and _is_plausible(model, _edited(model, extended), evidence, working, failing):
            targets = extended
            repaired = repaired or failing
    if targets:
        yield Site(frozenset(targets), targets, Kind.RUN_ERROR, repaired)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Multiply each hard-coded entry of a target shape by its axis's run-time size, divided by the exported size."""
    for tag, frozen in site.details.items():
        body, position = tags.locate(proto, tag)
        node = body.node[position]
        build = Builder(f"{node.output[0]}/target", walk.opset(proto))
        # Append a 1 to the input's shape, to serve as the factor for the entries that do not change.
        sizes = build.add("Concat", build.add("Shape", node.input[0]), build.ints([1]), axis=0)
        place_of_one = len(frozen.shape)
        target = node.input[1]
        exported_sizes = [1] * frozen.length
        for axis, entry in frozen.entries.items():
            picks = [place_of_one] * frozen.length
            picks[entry] = axis
            factors = build.add("Gather", sizes, build.ints(picks))
            target = build.add("Mul", target, factors)
            exported_sizes[entry] *= frozen.shape[axis]
        node.input[1] = build.add("Div", target, build.ints(exported_sizes))
        walk.insert(body, position, build.nodes)
    proto.graph.ClearField("value_info")  # the shape annotations hold the frozen sizes too


def describe(model: Model, site: Site) -> str:
    """Tell the user which Reshape nodes were made to follow their input's size."""
    return f"made the Reshape {site.label(model)} follow its input's size instead of the size fixed at export"


def _at_other_sizes(evidence: Evidence) -> list[Sample]:
    """Return failing samples that change an input axis which has the same size in all working samples.

    One sample is kept for each set of changed axes. Samples that change fewer axes come first.
    """

    def sizes(sample: Sample) -> set[tuple[str, int, int]]:
        """Return a tuple (input name, axis, size) for every axis of every input."""
        found: set[tuple[str, int, int]] = set()
        for name, value in sample.values.items():
            found.update((name, axis, size) for axis, size in enumerate(np.shape(value)))
        return found

    constant_sizes = set.intersection(*map(sizes, evidence.samples))
    by_change = {}
    for sample in evidence.rejected:
        if sample.origin == Origin.GIVEN:  # the user's samples take precedence
            by_change[frozenset(constant_sizes - sizes(sample))] = sample
    for sample in evidence.rejected:
        # Samples that change the same axes show the same thing, so the first one is enough.
        by_change.setdefault(frozenset(constant_sizes - sizes(sample)), sample)
    changes = sorted(filter(None, by_change), key=len)
    return [by_change[change] for change in changes[:_MAX_FAILING_SAMPLES]]


def _edited(model: Model, targets: dict[int, FrozenTarget]) -> Model:
    """Return a copy of the model with the given Reshape targets made dynamic."""
    proto = walk.copy(model.proto)
    rewrite(proto, Site(frozenset(targets), targets))
    return model.derive(proto)


def _find_frozen(
    model: Model, evidence: Evidence, working: Sample, failing: Sample, targets: dict[int, FrozenTarget]
) -> dict[int, FrozenTarget] | None:
    """Make hard-coded Reshape targets dynamic, in graph order, until the model runs on the sample `failing`.

    Return `targets` extended with the Reshape nodes that were changed, or None if the sample still fails.
    """
    targets = dict(targets)
    current = _edited(model, targets)
    nodes = [model.index.nodes[i] for i in model.index.working]
    reshapes = [node for node in nodes if node.op_type == "Reshape" and len(node.input) > 1]
    if targets and evidence.run(current, failing.values) is not None:
        return targets
    for node in reshapes[:_MAX_RESHAPES]:
        seen = evidence.runtime.probe(current, [working, failing], list(dict.fromkeys(node.input)))
        if len(seen) < 2:
            return None
        before, target = (seen[working][name] for name in node.input)
        after, other_target = (seen[failing][name] for name in node.input)
        entries = _frozen_entries(before.shape, after.shape, target.tolist(), other_target.tolist())
        if entries and (tag := tags.of(node)) is not None:
            if tag in targets:
                entries = targets[tag].entries | entries
            targets[tag] = FrozenTarget(len(target), before.shape, entries)
            current = _edited(model, targets)
            if evidence.run(current, failing.values) is not None:
                return targets
    return None


def _frozen_entries(
    before: tuple[int, ...], after: tuple[int, ...], target: list[int], other: list[int]
) -> dict[int, int]:
    """Map each input axis that changed size to the index of the Reshape target entry that failed to follow it.

    `before` and `target` are the Reshape's input shape and target shape on the working sample. `after` and `other` are
    the same on the failing sample. The result is empty if no entry is hard-coded.
    """
    if len(before) != len(after) or len(target) != len(other) or 0 in before:
        return {}
    # A 0 copies the input's size, and a -1 takes what is left.
    sizes = [before[place] if size == 0 else size for place, size in enumerate(target)]
    sizes = [math.prod(before) // -math.prod(sizes) if size == -1 else size for size in sizes]
    # The span of an axis is the product of the sizes before it, and that product times its own size. An input axis
    # and a target entry cover the same elements if one span contains the other.
    spans = [(math.prod(sizes[:place]), math.prod(sizes[: place + 1])) for place in range(len(sizes))]
    entries = {}
    for axis in range(len(before)):
        if before[axis] == after[axis]:
            continue
        start = math.prod(before[:axis])
        end = start * before[axis]
        exact = [place for place, span in enumerate(spans) if span == (start, end)]
        merged = [place for place, (low, high) in enumerate(spans) if low <= start and end <= high]
        split = [place for place, (low, high) in enumerate(spans) if start <= low and high <= end]
        places = exact or merged[-1:] or split
        if places and all(target[place] > 0 and target[place] == other[place] for place in places):
            entries[axis] = places[0]
    return entries


def _is_plausible(model: Model, repaired: Model, evidence: Evidence, working: Sample, failing: Sample) -> bool:
    """Return True if the repaired model's outputs have their declared shapes and its batch rows stay independent."""
    outputs = evidence.run(repaired, failing.values) or {}
    named_sizes = shapes.named_sizes(model.index.inputs, failing.values)
    for declared in model.proto.graph.output:
        dims = [named_sizes.get(dim) if isinstance(dim, str) else None for dim in shapes.dims(declared.type) or ()]
        if dims and not shapes.admits(dims, np.shape(outputs.get(declared.name, ()))):
            return False
    batched = set()
    for name, value in working.values.items():
        old = np.shape(value)
        new = np.shape(failing.values.get(name, ()))
        if old[1:] != new[1:]:
            return True  # the changed axis is not the batch axis, so there are no rows to compare
        if old != new:
            batched.add(name)
    return _keeps_rows_apart(model, repaired, evidence, working.values, batched)


def _keeps_rows_apart(model: Model, repaired: Model, evidence: Evidence, first: Values, batched: set[str]) -> bool:
    """Return True if the repaired model, run on two concatenated batches, matches the original run on each batch.

    `first` is one batch, and the second is made by flipping it. `batched` names the inputs that have a batch axis.
    """
    second = dict(first)
    both = dict(first)
    for name in batched:
        second[name] = np.flip(first[name]).copy()
        both[name] = np.concatenate([first[name], second[name]])
    of_first = evidence.run(model, first)
    of_second = evidence.run(model, second)
    of_both = evidence.run(repaired, both)
    if not (of_first and of_second and of_both):
        return False
    rows = [name for name, value in of_first.items() if np.ndim(value) and len(of_both[name]) == 2 * len(value)]
    stacked = {name: np.concatenate([of_first[name], of_second[name]]) for name in rows}
    return all(difference_of(stacked[name], of_both[name]).peak <= VISIBLE for name in rows)
