"""Tests the nodes that are at risk of a data race, by running each alone many times.

A race can stay hidden for hundreds of runs of a whole model. The nodes at risk are scatters with a reduction. If two of
their indices are equal, two threads may update the same element, and one update is lost.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, ValueInfoProto

from ortcheck.checks.serving.replay import Replay
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph import cut, shapes, tags, walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample, Values

_SCATTERS = frozenset({"ScatterND", "ScatterElements"})
_ROUNDS = 100  # each round is two runs
_MAX_ELEMENTS = 50_000_000  # of all runs of a node together; a large node needs fewer runs to show a race
_MAX_NODES = 4  # layers repeat, so a few nodes stand for all
_ROUNDS_OF_WHOLE_MODEL = 10  # for a node inside a loop or a branch, which cannot be run alone
_GIVING_DISTINCT_INDICES = frozenset({"NonZero", "TopK", "Unique"})
_MAX_SAMPLES = 8  # the samples that are searched for repeated indices


@dataclass(frozen=True)
class Risk:
    """The scatter nodes whose threads may collide, and the mismatch of a run in which they did, if any."""

    nodes: frozenset[int]
    mismatch: Mismatch | None


def find(replay: Replay) -> Risk | None:
    """Return the scatter nodes that race, or that could. Return None if there are none."""
    if replay.options.threads == 1 or replay.model.operators.isdisjoint(_SCATTERS):
        return None
    model = replay.model.inlined
    nodes = model.index.nodes
    scatters = [position for position in model.index.working if _reduces(nodes[position])]
    collisions = dict(_collisions(replay, model, scatters))
    at_risk: list[NodeProto] = []
    nested: list[NodeProto] = []
    for position in model.index.working:
        node, *inner = walk.with_inner([nodes[position]])
        nested += [one for one in inner if _reduces(one) and _may_repeat(model, one)]
        is_variable = _reduces(node) and node.input[1] in model.index.value_dependent
        if position in collisions or (is_variable and _may_repeat(model, node)):
            at_risk.append(node)
    at_risk += nested

    for position in list(collisions)[:_MAX_NODES]:
        if mismatch := _repeat(replay, model, position, *collisions[position]):
            alike = [node for node in at_risk if node.op_type == nodes[position].op_type]
            return Risk(tags.within(alike), mismatch)
    if nested:
        largest = max(replay.samples, key=lambda sample: sum(map(np.size, sample.values.values())))
        judgement = replace(replay, samples=[largest], rounds=_ROUNDS_OF_WHOLE_MODEL, extras=()).judge()
        if judgement and judgement.mismatches:
            return Risk(tags.within(nested), judgement.mismatches[0])
    # ScatterElements gives each thread its own elements, so only a run can show that a release gets it wrong.
    known_to_race = [node for node in at_risk if node.op_type == "ScatterND"]
    return Risk(tags.within(known_to_race), None) if known_to_race else None


def _reduces(node: NodeProto) -> bool:
    """Return True for a scatter that combines each update with the value that is already there."""
    is_scatter = node.op_type in _SCATTERS and len(node.input) == 3
    return is_scatter and walk.attribute(node, "reduction", b"none") != b"none"


def _may_repeat(model: Model, node: NodeProto) -> bool:
    """Return False if the graph shows that a scatter's indices are distinct, as a single index or those of TopK are."""
    name = node.input[1]
    if (stored := model.scopes.constant(name)) is not None:
        return _repeats(node, weights.array(stored, model.folder))
    dims = shapes.dims(model.scopes.type_of(name))
    if dims and node.op_type == "ScatterND" and all(size == 1 for size in dims[:-1]):
        return False
    producers = {output: other for other in walk.all_nodes(model.proto) for output in other.output}
    while (source := producers.get(name)) and source.op_type in ("Cast", "Reshape", "Transpose", "Unsqueeze"):
        name = source.input[0]
    return source is None or source.op_type not in _GIVING_DISTINCT_INDICES


def _collisions(replay: Replay, model: Model, scatters: list[int]) -> Iterator[tuple[int, tuple[Sample, Values]]]:
    """Yield the position of each scatter whose indices repeat, with its largest such sample and its input values."""
    if not scatters:
        return
    nodes = model.index.nodes
    names: set[str] = set()
    for position in scatters:
        names.update(nodes[position].input)
    probed = replay.runtime.probe(model, replay.samples[:_MAX_SAMPLES], sorted(names))
    for position in scatters:
        node = nodes[position]
        colliding = []
        for sample, values in probed.items():
            if all(name in values for name in node.input) and _repeats(node, values[node.input[1]]):
                colliding.append((sample, values))
        if colliding:
            yield position, max(colliding, key=lambda pair: pair[1][node.input[2]].size)


def _repeats(node: NodeProto, indices: Array) -> bool:
    """Return True if two updates of a scatter go to the same place."""
    if not indices.size or not indices.ndim:
        return False
    if node.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1])
        return len(np.unique(places, axis=0)) < len(places)
    axis = walk.attribute(node, "axis", 0)
    return bool((np.diff(np.sort(indices, axis), axis=axis) == 0).any())


def _repeat(replay: Replay, model: Model, position: int, sample: Sample, values: Values) -> Mismatch | None:
    """Run one node alone on its real inputs many times, and return a mismatch if any run is wrong."""
    node = model.index.nodes[position]
    feeds = {name: values[name] for name in node.input if name not in model.index.constant}
    inputs = [shapes.declare(name, value) for name, value in feeds.items()]
    alone = model.derive(cut.extract(model, [position], inputs, [ValueInfoProto(name=node.output[0])]))
    elements = sum(values[name].size for name in node.input)
    rounds = min(max(_MAX_ELEMENTS // (2 * elements), 2), _ROUNDS)
    samples = [Sample(sample.name, feeds, sample.origin)]
    judgement = replace(replay, model=alone, samples=samples, rounds=rounds, extras=(), tolerance=None).judge()
    return replace(judgement.mismatches[0], sample=sample) if judgement and judgement.mismatches else None
