"""Finds out which way each If goes."""

from collections.abc import Sequence

from onnx import NodeProto

from ortcheck.graph import unfold
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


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
