"""Judges regions that round to integers, where a healthy rewrite may move a value by a whole step.

The reference runs with the input of each quantizer pushed up and down by part of a step. A healthy result lies within
what those runs span.
"""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortcheck.compare.difference import QUANTIZERS, difference_of, is_discrete, worst
from ortcheck.compare.regions import MOVING, Regions, feeds, result_name
from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.index import Index
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_PUSH = "#push"
_TIE, _NEAR, _HALF, _STEP = 0.01, 0.25, 0.5, 1.0
_SHARE_BEYOND_TIES = 0.002
_SHARE_IN_A_CHAIN, _FEW = 0.01, 100  # one tie early in a chain moves many elements at its end


def quantizers(regions: Regions, target: str) -> list[NodeProto]:
    """Those whose input the region computes. One that reads a cut sees the same values in both graphs."""
    index = regions.reference.index
    nodes = index.contents(regions.nodes(regions.reference, [target]))
    starts = {*regions.cuts, *index.inputs, *index.constant}
    return [node for node in nodes if node.op_type in QUANTIZERS and node.input[0] not in starts]


def judge(runtime: Runtime, regions: Regions, values: Values, results: Values) -> dict[str, float]:
    """The regions of `results` that are wrong, each with the relative error that rounding could explain."""
    near = _pushed(runtime, regions, results, values, [_TIE])
    # Most regions differ in no more than their ties.
    doubtful = [name for name in results if not _within(values[name], results[name], near[_TIE][name])]
    if not doubtful:
        return {}
    spans = near | _pushed(runtime, regions, doubtful, values, [_NEAR, _HALF, _STEP])
    wrong = {}
    for name in doubtful:
        want, got, span = values[name], results[name], {push: runs[name] for push, runs in spans.items()}
        moved = {push: worst(difference_of(want, run) for run in runs) for push, runs in span.items()}
        error = difference_of(want, got)
        if error.is_discrete and error.flips > 2 * _unsettled(want, [*span[_TIE], *span[_NEAR], *span[_HALF]]):
            is_wrong = True
        elif _ends_in_one_quantizer(regions, name):
            beyond = {push: _share_outside(got, [want, *runs]) for push, runs in span.items()}
            is_wrong = beyond[_STEP] > 0 or (beyond[_NEAR] > 0 and beyond[_TIE] > _SHARE_BEYOND_TIES)
        else:
            is_broad = error.l2 > 2 * moved[_NEAR].l2 and error.peak > 1.01 * moved[_HALF].peak
            is_wrong = is_broad or error.peak > 4 * moved[_STEP].peak
            is_wrong |= want.dtype.kind == "f" and error.flips > 4 * moved[_STEP].flips
            if _is_short_and_exact(regions, name):
                share = _share_outside(got, [want, *span[_TIE]])
                is_wrong |= share > max(_SHARE_IN_A_CHAIN, _FEW / got.size) and error.l2 > moved[_TIE].l2 / 2
        if is_wrong:
            wrong[name] = moved[_HALF].peak
    return wrong


def _within(want: Array, got: Array, runs: list[Array]) -> bool:
    return bool(runs) and _share_outside(got, [want, *runs]) == 0


def _unsettled(want: Array, runs: list[Array]) -> int:
    """How many labels any of the runs changes."""
    return int(np.count_nonzero(np.any([run != want for run in runs], axis=0)))


def _share_outside(got: Array, runs: list[Array]) -> float:
    if is_discrete(got.dtype):  # no label lies between two others
        return 1 - float(np.mean(np.any([run == got for run in runs], axis=0)))
    low, high = np.minimum.reduce(runs), np.maximum.reduce(runs)
    if got.dtype.kind == "f":
        slack = 64 * np.finfo(got.dtype).eps * np.abs(runs[0]) if got.dtype != np.float16 else 0
        low, high = low - slack, high + slack
    inside = ((low <= got) & (got <= high)) | ((got != got) & (low != low))
    return 1 - float(np.mean(inside))


