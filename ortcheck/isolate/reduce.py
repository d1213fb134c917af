"""Shrink a model that shows a fault to a small reproducer.

Each pass proposes smaller cases, and keeps a case if the predicate `holds` says that it still shows the fault.
"""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from ortcheck.compare.regions.branches import conditions
from ortcheck.graph import cut, inline, sparse, tags, unfold, walk, weights
from ortcheck.graph.walk import Array
from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.pieces import Cutter
from ortcheck.runtime.runner import Runtime

CasePredicate = Callable[[Case], bool]
"""A predicate that returns True if a case still shows the fault."""

_MAX_NODES = 400  # a larger case is not reduced, because it would take too many trials
_MAX_BYPASSES = 60  # subgraph nodes to try removing; each try runs the model again
_SHORT_AXIS = 8  # an axis up to this length is not shortened
# Lengths to try, in order. The last is for faults that need more than one 32-element block of a kernel.
_SHORTER_LENGTHS = (4, _SHORT_AXIS, 33)
_MAX_AXES = 8  # an int64 vector up to this length is taken to be a shape
_FIRST_OPSET_OF_UNBATCHED_SCAN = 9


def reduce(runtime: Runtime, case: Case, holds: CasePredicate) -> Case:
    """Return the smallest case found for which `holds` is true, or `case` itself if none is smaller."""
    if not case.samples or len(case.model.index.working) > _MAX_NODES:
        return case
    case = drop_nodes(runtime, case, holds)
    while opened := next(filter(holds, open_up(runtime, case)), None):
        case = drop_nodes(runtime, opened, holds)
    case = bypass_inner_nodes(case, holds)
    case = fold_constants(runtime, case, holds)
    return shorten_axes(case, holds)


def drop_nodes(runtime: Runtime, case: Case, holds: CasePredicate) -> Case:
    """Reduce the main graph to a minimal set of nodes for which `holds` is true.

    Tensors that the removed nodes computed become inputs, fed with their real values.
    """
    working = case.model.index.working
    cutter = Cutter(runtime, case)
    cutter.fetch(working)
    reproducing: dict[tuple[int, ...], Case] = {}

    def is_enough(nodes: list[int]) -> bool:
        piece = cutter.piece(nodes)
        if piece and holds(piece):
            reproducing[tuple(nodes)] = piece
        return tuple(nodes) in reproducing

    kept = minimal(working, is_enough)
    if tuple(kept) in reproducing or is_enough(kept):
        return reproducing[tuple(kept)]
    return case


def open_up(runtime: Runtime, case: Case) -> Iterator[Case]:
    """Yield versions of the case with its functions inlined, or with one If, Loop or Scan moved into the main graph.

    An If is replaced by the branch that the sample takes, and a Loop or Scan by its first iteration.
    """
    model = case.model
    if model.proto.functions:
        inlined = inline.expand(model.proto).proto
        if len(inlined.functions) < len(model.proto.functions):
            yield case.changed(model.derive(inlined))
    branches = conditions(runtime, model, case.samples).get(case.samples[0], {})
    for output, taken in branches.items():
        yield case.changed(unfold.with_branches(model, {output: taken}))
    can_open_scan = walk.opset(model.proto) >= _FIRST_OPSET_OF_UNBATCHED_SCAN
    for node in model.index.nodes:
        if node.op_type == "Loop" or (node.op_type == "Scan" and can_open_scan):
            first_output = next(filter(None, node.output))
            yield case.changed(unfold.with_first_iteration(model, first_output))


def bypass_inner_nodes(case: Case, holds: CasePredicate) -> Case:
    """Remove nodes from subgraphs one at a time, keeping each removal for which `holds` stays true.

    Values inside a subgraph cannot be turned into model inputs, so a removed node's consumers read its first input.
    """
    inner_tags: set[int] = set()
    for node in case.model.index.nodes:
        for graph in walk.subgraphs(node):
            inner_tags |= tags.within(graph.node)
    for tag in sorted(inner_tags, reverse=True)[:_MAX_BYPASSES]:
        proto = walk.copy(case.model.proto)
        if _bypass(proto, tag):
            smaller = case.changed(case.model.derive(proto))
            if holds(smaller):
                case = smaller
    return case


