"""Tells a file that is lossy on purpose, and finds the float tensors between its quantized layers."""

import math
from collections import Counter

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortcheck.graph import walk, weights
from ortcheck.graph.cut import without_unused
from ortcheck.graph.model import Model
from ortcheck.variants.tools.float16 import computes_in_half

WITH_WEIGHTS = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm", "LSTM", "MatMul"})
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FULL_WIDTH = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
_QUANTIZED = ("Quantiz", "quantiz", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention")  # parts of operators
_WITH_SCALES_ELSEWHERE = frozenset({"ConvInteger", "MatMulInteger", "MatMulNBits"})
_FOLDED_AWAY = 0.1  # the share of narrow weights that a simplifier may add or remove
_VIEW = "#float"


def is_lossy(reference: Model, converted: Model) -> bool:
    """Whether they differ in precision. A simplified copy of a quantized reference does not."""
    theirs, ours = _narrow_parts(reference), _narrow_parts(converted)
    if any(not math.isclose(ours[kind], theirs[kind], rel_tol=_FOLDED_AWAY) for kind in ours | theirs):
        return True
    return is_quantized(converted) and not _steps(converted) <= _steps(reference)


def _steps(model: Model) -> set[float]:
    """Return what tells one quantization from another: the quantizers' scales, and the magnitude of each weight."""
    found = set()
    for node in walk.all_nodes(model.scopes.proto):
        if node.op_type.startswith(("QuantizeLinear", "DequantizeLinear", "QLinear")):
            for scale in filter(None, map(model.scopes.constant, node.input[1:])):
                if scale.data_type in (TensorProto.FLOAT, *_HALVES):
                    found.update(weights.array(scale, model.folder).ravel().tolist())
        elif node.op_type in _WITH_SCALES_ELSEWHERE and (weight := model.scopes.constant(node.input[1])):
            found.add(float(np.abs(weights.array(weight, model.folder).astype(np.int16)).sum(dtype=np.int64)))
    return found


def is_quantized(model: Model) -> bool:
    """Whether it has any operator for quantized tensors."""
    return any(part in operator for operator in model.operators for part in _QUANTIZED)


def _narrow_parts(model: Model) -> Counter[str]:
    """How many weights are float16 or quantized, and whether anything is computed so."""
    has_quantizers = is_quantized(model)
    parts = Counter({"in float16": int(computes_in_half(model)), "quantizes": int(has_quantizers)})
    for tensor in walk.all_tensors(model.proto):
        if tensor.data_type in _HALVES:
            parts["float16 weights"] += math.prod(tensor.dims)
        elif has_quantizers and tensor.data_type not in _FULL_WIDTH and len(tensor.dims) > 1:
            parts["quantized weights"] += math.prod(tensor.dims)
    return parts


def dequantized_forms(model: Model) -> dict[str, list[str]]:
    """For each tensor that is only read to be quantized, what comes back out.

    Only those are like the reference's tensor: a quantizer often does the work of a Relu that was removed.
    """
    index = model.index
    found = {}
    for name, readers in index.consumers.items():
        nodes = [index.nodes[i] for i in readers if index.nodes[i].op_type != "Shape"]
        if name in index.value_dependent and all(node.op_type == "QuantizeLinear" for node in nodes):
            after = [index.nodes[i] for node in nodes for i in index.consumers.get(node.output[0], ())]
            if results := [node.output[0] for node in after if node.op_type == "DequantizeLinear"]:
                found[name] = results
    return found


def with_float_views(model: Model) -> Model:
    """QLinearConv and its kin hand integers to each other. Give each a float form, by a detour that loses nothing.

    QLinearConv -> q -> QLinearConv   becomes   QLinearConv -> q -> Dequantize -> q#float -> Quantize -> QLinearConv
    """
    proto = walk.copy(model.proto)
    detours: dict[str, list[NodeProto]] = {}
    for node in proto.graph.node:
        if not node.op_type.startswith(("QLinear", "QGemm")):
            continue
        for slot, name in enumerate(node.input[:-2]):
            scale_and_zero = node.input[slot + 1 : slot + 3]
            if name in model.index.value_dependent and model.index.constant.issuperset(scale_and_zero):
                view, back = name + _VIEW, f"{name}{_VIEW}/quantized"
                detours[name] = [
                    helper.make_node("DequantizeLinear", [name, *scale_and_zero], [view], view),
                    helper.make_node("QuantizeLinear", [view, *scale_and_zero], [back], back),
                ]
    if not detours:
        return model
    walk.rename(proto.graph.node, {name: back.output[0] for name, (_, back) in detours.items()})
    for detour in detours.values():
        proto.graph.node.extend(detour)
    return model.derive(proto).in_order()


def without_float_views(model: Model) -> Model:
    """Undo `with_float_views`, wherever no graft has taken over from it."""
    index = model.index
    shortcuts = {}
    for node in index.nodes:
        if node.op_type == "QuantizeLinear" and is_view(node.input[0]):
            maker = index.nodes[index.producer[node.input[0]]]
            if maker.name == node.input[0]:
                shortcuts[node.output[0]] = maker.input[0]
    proto = walk.copy(model.proto)
    walk.rename(proto.graph.node, shortcuts)
    return without_unused(model.derive(proto))


def is_view(name: str) -> bool:
    """Whether a tensor or a node is part of a detour, and not in the user's file."""
    return _VIEW in name
