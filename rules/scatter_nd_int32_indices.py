"""This ScatterND or GatherND has int32 indices, but ONNX allows only int64. PyTorch's dynamo exporter writes such
indices for torch.istft. Casting them to int64 changes no value.

    ScatterND(data, indices, updates)  ->  ScatterND(data, Cast<to=int64>(indices), updates)
"""

from collections.abc import Iterator

from onnx import ModelProto, TensorProto

from ortcheck.graph import tags, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 18]>
example (float[5] x, float[2] updates) => (float[5] y)
<int32[2,1] indices = {3, 0}>
{
    y = ScatterND(x, indices, updates)
}
"""
_OPERATORS = ("ScatterND", "GatherND")


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each ScatterND or GatherND that has int32 indices."""
    if model.operators.isdisjoint(_OPERATORS):
        return
    scopes = model.scopes
    for tag, uses in scopes.nodes(*_OPERATORS):
        indices = [use.input[1] for use in uses if len(use.input) > 1]
        # For a node in a function, one int32 call is enough: the Cast is harmless in calls that pass int64.
        if any(scopes.element_type(name) == TensorProto.INT32 for name in indices):
            yield Site(frozenset([tag]), kind=Kind.LOAD_ERROR)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Insert a Cast to int64 before the node's indices input."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        build = Builder(f"{node.output[0]}/indices", walk.opset(proto))
        node.input[1] = build.add("Cast", node.input[1], to=TensorProto.INT64)
        walk.insert(body, position, build.nodes)


def describe(model: Model, site: Site) -> str:
    """Tell the user which node's indices were cast to int64."""
    return f"cast the int32 indices of {site.label(model)} to int64"
