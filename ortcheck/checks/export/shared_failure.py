"""Analyzes a model on which every generated sample fails in the same way.

If the graph alone determines the failure, no input can avoid it and the model is broken. Otherwise the generated inputs
may be the cause.
"""

from dataclasses import dataclass

from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.inputs.constraints import Relation
from ortcheck.inputs.forecast import ShapePropagator
from ortcheck.inputs.sampling import Sampling
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Failure, Sample

# Operators that accept any number of rows, and operators that accept any batch size. A dynamic size along those axes
# cannot decide whether they fail.
_PER_ROW = frozenset({"MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"})
_PER_IMAGE = frozenset(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace InstanceNormalization MaxPool
    QLinearConv SpaceToDepth""".split()
)
CERTAIN = (
    "The model itself determines the shapes and constants that this node fails on, so it fails whatever the inputs are."
    " Export the model again."
)
UNCERTAIN = "Every generated sample fails at this node. If your real inputs do too, the export is at fault."


@dataclass(frozen=True)
class SharedFailure:
    """A failure that all ordinary generated samples have in common, with the first sample that had it."""

    sample: Sample
    failure: Failure

    def is_certain(self, model: Model) -> bool:
        """Return True if the model would fail in this way on every possible input."""
        if self.failure.is_out_of_memory:
            return False
        nodes = list(filter(self._is_failing_node, model.index.nodes))
        if nodes and all(_is_independent_of_inputs(model, node) for node in nodes):
            return True
        return self._follows_from_shapes(model)

    def _is_failing_node(self, node: NodeProto) -> bool:
        """Return True if the node has the name and operator type that ONNX Runtime's error message gives."""
        return node.name == (self.failure.node or "") and f" {node.op_type} node" in self.failure.message

    def _follows_from_shapes(self, model: Model) -> bool:
        """Return True if all input shapes are fixed, and propagating them gives a conflict at the failing node."""
        if model.fixed_input_shapes is None:
            return False
        forecast = ShapePropagator(model).run(model.fixed_input_shapes, {})
        clashing = {node.output[0] for node in forecast.refused}
        for (output, _), constraint in forecast.constraints.items():
            if not constraint.is_met and constraint.relation is not Relation.SLICE:
                clashing.add(output)
        # Only nodes of the main graph count, because other input values may never enter a subgraph.
        return any(clashing.intersection(node.output) for node in filter(self._is_failing_node, model.index.nodes))


def _is_independent_of_inputs(model: Model, node: NodeProto) -> bool:
    """Return True if the model's inputs cannot influence whether the node fails.

    That is the case for a node that reads only constants, and for a layer with constant weights whose data input has
    fixed sizes on all the axes that matter to it.
    """
    computed = [name for name in walk.reads(node) if name not in model.index.constant]
    if not computed:
        return True
    # The file's shape annotations may hold only for the size that it was exported at.
    unannotated = walk.copy(model.proto)
    unannotated.graph.ClearField("value_info")
    for output in unannotated.graph.output:
        output.ClearField("type")
    types = shapes.infer(unannotated)
    dims = shapes.dims(types.get(node.input[0])) if node.input else None
    # Dynamic quantization computes a scale and a zero point beside the data.
    if not dims or any(name != node.input[0] and shapes.dims(types.get(name)) != [] for name in computed):
        return False
    if node.op_type in _PER_ROW:
        is_stacked = any(len(shapes.dims(model.type_of(name)) or ()) > 2 for name in node.input[1:] if name)
        return isinstance(dims[-1], int) and (node.op_type == "MatMulNBits" or not is_stacked)
    return node.op_type in _PER_IMAGE and all(isinstance(dim, int) for dim in dims[1:])


def find(sampling: Sampling) -> SharedFailure | None:
    """Return the run error that all ordinary generated samples share.

    Return None if the user gave samples, if an ordinary sample runs, if the samples fail in different ways, or if the
    failure is a crash or a hang.
    """
    drawn = sampling.drawn
    if sampling.given.samples or any(sample.origin is Origin.ORDINARY for sample in drawn.accepted):
        return None
    failures = {sample: failure for sample, failure in drawn.rejected.items() if sample.origin is Origin.ORDINARY}
    ways = {(failure.node, failure.signature) for failure in failures.values()}
    if len(ways) != 1:
        return None
    sample, failure = next(iter(failures.items()))
    return SharedFailure(sample, failure) if failure.kind is Kind.RUN_ERROR else None
