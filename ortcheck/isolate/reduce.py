"""Shrinks a failing model. Each pass offers smaller cases, and keeps those for which `holds` stays true."""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from ortcheck.compare.branches import conditions
from ortcheck.graph import cut, inline, sparse, tags, unfold, walk, weights
from ortcheck.graph.walk import Array
from ortcheck.isolate.hunt import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.pieces import Cutter
from ortcheck.runtime.runner import Runtime

Holds = Callable[[Case], bool]

_MOST_NODES = 400
_MOST_BYPASSES = 60
_SMALL_AXIS = 8


def reduce(runtime: Runtime, case: Case, holds: Holds) -> Case:
    if not case.samples or len(case.model.index.working) > _MOST_NODES:
        return case
    case = drop_nodes(runtime, case, holds)
    while opened := next(filter(holds, open_up(runtime, case)), None):
        case = drop_nodes(runtime, opened, holds)
    return shorten_axes(fold_constants(runtime, bypass_inner_nodes(case, holds), holds), holds)


def drop_nodes(runtime: Runtime, case: Case, holds: Holds) -> Case:
    cutter, working = Cutter(runtime, case), case.model.index.working
    cutter.fetch(working)
    pieces: dict[tuple[int, ...], Case] = {}

    def fails(nodes: list[int]) -> bool:
        piece = cutter.piece(nodes)
        if piece and holds(piece):
            pieces[tuple(nodes)] = piece
        return tuple(nodes) in pieces

    kept = minimal(working, fails)
    return pieces[tuple(kept)] if tuple(kept) in pieces or fails(kept) else case


def open_up(runtime: Runtime, case: Case) -> Iterator[Case]:
    """The case with its functions, a branch or a loop body moved into the main graph."""
    model = case.model
    if model.proto.functions:
        inlined = inline.expand(model.proto).proto
        if len(inlined.functions) < len(model.proto.functions):
            yield case.changed(model.derive(inlined))
    for output, taken in conditions(runtime, model, case.samples).get(case.samples[0], {}).items():
        yield case.changed(unfold.with_branches(model, {output: taken}))
    for node in model.index.nodes:
        if node.op_type == "Loop" or (node.op_type == "Scan" and walk.opset(model.proto) >= 9):
            yield case.changed(unfold.with_first_trip(model, next(filter(None, node.output))))


def bypass_inner_nodes(case: Case, holds: Holds) -> Case:
    """Inside a subgraph there are no values to cut at, so a node can only give way to its own input."""
    inner = [node for top in case.model.index.nodes for graph in walk.subgraphs(top) for node in graph.node]
    for tag in sorted(tags.within(inner), reverse=True)[:_MOST_BYPASSES]:
        proto = walk.copy(case.model.proto)
        if _bypass(proto, tag) and holds(smaller := case.changed(case.model.derive(proto))):
            case = smaller
    return case


def _bypass(proto: ModelProto, tag: int) -> bool:
    place = tags.find(proto, tag)
    if place is None or not isinstance(body := place[0], GraphProto):
        return False
    node = body.node[place[1]]
    if any(value.name in node.output for value in body.output):
        return False
    walk.rename(body.node, dict(zip(node.output, node.input[:1], strict=False)))
    del body.node[place[1]]
    return True


def fold_constants(runtime: Runtime, case: Case, holds: Holds) -> Case:
    """Nodes that only compute constants become initializers."""
    model, index = case.model, case.model.index
    if "DequantizeLinear" in model.operators:  # float weights would make it another kind of model
        return case
    names = sorted(
        {name for i in index.working for name in index.reads[i] if name in index.constant & {*index.producer}}
    )
    values = runtime.probe(model, case.samples, names).get(case.samples[0], {}) if names else {}
    if model.proto.ir_version < 4 or not names or not all(isinstance(values.get(name), np.ndarray) for name in names):
        return case
    proto = walk.copy(model.proto)
    proto.graph.ClearField("node")
    proto.graph.node.extend(index.nodes[i] for i in index.working)
    proto.graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in names)
    folded = model.derive(proto)
    tidy = cut.extract(folded, folded.index.working, index.inputs.values(), proto.graph.output)
    return smaller if holds(smaller := case.changed(model.derive(tidy))) else case


def shorten_axes(case: Case, holds: Holds) -> Case:
    """Every axis of one length, in inputs and weights alike, is cut to a shorter one."""
    arrays = [value for value in case.values.values() if isinstance(value, np.ndarray)]
    sizes = {size for array in arrays for size in array.shape}
    sizes.update(size for tensor in case.model.proto.graph.initializer for size in tensor.dims)
    sizes.update(size for tensor in walk.sparse_tensors(case.model.proto) for size in tensor.dims)
    for size in sorted((size for size in sizes if size > _SMALL_AXIS), reverse=True):
        shorter = (_resized(case, size, length) for length in (4, _SMALL_AXIS, 33) if length < size)
        case = next(filter(holds, shorter), case)
    return case


def _resized(case: Case, old: int, new: int) -> Case:
    def trim(array: Array) -> Array:
        return array[(*(slice(new if size == old else None) for size in array.shape), ...)].copy()

    proto = walk.copy(case.model.proto)
    for tensor in walk.dense_tensors(proto):
        is_shape = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1 and tensor.dims[0] <= _SMALL_AXIS
        if is_shape or old in tensor.dims:
            array = weights.array(tensor, case.model.folder)
            tensor.CopyFrom(
                numpy_helper.from_array(np.where(array == old, new, array) if is_shape else trim(array), tensor.name)
            )
    for pruned in walk.sparse_tensors(proto):
        if old in pruned.dims:
            sparse.crop(pruned, [new if size == old else size for size in pruned.dims], case.model.folder)
    for graph in walk.graphs(proto):
        for value in (*graph.input, *graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value == old:
                    dim.dim_value = new
    values = {name: trim(value) if isinstance(value, np.ndarray) else value for name, value in case.values.items()}
    return case.changed(case.model.derive(proto), values)
