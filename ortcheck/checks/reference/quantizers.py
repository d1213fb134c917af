"""Detects whether a model was quantized or converted to float16, and exposes float tensors between its layers."""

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
# An operator works on quantized tensors if its name contains one of these.
_QUANTIZED = ("Quantiz", "quantiz", "QLinear", "Integer", "NBits", "Bnb4", "QGemm", "QAttention")
_WITH_SCALES_ELSEWHERE = frozenset({"ConvInteger", "MatMulInteger", "MatMulNBits"})
_FOLDED_AWAY = 0.1  # the fraction of 16-bit or quantized weights that a simplifier may add or remove
_VIEW = "#float"


def is_lossy(reference: Model, converted: Model) -> bool:
    """Return True if the two models differ in precision or in how they are quantized.

    A simplified copy of a quantized reference does not count as different.
    """
    theirs, ours = _narrow_parts(reference), _narrow_parts(converted)
    if any(not math.isclose(ours[kind], theirs[kind], rel_tol=_FOLDED_AWAY) for kind in ours | theirs):
        return True
    return is_quantized(converted) and not _quantization_signature(converted) <= _quantization_signature(reference)


def _quantization_signature(model: Model) -> set[float]:
    """Return numbers that identify a model's quantization: its scales, and each integer weight's absolute sum.

    The sum is used for operators such as MatMulInteger, whose scales are not read here.
    """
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
    """Return True if the model has any operator that works on quantized tensors."""
    return any(map(_is_quantized_operator, model.operators))


def _is_quantized_operator(op_type: str) -> bool:
    return any(part in op_type for part in _QUANTIZED)


def _narrow_parts(model: Model) -> Counter[str]:
    """Count the model's 16-bit and quantized weight elements, and flag whether it computes in either form."""
    has_quantizers = is_quantized(model)
    parts = Counter({"in float16": int(computes_in_half(model)), "quantizes": int(has_quantizers)})
    for tensor in walk.all_tensors(model.proto):
        if tensor.data_type in _HALVES:
            parts["float16 weights"] += math.prod(tensor.dims)
        elif has_quantizers and tensor.data_type not in _FULL_WIDTH and len(tensor.dims) > 1:
            parts["quantized weights"] += math.prod(tensor.dims)
    return parts


def dequantized_forms(model: Model) -> dict[str, list[str]]:
    """Return the DequantizeLinear outputs that belong to each tensor that is only read to be quantized.

    Only the dequantized values resemble the reference's tensor, because QuantizeLinear often does the clipping of a
    Relu that was removed.
    """
    index = model.index
    found = {}
    for name, readers in index.consumers.items():
        nodes = [index.nodes[i] for i in readers if index.nodes[i].op_type != "Shape"]
        if name in index.value_dependent and all(node.op_type == "QuantizeLinear" for node in nodes):
            after: list[NodeProto] = []
            for node in nodes:
                after.extend(index.nodes[i] for i in index.consumers.get(node.output[0], ()))
            if results := [node.output[0] for node in after if node.op_type == "DequantizeLinear"]:
                found[name] = results
    return found


def with_float_views(model: Model) -> Model:
    """Return the model with a float "view" of each integer tensor that a QLinear operator or QGemm reads.

    Those operators pass integers to each other, which cannot be compared with the reference's float tensors. The added
    DequantizeLinear and QuantizeLinear change no value:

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
    """Remove the nodes that `with_float_views` added, except those that connect to the reference's nodes."""
    index = model.index
    shortcuts = {}
    for node in index.nodes:
        if node.op_type == "QuantizeLinear" and is_view(node.input[0]):
            producer = index.nodes[index.producer[node.input[0]]]
            if producer.name == node.input[0]:  # still the added DequantizeLinear, which is named after its output
                shortcuts[node.output[0]] = producer.input[0]
    proto = walk.copy(model.proto)
    walk.rename(proto.graph.node, shortcuts)
    return without_unused(model.derive(proto))


def is_view(name: str) -> bool:
    """Return True if the named tensor or node was added by `with_float_views`, and so is not in the user's file."""
    return _VIEW in name
