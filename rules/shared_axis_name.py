"""The model uses one dynamic axis name for two different lengths. ONNX Runtime assumes that tensors with the same axis
names have the same size, and reuses the buffer of one for the other. Giving each length its own name fixes it.

    (float[B,sequence] query, float[B,sequence] passage)  ->  (float[B,sequence] query, float[B,sequence_2] passage)
"""

from collections.abc import Iterator

from onnx import ModelProto, ValueInfoProto

from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Sample

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[T,4] past) => (float[T,4] present)
<float[1,4] frame = {1, 2, 3, 4}, float[T,4] joined, float[T,4] soft>
{
    old = Sin(past)
    older = Cos(old)
    joined = Concat<axis=0>(older, frame)
    soft = Softmax(joined)
    present = Cos(soft)
}
"""
_SYMPTOM = "re-use buffer"  # from ONNX Runtime's error "Shape mismatch attempting to re-use buffer"

Renamings = dict[tuple[str, int], tuple[str, str]]
"""The details of a site: a map from (tensor name, axis index) to (old axis name, new axis name)."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield one site if a sample fails with a buffer reuse error, and runs once each length has its own axis name."""
    for sample, failure in evidence.rejected.items():
        if _SYMPTOM in failure.message and (renamings := _renamings(model, evidence, sample)):
            failing = [node for node in walk.all_nodes(model.proto) if failure.node and node.name == failure.node]
            site = Site(tags.within(failing), renamings, Kind.RUN_ERROR, sample)
            renamed = walk.copy(model.proto)
            rewrite(renamed, site)
            if evidence.run(model.derive(renamed), sample.values) is not None:
                yield site
                return


def rewrite(proto: ModelProto, site: Site) -> None:
    """Rename the axes of the graph's inputs and outputs, and clear the shared names from intermediate tensors.

    Intermediate tensors are not renamed, because two lengths may have been equal by chance on the sample that was run.
    """
    renamings: Renamings = site.details
    graph = proto.graph
    for value in (*graph.input, *graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if (value.name, axis) in renamings:
                _, dim.dim_param = renamings[value.name, axis]
    shared = {old for old, _ in renamings.values()}
    for value in graph.value_info:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in shared:
                dim.Clear()


def describe(model: Model, site: Site) -> str:
    """Tell the user which axis names were changed."""
    renamings: Renamings = site.details
    (tensor, _), (old, new) = next(iter(renamings.items()))
    if tensor not in (*model.index.inputs, *model.index.outputs):
        return f"removed the axis name {old} from the intermediate tensors, which do not all have the same length"
    description = f"renamed the axis {old!r} of the tensor {tensor} to {new!r}"
    others = len(renamings) - 1
    if others:
        noun = "axis" if others == 1 else "axes"
        description += f" (and changed the name of {others} other {noun})"
    return description


def _renamings(model: Model, evidence: Evidence, sample: Sample) -> Renamings:
    """Return new names for the axes whose length on `sample` differs from the first axis with the same name.

    The result is empty if there is no such axis, or if the model fails even with its axis names removed.
    """
    graph = model.proto.graph
    known = {*model.index.inputs, *model.index.producer}
    declared = [value for value in (*graph.input, *graph.output, *graph.value_info) if value.name in known]
    named = [value for value in declared if _axis_names(value)]
    real = evidence.runtime.probe_shapes(_without_names(model), [sample], {value.name for value in named}).get(sample)
    if not real:
        return {}

    taken: set[str] = set()
    for value in named:
        taken.update(_axis_names(value).values())
    by_length: dict[str, dict[int, str]] = {}
    found: Renamings = {}
    for value in named:
        shape = real[value.name]
        for axis, name in _axis_names(value).items():
            if axis < len(shape):
                lengths = by_length.setdefault(name, {shape[axis]: name})
                if shape[axis] not in lengths:
                    lengths[shape[axis]] = _reserve_name(name, taken)
                if lengths[shape[axis]] != name:
                    found[value.name, axis] = name, lengths[shape[axis]]
    return found


def _axis_names(value: ValueInfoProto) -> dict[int, str]:
    """Map the index of each named axis of a tensor to that axis's name."""
    return {axis: dim for axis, dim in enumerate(shapes.dims(value.type) or ()) if isinstance(dim, str)}


def _without_names(model: Model) -> Model:
    """Return a copy of the model whose inputs and outputs have no axis names."""
    proto = walk.copy(model.proto)
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    return model.derive(proto)


def _reserve_name(name: str, taken: set[str]) -> str:
    """Return the first of `name_2`, `name_3` and so on that is not in `taken`, and add the result to `taken`."""
    number = 2
    while f"{name}_{number}" in taken:
        number += 1
    taken.add(f"{name}_{number}")
    return f"{name}_{number}"
