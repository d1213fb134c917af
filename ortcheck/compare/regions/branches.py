"""Finds out which branch each If node takes on a sample."""

from collections import defaultdict
from collections.abc import Sequence

from onnx import NodeProto

from ortcheck.graph import tags, unfold
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

# Nested If nodes stop being explored at this many combinations of branches, since each costs a trial.
_MAX_PATHS = 12


def conditions(
    runtime: Runtime, model: Model, samples: Sequence[Sample], among: Sequence[NodeProto] = ()
) -> dict[Sample, dict[str, bool]]:
    """Return the condition of each If in the main graph, by sample and then by the name of the If's first output.

    If `among` is given, only the If nodes in it are evaluated. Samples that fail to run are left out.
    """
    tests = {node.output[0]: node.input[0] for node in among or model.index.nodes if node.op_type == "If"}
    if not tests:
        return {}
    found = {}
    for sample, values in runtime.probe(model, samples, sorted(set(tests.values()))).items():
        found[sample] = {output: bool(values[test].all()) for output, test in tests.items()}
    return found


def take_branches(runtime: Runtime, model: Model, sample: Sample) -> Model:
    """Return the model with each If in its main graph replaced by the branch that the sample takes.

    The same object is returned if there is nothing to replace.
    """
    taken = conditions(runtime, model, [sample]).get(sample)
    return unfold.with_branches(model, taken) if taken else model


def take_all_branches(runtime: Runtime, model: Model, sample: Sample) -> Model:
    """Return the model with each If, including nested ones, replaced by the branch that the sample takes."""
    while (unfolded := take_branches(runtime, model, sample)) is not model:
        model = unfolded
    return model


def branches_not_taken(runtime: Runtime, model: Model, inlined: Model, samples: Sequence[Sample]) -> list[str]:
    """Return a description, such as "else branch of guard", of each If branch that no sample takes.

    Only If nodes that some sample reaches outside a loop are considered. `inlined` is `model` with its functions
    inlined.
    """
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
