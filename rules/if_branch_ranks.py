"""The branches of this If return tensors of different rank, and the nodes after it were exported for only one of those
ranks. This happens with scripted helper functions in PyTorch. No edit of the file can fix it: export the model again
with ortcheck.torch.export or dynamo=True.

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
# PyTorch exports `squeeze(dim)` as an If with only these operators. A failure after such an If means that the model
# does not accept that input size, not that the export is faulty.
_SQUEEZE_OPERATORS = {"Constant", "Identity", "Squeeze", "Unsqueeze"}


def pattern(model: Model, evidence: Evidence) -> Iterator[Site]:
    """Yield a site for each If whose branches differ in rank, if samples that take one branch fail after the If."""
    if not evidence.rejected:
        return
    if_nodes = [node for node in model.index.nodes if node.op_type == "If"]
    suspects = [node for node in if_nodes if _outputs_with_two_ranks(node, model)]
    if not suspects:
        return
    taken = conditions(evidence.runtime, model, [*evidence.samples, *evidence.rejected], suspects)
    for node in suspects:
        branch_taken = {sample: by_output[node.output[0]] for sample, by_output in taken.items()}
        if sample := _failing_sample(node, branch_taken, model, evidence):
            own_tag = tags.within([node]) - tags.within(_inner_nodes(node))
            yield Site(own_tag, kind=Kind.RUN_ERROR, sample=sample)


def _failing_sample(
    node: NodeProto, branch_taken: Mapping[Sample, bool], model: Model, evidence: Evidence
) -> Sample | None:
    """Return a sample that fails because of the If `node`, or None if no failure can be attributed to that If.

    `branch_taken` holds the value of the If's condition for each sample.
    """
    working_branches = {branch_taken[sample] for sample in evidence.samples if sample in branch_taken}
    failing = []
    for sample, failure in evidence.rejected.items():
        takes_other_branch = sample in branch_taken and branch_taken[sample] not in working_branches
        if takes_other_branch and _may_follow(failure, node, model):
            failing.append(sample)
    for sample in failing:
        if sample.origin is Origin.GIVEN:
            return sample
    if not failing or all(inner.op_type in _SQUEEZE_OPERATORS for inner in _inner_nodes(node)):
        return None
    if working_branches or _runs_at_other_rank(node, failing[0], model, evidence):
        return failing[0]
    return None


def _runs_at_other_rank(node: NodeProto, sample: Sample, model: Model, evidence: Evidence) -> bool:
    """Return True if the node that fails on `sample` runs when the If's result is given the other branch's rank.

    When no sample runs at all, this distinguishes a faulty If from inputs that the model was never meant to accept.
    """
    index = model.index
    failing = _failing_node(evidence.rejected[sample], model)
    ends = walk.outputs_of([failing]) if failing else index.outputs
    results = evidence.runtime.probe(model, [sample], node.output).get(sample)
    if results is None:
        return False
    other_nodes = index.ancestors(ends) - {index.producer[node.output[0]]}
    for name, ranks in _outputs_with_two_ranks(node, model).items():
        for substitute in _at_other_rank(results[name], ranks):
            values = {**results, name: substitute}
            inputs = [*index.inputs.values(), *(shapes.declare(output, values[output]) for output in node.output)]
            rest = cut.extract(model, other_nodes, inputs, [ValueInfoProto(name=end) for end in ends])
            rest.graph.ClearField("value_info")  # annotations after the If may state either rank
            if evidence.run(model.derive(rest), values) is not None:
                return True
    return False


def _at_other_rank(value: Array, ranks: set[int]) -> Iterator[Array]:
    """Yield versions of `value` that have the other of the two `ranks`.

    Adjacent axes are dropped, or axes of size 1 are inserted, at each possible position.
    """
    other = next(rank for rank in ranks if rank != value.ndim)
    count = abs(other - value.ndim)
    for place in range(min(other, value.ndim) + 1):
        before = (slice(None),) * place
        if other > value.ndim:
            yield value[before + (np.newaxis,) * count]
        elif value.size:
            yield np.array(value[before + (0,) * count])


def _inner_nodes(node: NodeProto) -> list[NodeProto]:
    """Return the nodes of both branches of an If."""
    inner: list[NodeProto] = []
    for branch in walk.subgraphs(node):
        inner.extend(branch.node)
    return inner


def _failing_node(failure: Failure, model: Model) -> NodeProto | None:
    """Return the main-graph node that the runtime's error names, or None if there is no such node."""
    return next((node for node in model.index.nodes if node.name == failure.node), None)


def _may_follow(failure: Failure, node: NodeProto, model: Model) -> bool:
    """Return True if the node named in `failure` is downstream of `node`, or cannot be identified."""
    index = model.index
    failing = _failing_node(failure, model)
    return failing is None or index.producer[node.output[0]] in index.ancestors(walk.reads(failing))


def _outputs_with_two_ranks(node: NodeProto, model: Model) -> dict[str, set[int]]:
    """Map each output of the If whose rank depends on the branch to its two ranks."""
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
