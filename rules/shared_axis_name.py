"""One axis name stands for two lengths here. ONNX Runtime takes tensors with the same names for equally large, and
hands the memory of one to the other.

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
_SYMPTOM = "re-use buffer"

Renamings = dict[tuple[str, int], tuple[str, str]]
"""The details of a site: for a tensor and an axis, its old name and its new one."""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """On a sample that fails so, and runs once the names tell the lengths apart."""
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
    """Rename the axes. Inner annotations with those names go, as on this sample two lengths may be equal by chance."""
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
    """What `rewrite` did."""
    renamings: Renamings = site.details
    (tensor, _), (old, new) = next(iter(renamings.items()))
    if tensor not in (*model.index.inputs, *model.index.outputs):
        return f"took the axis name {old} from the inner tensors, which do not all have that length"
    others = f", and {len(renamings) - 1} more" if len(renamings) > 1 else ""
    return f"renamed the axis {old} of {tensor} to {new}{others}"


def _renamings(model: Model, evidence: Evidence, sample: Sample) -> Renamings:
    """The first length that a name is seen with keeps it."""
    graph = model.proto.graph
    known = {*model.index.inputs, *model.index.producer}
    declared = [value for value in (*graph.input, *graph.output, *graph.value_info) if value.name in known]
    named = [value for value in declared if _names(value)]
    real = evidence.runtime.probe_shapes(_without_names(model), [sample], {value.name for value in named}).get(sample)

    taken = {name for value in named for name in _names(value).values()}
    by_length: dict[str, dict[int, str]] = {}
    found: Renamings = {}
    for value in named if real else ():
        shape = (real or {})[value.name]
        for axis, name in _names(value).items():
            if axis < len(shape):
                lengths = by_length.setdefault(name, {shape[axis]: name})
                if shape[axis] not in lengths:
                    lengths[shape[axis]] = _unused(name, taken)
                if lengths[shape[axis]] != name:
                    found[value.name, axis] = name, lengths[shape[axis]]
    return found


def _names(value: ValueInfoProto) -> dict[int, str]:
    return {axis: dim for axis, dim in enumerate(shapes.dims(value.type) or ()) if isinstance(dim, str)}


def _without_names(model: Model) -> Model:
    proto = walk.copy(model.proto)
    for value in (*proto.graph.input, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.Clear()
    return model.derive(proto)


def _unused(name: str, taken: set[str]) -> str:
    """It is taken from now on."""
    number = 2
    while f"{name}_{number}" in taken:
        number += 1
    taken.add(f"{name}_{number}")
    return f"{name}_{number}"
