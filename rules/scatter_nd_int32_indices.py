"""ScatterND and GatherND take only int64 indices, and these are int32, as PyTorch's dynamo exporter writes them for
torch.istft. Casting them is exact.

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
    """Each ScatterND or GatherND that is given int32 indices."""
    if model.operators.isdisjoint(_OPERATORS):
        return
    scopes = model.scopes
    for tag, uses in scopes.nodes(*_OPERATORS):
        indices = [use.input[1] for use in uses if len(use.input) > 1]
        # To another call of the same function, whose indices are int64 already, the cast does no harm.
        if any(scopes.element_type(name) == TensorProto.INT32 for name in indices):
            yield Site(frozenset([tag]), kind=Kind.LOAD_ERROR)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Put a Cast before the indices."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        node = body.node[position]
        build = Builder(f"{node.output[0]}/indices", walk.opset(proto))
        node.input[1] = build.add("Cast", node.input[1], to=TensorProto.INT64)
        walk.insert(body, position, build.nodes)


def describe(model: Model, site: Site) -> str:
    """What `rewrite` did."""
    return f"cast the int32 indices of {site.label(model)} to int64"
