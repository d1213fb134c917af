"""The branches of this If give results of different rank, and the code after it was exported for only one of them, as
happens with a scripted helper. No edit of the file is sound: export again with ortcheck.torch.export or dynamo=True.

    If(c) { then: float[B,F,T]  else: float[B,C,F,T] }
"""

from collections.abc import Iterator

from onnx import NodeProto

from ortcheck.compare.branches import conditions
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin
from ortcheck.rules import Evidence, Site

STAGE = "model"
EXAMPLE = """
<ir_version: 8, opset_import: ["": 17]>
example (float[2,C,T] x) => (float[T,2] y)
<int64 one = {1}>
{
    shape = Shape(x)
    channels = Gather(shape, one)
    mono = Equal(channels, one)
    features = If(mono) <
        then_branch = single () => (float[2,T] a) { a = ReduceMean<axes=[1], keepdims=0>(x) },
        else_branch = several () => (float[2,C,T] b) { b = Relu(x) }
    >
    y = Transpose<perm=[1,0]>(features)
}
"""
# PyTorch exports `squeeze(dim)` as an If of these. Where that fails, the size is simply not one that the model takes.
_TRIVIAL = {"Constant", "Identity", "Squeeze", "Unsqueeze"}


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    if not evidence.rejected:
        return
    index = model.index
    suspects = [node for node in index.nodes if node.op_type == "If" and _ranks_differ(node, model)]
    if not suspects:
        return
    ways = conditions(evidence.runtime, model, [*evidence.samples, *evidence.rejected], suspects)
    for node in suspects:
        output = node.output[0]
        working = {ways[sample][output] for sample in evidence.samples if sample in ways}
        is_trivial = all(inner.op_type in _TRIVIAL for graph in walk.subgraphs(node) for inner in graph.node)
        for sample, failure in evidence.rejected.items():
            failing = [name for other in index.nodes if other.name == failure.node for name in other.input]
            is_after = not failing or index.producer[output] in index.ancestors(failing)
            is_other_way = sample in ways and ways[sample][output] not in working
            if is_after and is_other_way and (sample.origin == Origin.GIVEN or (working and not is_trivial)):
                yield Site(
                    tags.within([node]) - tags.within(n for g in walk.subgraphs(node) for n in g.node),
                    None,
                    Kind.RUN_ERROR,
                    sample,
                )
                break


def _ranks_differ(node: NodeProto, model: Model) -> bool:
    branches = [graph for use in model.scopes.uses(node) for graph in walk.subgraphs(use)]
    if len(branches) != 2:
        return False
    one, other = (
        [shapes.dims(value.type) or shapes.dims(model.scopes.type_of(value.name)) for value in graph.output]
        for graph in branches
    )
    return any(a is not None and b is not None and len(a) != len(b) for a, b in zip(one, other, strict=False))
