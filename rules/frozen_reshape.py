"""The model declares an axis dynamic, but the example's size was frozen into the target of a Reshape, as happens when
a trace meets int(x.shape[0]) or the axis is made dynamic by hand.

    Reshape(x, [1, 7, 4, 8])  ->  Reshape(x, [1, 7, 4, 8] * [Shape(x)[0], 1, 1, 1] / [1, 1, 1, 1])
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
_MAX_RESHAPES = 400
_MAX_FAILING_SAMPLES = 6


@dataclass(frozen=True)
class FrozenTarget:
    """The target of one Reshape, and which of its entries should follow the input's shape."""

    length: int
    """Of the target."""
    shape: tuple[int, ...]
    """Of the input, at the size that was frozen."""
    entries: dict[int, int]
    """For each axis of the input that varies, the entry of the target that must grow with it."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """One site with all the frozen Reshapes. Its details are a `FrozenTarget` for each one's tag.

    Only if the edit makes the model run, so that a real limit on its sizes is never taken for this.
    """
    if not (evidence.samples and evidence.rejected and "Reshape" in model.operators):
        return
    working = evidence.samples[0]
    targets: dict[int, FrozenTarget] = {}
    repaired = None
    for failing in _at_other_sizes(evidence):
        more = _find_frozen(model, evidence, working, failing, targets)
        if more is not None and _is_plausible(model, _edited(model, more), evidence, working, failing):
            targets = more
            repaired = repaired or failing
    if targets:
        yield Site(frozenset(targets), targets, Kind.RUN_ERROR, repaired)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Scale each frozen entry by the size that its axis has, over the size that it had in the export."""
    for tag, frozen in site.details.items():
        body, position = tags.locate(proto, tag)
        node = body.node[position]
        build = Builder(f"{node.output[0]}/target", walk.opset(proto))
        # The input's shape, and after it a 1 for the entries that stay as they are.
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
    proto.graph.ClearField("value_info")  # it was written for the frozen size


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"made the Reshape {site.label(model)} follow the input's size, not the one frozen in the export"


def _at_other_sizes(evidence: Evidence) -> list[Sample]:
    """For each axis that runs at one size only, a rejected sample that changes it; simplest first."""

    def sizes(sample: Sample) -> set[tuple[str, int, int]]:
        """Each input's name with each of its axes and that axis's size."""
        found: set[tuple[str, int, int]] = set()
        for name, value in sample.values.items():
            found.update((name, axis, size) for axis, size in enumerate(np.shape(value)))
        return found

    always = set.intersection(*map(sizes, evidence.samples))
    by_change = {}
    for sample in evidence.rejected:
        if sample.origin == Origin.GIVEN:  # the user's own come first
            by_change[frozenset(always - sizes(sample))] = sample
    for sample in evidence.rejected:
        # Changes that differ in size alone say the same, and a larger size is the likelier to be valid.
        by_change.setdefault(frozenset(always - sizes(sample)), sample)
    changes = sorted(filter(None, by_change), key=len)
    return [by_change[change] for change in changes[:_MAX_FAILING_SAMPLES]]


def _edited(model: Model, targets: dict[int, FrozenTarget]) -> Model:
    proto = walk.copy(model.proto)
    rewrite(proto, Site(frozenset(targets), targets))
    return model.derive(proto)


def _find_frozen(
    model: Model, evidence: Evidence, working: Sample, failing: Sample, targets: dict[int, FrozenTarget]
) -> dict[int, FrozenTarget] | None:
    """Follow both samples through the graph, and repair each Reshape on the way until `failing` runs."""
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
    """Axes and entries are matched by the stretch of elements that they span."""
    if len(before) != len(after) or len(target) != len(other) or 0 in before:
        return {}
    # A 0 copies the input's size, and a -1 takes what is left.
    sizes = [before[place] if size == 0 else size for place, size in enumerate(target)]
    sizes = [math.prod(before) // -math.prod(sizes) if size == -1 else size for size in sizes]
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
    """The outputs keep their declared shapes, and the rows of a repaired batch do not mix."""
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
            return True  # the axis that changes is no batch
        if old != new:
            batched.add(name)
    return _keeps_rows_apart(model, repaired, evidence, working.values, batched)


def _keeps_rows_apart(model: Model, repaired: Model, evidence: Evidence, first: Values, batched: set[str]) -> bool:
    """Whether the repaired model gives for two batches at once what the original gives for each."""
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
