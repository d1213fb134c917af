"""Where no invented sample runs: the failure that they share, and whether any input could avoid it."""

from dataclasses import dataclass

from onnx import NodeProto

from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.inputs.demands import Relation
from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.sampling import Sampling
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Failure, Sample

# These take any number of rows, or of images.
_PER_ROW = frozenset({"MatMul", "MatMulInteger", "MatMulNBits", "QLinearMatMul"})
_PER_IMAGE = frozenset(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace InstanceNormalization MaxPool
    QLinearConv SpaceToDepth""".split()
)
CERTAIN = "The model fixes all that matters to this node, so it fails whatever the inputs are. Export it again."
UNCERTAIN = "Every invented sample fails here. If yours do too, the export is at fault."


@dataclass(frozen=True)
class SharedFailure:
    """The failure of every ordinary sample, as the first one met it."""

    sample: Sample
    failure: Failure

    def is_certain(self, model: Model) -> bool:
        """Return True if no input can avoid it."""
        if self.failure.is_out_of_memory:
            return False
        nodes = list(filter(self._is_at, model.index.nodes))
        return (bool(nodes) and all(_is_settled(model, node) for node in nodes)) or self._follows_from_shapes(model)

    def _is_at(self, node: NodeProto) -> bool:
        return node.name == (self.failure.node or "") and f" {node.op_type} node" in self.failure.message

    def _follows_from_shapes(self, model: Model) -> bool:
        if model.fixed_input_shapes is None:
            return False
        forecast = Forecaster(model).run(model.fixed_input_shapes, {})
        clashing = {node.output[0] for node in forecast.refused}
        for (output, _), demand in forecast.demands.items():
            if not demand.is_met and demand.relation is not Relation.SLICE:
                clashing.add(output)
        # A clash in a subgraph does not count: other values may never enter it.
        return any(clashing.intersection(node.output) for node in filter(self._is_at, model.index.nodes))


def _is_settled(model: Model, node: NodeProto) -> bool:
    """Return True if the node reads only constants, or is a layer with stored weights whose other sizes are fixed."""
    computed = [name for name in walk.reads(node) if name not in model.index.constant]
    if not computed:
        return True
    dims = shapes.dims(model.types.get(node.input[0])) if node.input else None
    # Dynamic quantization computes a scale and a zero point beside the data.
    if not dims or any(name != node.input[0] and shapes.dims(model.types.get(name)) != [] for name in computed):
        return False
    if node.op_type in _PER_ROW:
        is_stacked = any(len(shapes.dims(model.type_of(name)) or ()) > 2 for name in node.input[1:] if name)
        return isinstance(dims[-1], int) and (node.op_type == "MatMulNBits" or not is_stacked)
    return node.op_type in _PER_IMAGE and all(isinstance(dim, int) for dim in dims[1:])


def find(sampling: Sampling) -> SharedFailure | None:
    """None if the user gave samples, if any sample runs, or if they fail in different ways."""
    drawn = sampling.drawn
    if sampling.given.samples or any(sample.origin is Origin.ORDINARY for sample in drawn.accepted):
        return None
    failures = {sample: failure for sample, failure in drawn.rejected.items() if sample.origin is Origin.ORDINARY}
    ways = {(failure.node, failure.signature) for failure in failures.values()}
    if len(ways) != 1:
        return None
    sample, failure = next(iter(failures.items()))
    return SharedFailure(sample, failure) if failure.kind is Kind.RUN_ERROR else None
