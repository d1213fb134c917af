"""The branches of this If give results of different rank, and the code after it was exported for only one of them, as
happens with a scripted helper. No edit of the file is sound: export again with ortcheck.torch.export or dynamo=True.

    If(c) { then: float[B,F,T]  else: float[B,C,F,T] }
"""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto

from ortcheck.compare.regions.branches import conditions
from ortcheck.graph import cut, shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.results import Kind, Origin, Stage
from ortcheck.rules import Evidence, Site
from ortcheck.runtime.trial import Failure, Sample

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
    suspects = [node for node in model.index.nodes if node.op_type == "If" and _uneven_outputs(node, model)]
    if not suspects:
        return
    taken = conditions(evidence.runtime, model, [*evidence.samples, *evidence.rejected], suspects)
    for node in suspects:
        ways = {sample: by_output[node.output[0]] for sample, by_output in taken.items()}
        if sample := _witness(node, ways, model, evidence):
            own_tag = tags.within([node]) - tags.within(_inner_nodes(node))
            yield Site(own_tag, kind=Kind.RUN_ERROR, sample=sample)


def _witness(node: NodeProto, ways: Mapping[Sample, bool], model: Model, evidence: Evidence) -> Sample | None:
    """A sample that fails because of this If. `ways` says which branch each sample takes."""
    working_ways = {ways[sample] for sample in evidence.samples if sample in ways}
    failing = [
        sample
        for sample, failure in evidence.rejected.items()
        if sample in ways and ways[sample] not in working_ways and _may_follow(failure, node, model)
    ]
    for sample in failing:
        if sample.origin is Origin.GIVEN:
            return sample
    if not failing or all(inner.op_type in _TRIVIAL for inner in _inner_nodes(node)):
        return None
    if working_ways or _runs_at_other_rank(node, failing[0], model, evidence):
        return failing[0]
    return None


def _runs_at_other_rank(node: NodeProto, sample: Sample, model: Model, evidence: Evidence) -> bool:
    """Whether the node that fails would run, had the If given the other branch's rank.

    Where no sample runs at all, this tells the If's fault from inputs that the model was never meant to take.
    """
    index = model.index
    failing = _failing_node(evidence.rejected[sample], model)
    ends = walk.outputs_of([failing]) if failing else index.outputs
    results = evidence.runtime.probe(model, [sample], node.output).get(sample)
    if results is None:
        return False
    other_nodes = index.ancestors(ends) - {index.producer[node.output[0]]}
    for name, ranks in _uneven_outputs(node, model).items():
        for stand_in in _at_other_rank(results[name], ranks):
            values = {**results, name: stand_in}
            inputs = [*index.inputs.values(), *(shapes.declare(output, values[output]) for output in node.output)]
            rest = cut.extract(model, other_nodes, inputs, [ValueInfoProto(name=end) for end in ends])
            rest.graph.ClearField("value_info")  # those after the If may be of either rank
            if evidence.run(model.derive(rest), values) is not None:
                return True
    return False


def _at_other_rank(value: Array, ranks: set[int]) -> Iterator[Array]:
    """The value with neighbouring axes left out, or with axes of 1 put in, at each place."""
    other = next(rank for rank in ranks if rank != value.ndim)
    count = abs(other - value.ndim)
    for place in range(min(other, value.ndim) + 1):
        before = (slice(None),) * place
        if other > value.ndim:
            yield value[before + (np.newaxis,) * count]
        elif value.size:
            yield np.array(value[before + (0,) * count])


def _inner_nodes(node: NodeProto) -> list[NodeProto]:
    return [inner for branch in walk.subgraphs(node) for inner in branch.node]


def _failing_node(failure: Failure, model: Model) -> NodeProto | None:
    """The node of the main graph that the runtime complains of."""
    return next((node for node in model.index.nodes if node.name == failure.node), None)


def _may_follow(failure: Failure, node: NodeProto, model: Model) -> bool:
    """Whether the node that fails depends on this one, or cannot be found."""
    index = model.index
    failing = _failing_node(failure, model)
    return failing is None or index.producer[node.output[0]] in index.ancestors(walk.reads(failing))


def _uneven_outputs(node: NodeProto, model: Model) -> dict[str, set[int]]:
    """The outputs of an If whose rank depends on the branch, with both ranks."""
    branches: list[GraphProto] = []
    for use in model.scopes.uses(node):
        branches += walk.subgraphs(use)
    if len(branches) != 2:
        return {}
    uneven = {}
    for name, *results in zip(node.output, branches[0].output, branches[1].output, strict=False):
        one, other = (shapes.dims(value.type) or shapes.dims(model.scopes.type_of(value.name)) for value in results)
        if one is not None and other is not None and len(one) != len(other):
            uneven[name] = {len(one), len(other)}
    return uneven
