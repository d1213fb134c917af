"""A subgraph contains the same initializer twice, which ONNX forbids. Some ONNX Runtime releases write such files when
they save an optimized model with external data. The two copies are equal, so removing one changes no value.

    subgraph { initializers: w, w }  ->  subgraph { initializers: w }
"""

from collections.abc import Iterator
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto

from ortcheck.graph import tags, walk, weights
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Stage
from ortcheck.rules import Evidence, Site

STAGE = Stage.MODEL
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (bool c, float[2] x) => (float[2] y)
{
    y = If(c) <
        then_branch = yes () => (float[2] a) <float[2] w = {2, 3}, float[2] w = {2, 3}> { a = Mul(x, w) },
        else_branch = no () => (float[2] b) { b = Neg(x) }>
}
"""


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each node whose subgraphs hold equal duplicates of an initializer, if no sample runs."""
    if evidence.samples:
        return
    for node in walk.all_nodes(model.proto):
        repeats: list[tuple[TensorProto, TensorProto]] = []
        for graph in walk.subgraphs(node):
            repeats.extend(_repeats(graph))
        tag = tags.of(node)
        if tag is not None and repeats and all(_are_equal(*pair, model.folder) for pair in repeats):
            yield Site(frozenset([tag]), kind=Kind.LOAD_ERROR)


def rewrite(proto: ModelProto, site: Site) -> None:
    """Remove all but the first copy of each initializer in the subgraphs of the site's node."""
    (tag,) = site.nodes
    for body, position in tags.places(proto, tag):
        for graph in walk.subgraphs(body.node[position]):
            names = [tensor.name for tensor in graph.initializer]
            for place in reversed(range(len(names))):
                if names[place] in names[:place]:
                    del graph.initializer[place]


def describe(model: Model, site: Site) -> str:
    """Tell the user which node's duplicate initializers were removed."""
    return f"dropped the second copy of each duplicated initializer in {site.label(model)}"


def _repeats(graph: GraphProto) -> Iterator[tuple[TensorProto, TensorProto]]:
    """Yield a pair (first copy, later copy) for each initializer that repeats an earlier name in the graph."""
    firsts: dict[str, TensorProto] = {}
    for tensor in graph.initializer:
        if tensor.name in firsts:
            yield firsts[tensor.name], tensor
        firsts.setdefault(tensor.name, tensor)


def _are_equal(first: TensorProto, second: TensorProto, folder: Path) -> bool:
    one, other = (weights.array(tensor, folder) for tensor in (first, second))
    return (one.dtype, one.shape, one.tobytes()) == (other.dtype, other.shape, other.tobytes())
