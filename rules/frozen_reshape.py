"""The model declares an axis dynamic, but the example's size was frozen into the target of a Reshape, as happens when
a trace meets int(x.shape[0]) or the axis is made dynamic by hand.

    Reshape(x, [1, 7, 4, 8])  ->  Reshape(x, [1, 7, 4, 8] * [Shape(x)[0], 1, 1, 1] / [1, 1, 1, 1])
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto

from ortcheck.compare.difference import VISIBLE, difference_of
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Sample

STAGE = "model"
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[N,3,4] x) => (float[N,3,2,2] y)
<int64[4] target = {2, 3, 2, 2}>
{
    split = Reshape(x, target)
    y = Softmax(split)
}
"""
_MOST_RESHAPES = 400


@dataclass(frozen=True)
class Thaw:
    length: int
    """Of the target."""
    shape: tuple[int, ...]
    """Of the input, at the size that was frozen."""
    entries: dict[int, int]
    """For each axis of the input that varies, the entry of the target that must grow with it."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Only if the edit makes the model run, so that a real limit on its sizes is never taken for this."""
    if not (evidence.samples and evidence.rejected and "Reshape" in model.operators):
        return
    working = evidence.samples[0]
    thaws: dict[int, Thaw] = {}
    cured = None
    for failing in _at_other_sizes(evidence):
        more = _thaw(model, evidence, working, failing, thaws)
        if more is not None and _is_plausible(model, _edited(model, more), evidence, working, failing):
            thaws, cured = more, cured or failing
    if thaws:
        yield Site(frozenset(thaws), thaws, Kind.RUN_ERROR, cured)


def rewrite(proto: ModelProto, site: Site) -> None:
    for tag, thaw in site.details.items():
        body, position = tags.locate(proto, tag)
        node = body.node[position]
        build = Builder(f"{node.output[0]}/target", walk.opset(proto))
        sizes = build.add("Concat", build.add("Shape", node.input[0]), build.ints([1]), axis=0)
        target, frozen = node.input[1], [1] * thaw.length
        for axis, entry in thaw.entries.items():
            picks = [axis if place == entry else len(thaw.shape) for place in range(thaw.length)]
            target = build.add("Mul", target, build.add("Gather", sizes, build.ints(picks)))
            frozen[entry] *= thaw.shape[axis]
        node.input[1] = build.add("Div", target, build.ints(frozen))
        walk.insert(body, position, build.nodes)
    proto.graph.ClearField("value_info")  # it was written for the frozen size


def _at_other_sizes(evidence: Evidence) -> list[Sample]:
    """For each axis that runs at one size only, a rejected sample that changes it; simplest first."""

    def sizes(sample: Sample) -> set[tuple[str, int, int]]:
        return {(name, *axis) for name, value in sample.values.items() for axis in enumerate(np.shape(value))}

    always = set.intersection(*map(sizes, evidence.samples))
    by_change = {
        frozenset(always - sizes(sample)): sample for sample in evidence.rejected if sample.origin == Origin.GIVEN
    }
    for sample in evidence.rejected:
        # Changes that differ in size alone say the same, and a larger size is the likelier to be valid.
        by_change.setdefault(frozenset(always - sizes(sample)), sample)
    return [by_change[change] for change in sorted(filter(None, by_change), key=len)[:6]]


def _edited(model: Model, thaws: dict[int, Thaw]) -> Model:
    proto = walk.copy(model.proto)
    rewrite(proto, Site(frozenset(thaws), thaws))
    return model.derive(proto)


def _thaw(
    model: Model, evidence: Evidence, working: Sample, failing: Sample, thaws: dict[int, Thaw]
) -> dict[int, Thaw] | None:
    """Follow both samples through the graph, and thaw each Reshape on the way until `failing` runs."""
    thaws, current, index = dict(thaws), _edited(model, thaws), model.index
    reshapes = [
        index.nodes[i] for i in index.working if index.nodes[i].op_type == "Reshape" and index.nodes[i].input[1:]
    ]
    if thaws and evidence.run(current, failing.values) is not None:
        return thaws
    for node in reshapes[:_MOST_RESHAPES]:
        seen = evidence.runtime.probe(current, [working, failing], list(dict.fromkeys(node.input)))
        if len(seen) < 2:
            return None
        (before, target), (after, other) = ([seen[s][name] for name in node.input] for s in (working, failing))
        entries = _frozen_entries(before.shape, after.shape, target.tolist(), other.tolist())
        if entries and (tag := tags.of(node)) is not None:
            thaws[tag] = Thaw(len(target), before.shape, (thaws[tag].entries if tag in thaws else {}) | entries)
            current = _edited(model, thaws)
            if evidence.run(current, failing.values) is not None:
                return thaws
    return None


def _frozen_entries(
    before: tuple[int, ...], after: tuple[int, ...], target: list[int], other: list[int]
) -> dict[int, int]:
    """Axes and entries are matched by the stretch of elements that they span."""
    if len(before) != len(after) or len(target) != len(other) or 0 in before:
        return {}
    sizes = [before[place] if size == 0 else size for place, size in enumerate(target)]
    sizes = [math.prod(before) // -math.prod(sizes) if size == -1 else size for size in sizes]
    spans = [(math.prod(sizes[:place]), math.prod(sizes[: place + 1])) for place in range(len(sizes))]
    entries = {}
    for axis in (axis for axis in range(len(before)) if before[axis] != after[axis]):
        start, end = math.prod(before[:axis]), math.prod(before[: axis + 1])
        exact = [place for place, span in enumerate(spans) if span == (start, end)]
        merged = [place for place, (low, high) in enumerate(spans) if low <= start and end <= high]
        split = [place for place, (low, high) in enumerate(spans) if start <= low and high <= end]
        places = exact or merged[-1:] or split
        if places and all(target[place] > 0 and target[place] == other[place] for place in places):
            entries[axis] = places[0]
    return entries


def _is_plausible(model: Model, thawed: Model, evidence: Evidence, working: Sample, failing: Sample) -> bool:
    """The outputs keep their declared shapes, and the rows of a thawed batch do not mix."""
    outputs = evidence.run(thawed, failing.values) or {}
    bound = shapes.named_sizes(model.index.inputs, failing.values)
    for declared in model.proto.graph.output:
        dims = [bound.get(dim) if isinstance(dim, str) else None for dim in shapes.dims(declared.type) or ()]
        if dims and not shapes.admits(dims, np.shape(outputs.get(declared.name, ()))):
            return False
    pairs = {name: (np.shape(value), np.shape(failing.values.get(name, ()))) for name, value in working.values.items()}
    batched = [name for name, (old, new) in pairs.items() if old != new]
    if any(pairs[name][0][1:] != pairs[name][1][1:] for name in batched):
        return True
    second = {name: np.flip(v).copy() if name in batched else v for name, v in working.values.items()}
    both = {name: np.concatenate([v, second[name]]) if name in batched else v for name, v in working.values.items()}
    one, two, joint = evidence.run(model, working.values), evidence.run(model, second), evidence.run(thawed, both)
    if not (one and two and joint):
        return False
    rows = [name for name, value in one.items() if np.ndim(value) and len(joint[name]) == 2 * len(value)]
    return all(difference_of(np.concatenate([one[name], two[name]]), joint[name]).peak <= VISIBLE for name in rows)
