"""Read a model's intermediate tensors by running an unoptimized copy that exposes them as outputs."""

from collections.abc import Callable, Collection, Sequence

from onnx import helper

from ortcheck.graph import cut
from ortcheck.graph.model import Model
from ortcheck.graph.walk import copy
from ortcheck.runtime.trial import Outcome, Sample, Values

RunModel = Callable[[Model, Sequence[Sample]], Outcome]
Shapes = dict[str, tuple[int, ...]]


def values_of(run: RunModel, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, Values]:
    """Run the model and return, for each sample, its inputs together with the values of the named tensors.

    Samples that fail to run are left out, as are tensors of a type that numpy cannot represent.
    """
    inner_names = [name for name in names if name not in model.index.inputs]
    if not inner_names:
        return {sample: sample.values for sample in samples}

    outcome = run(cut.exposing(model, inner_names), samples)
    found: dict[Sample, Values] = {}
    for sample in samples:
        outputs = outcome.outputs(sample)
        if outputs is not None:
            found[sample] = {**sample.values, **outputs}
    return found


def freeing_order(model: Model, names: Collection[str]) -> list[str]:
    """Sort tensor names so that the tensor computed last comes first.

    Append nodes that measure the tensors in this order, to save memory. ONNX Runtime starts its schedule from the last
    node that has no consumer. Each measuring node then runs as soon as its tensor exists, and the tensor can be freed.
    In execution order, all the tensors would stay in memory until the end.
    """
    return sorted(names, key=lambda name: -model.index.producer.get(name, -1))


def shapes_of(run: RunModel, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[Sample, Shapes]:
    """Run the model and return the actual shapes of the named tensors, for each sample that runs successfully."""
    proto = copy(model.proto)
    proto.graph.ClearField("value_info")  # the file's annotations may be wrong
    shape_names = {name: f"{name}#shape" for name in freeing_order(model, names)}
    for name, shape_name in shape_names.items():
        proto.graph.node.append(helper.make_node("Shape", [name], [shape_name]))

    probed = values_of(run, model.derive(proto), samples, shape_names.values())
    found = {}
    for sample, values in probed.items():
        found[sample] = {name: tuple(values[shape_name].tolist()) for name, shape_name in shape_names.items()}
    return found
