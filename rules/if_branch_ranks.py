"""The branches of this If give results of different rank, and the code after it was exported for only one of them, as
happens with a scripted helper. No edit of the file is sound: export again with ortcheck.torch.export or dynamo=True.

    If(c) { then: float[B,F,T]  else: float[B,C,F,T] }
"""

from collections.abc import Iterator

from onnx import GraphProto, NodeProto

from ortcheck.compare.branches import conditions
from ortcheck.graph import shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin, Stage
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Failure

STAGE = Stage.MODEL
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
    """Each If with branches of different rank, where samples that take one of them fail after it."""
    if not evidence.rejected:
        return
    index = model.index
    suspects = [node for node in index.nodes if node.op_type == "If" and _ranks_differ(node, model)]
    if not suspects:
        return
    taken = conditions(evidence.runtime, model, [*evidence.samples, *evidence.rejected], suspects)
    for node in suspects:
        output = node.output[0]
        working_branches = {taken[sample][output] for sample in evidence.samples if sample in taken}
        inner: list[NodeProto] = []
        for branch in walk.subgraphs(node):
            inner += branch.node
        is_trivial = all(other.op_type in _TRIVIAL for other in inner)
        trusts_invented_samples = bool(working_branches) and not is_trivial
        for sample, failure in evidence.rejected.items():
            if sample.origin != Origin.GIVEN and not trusts_invented_samples:
                continue
            takes_other_branch = sample in taken and taken[sample][output] not in working_branches
            if takes_other_branch and _may_follow(failure, output, model):
                own_tag = tags.within([node]) - tags.within(inner)
                yield Site(own_tag, kind=Kind.RUN_ERROR, sample=sample)
                break


def _may_follow(failure: Failure, tensor: str, model: Model) -> bool:
    """Whether the node that fails depends on this tensor, or cannot be found."""
    index = model.index
    read: list[str] = []
    for node in index.nodes:
        if node.name == failure.node:
            read += node.input
    return not read or index.producer[tensor] in index.ancestors(read)


def _ranks_differ(node: NodeProto, model: Model) -> bool:
    branches: list[GraphProto] = []
    for use in model.scopes.uses(node):
        branches += walk.subgraphs(use)
    if len(branches) != 2:
        return False
    for results in zip(branches[0].output, branches[1].output, strict=False):
        one, other = (shapes.dims(value.type) or shapes.dims(model.scopes.type_of(value.name)) for value in results)
        if one is not None and other is not None and len(one) != len(other):
            return True
    return False
