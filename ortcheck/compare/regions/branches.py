"""Finds out which way each If goes."""

from collections import defaultdict
from collections.abc import Sequence

from onnx import NodeProto

from ortcheck.graph import tags, unfold
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_MAX_PATHS = 12


def conditions(
    runtime: Runtime, model: Model, samples: Sequence[Sample], among: Sequence[NodeProto] = ()
) -> dict[Sample, dict[str, bool]]:
    """Which way each If of the main graph goes, by the name of its first output."""
    tests = {node.output[0]: node.input[0] for node in among or model.index.nodes if node.op_type == "If"}
    if not tests:
        return {}
    found = {}
    for sample, values in runtime.probe(model, samples, sorted(set(tests.values()))).items():
        found[sample] = {output: bool(values[test].all()) for output, test in tests.items()}
    return found


def take_branches(runtime: Runtime, model: Model, sample: Sample) -> Model:
    """`model` with each If of its main graph replaced by the branch that `sample` takes."""
    taken = conditions(runtime, model, [sample]).get(sample)
    return unfold.with_branches(model, taken) if taken else model


def take_all_branches(runtime: Runtime, model: Model, sample: Sample) -> Model:
    """Like `take_branches`, down through nested ones."""
    while (unfolded := take_branches(runtime, model, sample)) is not model:
        model = unfolded
    return model


def branches_not_taken(runtime: Runtime, model: Model, inlined: Model, samples: Sequence[Sample]) -> list[str]:
    """Of each If that a sample reaches outside a loop, in words. `inlined` is `model` without calls of functions."""
    ways_by_tag: dict[int | None, set[bool]] = defaultdict(set)
    paths = [(inlined, list(samples))]
    for graph, on_this_path in paths:  # the list grows as branches are opened
        samples_by_ways = defaultdict(list)
        for sample, ways in conditions(runtime, graph, on_this_path).items():
            samples_by_ways[tuple(ways.items())].append(sample)
            for output, way in ways.items():
                node = graph.index.nodes[graph.index.producer[output]]
                ways_by_tag[tags.of(node)].add(way)
        if len(paths) < _MAX_PATHS:
            paths += [(unfold.with_branches(graph, dict(ways)), alike) for ways, alike in samples_by_ways.items()]

    not_taken = []
    for tag, seen in ways_by_tag.items():
        if tag is not None and len(seen) == 1:
            branch = "else" if True in seen else "then"
            not_taken += [f"{branch} branch of {label}" for label in tags.labels(model.proto, frozenset([tag]))]
    return not_taken