def _ends_in_one_quantizer(regions: Regions, target: str) -> bool:
    """Then each element of the result is one rounded value, and can be judged alone."""
    found, index = quantizers(regions, target), regions.reference.index
    if len(found) != 1 or _requantized(index, found[0]):
        return False
    node = index.nodes[index.producer[target]]
    while node.op_type in MOVING | {"DequantizeLinear"} and node.input[0] in index.producer:
        node = index.nodes[index.producer[node.input[0]]]
    return node.op_type == "QuantizeLinear" and node.output[0] == found[0].output[0]


def _is_short_and_exact(regions: Regions, target: str) -> bool:
    """A few products of quantized operands, which integer kernels compute exactly but for rare ties."""
    found, index = quantizers(regions, target), regions.reference.index
    nodes = [index.nodes[i] for i in regions.nodes(regions.reference, [target])]
    products = [node for node in nodes if node.op_type in ("Conv", "Gemm", "MatMul")]
    exact = MOVING - {"Resize"} | {"QuantizeLinear", "DequantizeLinear", "Conv", "Gemm", "MatMul"}
    return (
        len(found) <= 4
        and all(node.op_type in exact for node in nodes)
        and not any(_requantized(index, node) for node in found)
        and not any(name in index.initializers for node in products for name in node.input)
    )


def _requantized(index: Index, quantizer: NodeProto) -> NodeProto | None:
    """The DequantizeLinear right before a quantizer. ONNX Runtime merges the two roundings."""
    before = index.nodes[index.producer[quantizer.input[0]]] if quantizer.input[0] in index.producer else None
    return before if before and before.op_type == "DequantizeLinear" else None


def _pushed(
    runtime: Runtime, regions: Regions, targets: Collection[str], values: Values, pushes: list[float]
) -> dict[float, dict[str, list[Array]]]:
    chosen = {node.input[0] for name in targets for node in quantizers(regions, name)}
    model = _with_push(regions.apart(regions.reference, targets, values), chosen)
    exact = feeds(model, values)
    draws = {p: [Sample("", {**exact, _PUSH: np.array(sign * p, np.float32)}) for sign in (1, -1)] for p in pushes}
    outcome = runtime.run_afresh(model, [draw for pair in draws.values() for draw in pair])
    found = {push: [outputs for draw in pair if (outputs := outcome.outputs(draw))] for push, pair in draws.items()}
    return {
        push: {
            name: [run for outputs in runs if (run := outputs[result_name(name)]).shape == values[name].shape]
            for name in targets
        }
        for push, runs in found.items()
    }


def _with_push(model: Model, chosen: Collection[str]) -> Model:
    """The quantizers that read a tensor in `chosen` get `_PUSH` steps added to their input."""
    proto, constants = walk.copy(model.proto), walk.constants(model.proto)
    proto.graph.input.append(helper.make_tensor_value_info(_PUSH, TensorProto.FLOAT, []))
    for number, body in enumerate(list(walk.bodies(proto))):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if node.op_type in QUANTIZERS and node.input[0] in chosen:
                scale = constants.get(node.input[1]) if len(node.input) > 1 else None
                element = scale.data_type if scale else TensorProto.FLOAT
                added = _push_nodes(
                    node, _requantized(model.index, node), element, Builder(f"{_PUSH}{number}.{position}", 0)
                )
                node.input[0] = added[-1].output[0]
                walk.insert(body, position, added)
    return model.derive(proto)


def _push_nodes(quantizer: NodeProto, before: NodeProto | None, element: int, build: Builder) -> list[NodeProto]:
    source, add = quantizer.input[0], build.add
    if quantizer.op_type == "DynamicQuantizeLinear":
        name = add(quantizer.op_type, source)
        build.nodes[-1].output.extend([f"{name}.scale", f"{name}.zero"])
        scales = [f"{name}.scale"]
    else:
        scales = [node.input[1] for node in (quantizer, before) if node]
    step = add("Max", *(add("ReduceMax", add("Cast", scale, to=TensorProto.FLOAT), keepdims=0) for scale in scales))
    add("Add", source, add("Cast", add("Mul", step, _PUSH), to=element))
    return build.nodes
