"""Shrinks a model that goes wrong. Each pass offers smaller cases, and keeps those for which `holds` stays true."""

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

Holds = Callable[[Case], bool]

_MAX_NODES = 400
_MAX_BYPASSES = 60
_SHORT_AXIS = 8
_SHORTER_LENGTHS = (4, _SHORT_AXIS, 33)  # the last is past a kernel's block of 32
_MAX_AXES = 8
_FIRST_OPSET_OF_UNBATCHED_SCAN = 9


def reduce(runtime: Runtime, case: Case, holds: Holds) -> Case:
    """The smallest case found. It is `case` itself if none is smaller."""
    if not case.samples or len(case.model.index.working) > _MAX_NODES:
        return case
    case = drop_nodes(runtime, case, holds)
    while opened := next(filter(holds, open_up(runtime, case)), None):
        case = drop_nodes(runtime, opened, holds)
    case = bypass_inner_nodes(case, holds)
    case = fold_constants(runtime, case, holds)
    return shorten_axes(case, holds)


def drop_nodes(runtime: Runtime, case: Case, holds: Holds) -> Case:
    """Keep a minimal set of the main graph's nodes. What the others computed becomes inputs."""
    working = case.model.index.working
    cutter = Cutter(runtime, case)
    cutter.fetch(working)
    holding: dict[tuple[int, ...], Case] = {}

    def is_enough(nodes: list[int]) -> bool:
        piece = cutter.piece(nodes)
        if piece and holds(piece):
            holding[tuple(nodes)] = piece
        return tuple(nodes) in holding

    kept = minimal(working, is_enough)
    if tuple(kept) in holding or is_enough(kept):
        return holding[tuple(kept)]
    return case


def open_up(runtime: Runtime, case: Case) -> Iterator[Case]:
    """The case with its functions, a branch or a loop body moved into the main graph."""
    model = case.model
    if model.proto.functions:
        inlined = inline.expand(model.proto).proto
        if len(inlined.functions) < len(model.proto.functions):
            yield case.changed(model.derive(inlined))
    for output, taken in conditions(runtime, model, case.samples).get(case.samples[0], {}).items():
        yield case.changed(unfold.with_branches(model, {output: taken}))
    can_open_scan = walk.opset(model.proto) >= _FIRST_OPSET_OF_UNBATCHED_SCAN
    for node in model.index.nodes:
        if node.op_type == "Loop" or (node.op_type == "Scan" and can_open_scan):
            first_output = next(filter(None, node.output))
            yield case.changed(unfold.with_first_trip(model, first_output))


def bypass_inner_nodes(case: Case, holds: Holds) -> Case:
    """Inside a subgraph there are no values to cut at, so a node can only give way to its own input."""
    subgraphs = [graph for node in case.model.index.nodes for graph in walk.subgraphs(node)]
    inner_tags = tags.within(node for graph in subgraphs for node in graph.node)
    for tag in sorted(inner_tags, reverse=True)[:_MAX_BYPASSES]:
        proto = walk.copy(case.model.proto)
        if _bypass(proto, tag):
            smaller = case.changed(case.model.derive(proto))
            if holds(smaller):
                case = smaller
    return case


def _bypass(proto: ModelProto, tag: int) -> bool:
    """Remove a node in place, and let its readers read its first input. False if that cannot be done."""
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


def fold_constants(runtime: Runtime, case: Case, holds: Holds) -> Case:
    """Nodes that only compute constants become initializers."""
    model = case.model
    index = model.index
    if "DequantizeLinear" in model.operators:  # float weights would make it another kind of model
        return case
    computed_constants = index.constant.intersection(index.producer)
    names = sorted({name for i in index.working for name in index.reads[i] if name in computed_constants})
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


def shorten_axes(case: Case, holds: Holds) -> Case:
    """Every axis of one length, in inputs and weights alike, is cut to a shorter one."""
    proto = case.model.proto
    lengths = {length for value in case.values.values() if isinstance(value, np.ndarray) for length in value.shape}
    lengths.update(length for tensor in proto.graph.initializer for length in tensor.dims)
    lengths.update(length for tensor in walk.sparse_tensors(proto) for length in tensor.dims)
    for old in sorted(lengths, reverse=True):
        if old > _SHORT_AXIS:
            shorter = (_resized(case, old, new) for new in _SHORTER_LENGTHS if new < old)
            case = next(filter(holds, shorter), case)
    return case


def _resized(case: Case, old: int, new: int) -> Case:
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
    values = {name: trimmed(value) if isinstance(value, np.ndarray) else value for name, value in case.values.items()}
    return case.changed(case.model.derive(proto), values)