def _bypass(proto: ModelProto, tag: int) -> bool:
    """Remove the tagged node in place and connect its consumers to its first input. Return False if that fails."""
    place = tags.find(proto, tag)
    if place is None:
        return False
    body, position = place
    node = body.node[position]
    if not isinstance(body, GraphProto) or any(value.name in node.output for value in body.output):
        return False
    walk.rename(body.node, dict(zip(node.output, node.input[:1], strict=False)))
    del body.node[position]
    return True


def fold_constants(runtime: Runtime, case: Case, holds: CasePredicate) -> Case:
    """Replace the nodes that compute only constants with initializers, if `holds` stays true afterwards."""
    model = case.model
    index = model.index
    if "DequantizeLinear" in model.operators:  # folding would turn quantized weights into float weights
        return case
    computed_constants = index.constant.intersection(index.producer)
    read: set[str] = set()
    for i in index.working:
        read.update(index.reads[i])
    names = sorted(read & computed_constants)
    if not names or model.proto.ir_version < walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS:
        return case
    values = runtime.probe(model, case.samples, names).get(case.samples[0], {})
    if not all(isinstance(values.get(name), np.ndarray) for name in names):
        return case

    proto = walk.copy(model.proto)
    proto.graph.ClearField("node")
    proto.graph.node.extend(index.nodes[i] for i in index.working)
    proto.graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in names)
    folded = model.derive(proto)
    tidy = cut.extract(folded, folded.index.working, index.inputs.values(), proto.graph.output)
    smaller = case.changed(model.derive(tidy))
    return smaller if holds(smaller) else case


def shorten_axes(case: Case, holds: CasePredicate) -> Case:
    """Shorten long axes of the inputs and weights, as far as `holds` stays true.

    All axes of the same length are shortened together, so that shapes stay compatible.
    """
    proto = case.model.proto
    lengths: set[int] = set()
    for value in case.values.values():
        if isinstance(value, np.ndarray):
            lengths.update(value.shape)
    for tensor in proto.graph.initializer:
        lengths.update(tensor.dims)
    for sparse_tensor in walk.sparse_tensors(proto):
        lengths.update(sparse_tensor.dims)
    for old in sorted(lengths, reverse=True):
        if old > _SHORT_AXIS:
            shorter = (_resized(case, old, new) for new in _SHORTER_LENGTHS if new < old)
            case = next(filter(holds, shorter), case)
    return case


def _resized(case: Case, old: int, new: int) -> Case:
    """Return a copy of the case with every axis of length `old` cut to `new`.

    This covers inputs, weights, declared shapes, and the entries of constants that look like shapes.
    """

    def trimmed(array: Array) -> Array:
        ranges = [slice(new if length == old else None) for length in array.shape]
        return array[(*ranges, ...)].copy()

    folder = case.model.folder
    proto = walk.copy(case.model.proto)
    for tensor in walk.dense_tensors(proto):
        is_shape = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1 and tensor.dims[0] <= _MAX_AXES
        if is_shape:
            shape = weights.array(tensor, folder)
            tensor.CopyFrom(numpy_helper.from_array(np.where(shape == old, new, shape), tensor.name))
        elif old in tensor.dims:
            tensor.CopyFrom(numpy_helper.from_array(trimmed(weights.array(tensor, folder)), tensor.name))
    for pruned in walk.sparse_tensors(proto):
        if old in pruned.dims:
            sparse.crop(pruned, [new if length == old else length for length in pruned.dims], folder)
    for graph in walk.graphs(proto):
        for value in (*graph.input, *graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value == old:
                    dim.dim_value = new
    values = {}
    for name, value in case.values.items():
        values[name] = trimmed(value) if isinstance(value, np.ndarray) else value
    return case.changed(case.model.derive(proto), values)
