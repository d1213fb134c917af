"""Judges regions that round to integers, where a healthy rewrite may move a value by a whole step.

The reference runs with the input of each quantizer pushed up and down by part of a step. A healthy result lies within
what those runs span.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortcheck.compare.metrics.difference import QUANTIZERS, Difference, difference_of, is_discrete, worst
from ortcheck.compare.regions.split import MOVING, Regions, feeds, result_name
from ortcheck.compare.rounding.noise import MARGIN
from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.index import Index
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_PUSH = "#push"  # the added input
# How far the inputs of the quantizers are pushed, in steps.
_TIE, _QUARTER, _HALF, _WHOLE = 0.01, 0.25, 0.5, 1.0
_SHARE_BEYOND_TIES = 0.002
# One tie early in a chain moves many elements at its end.
_SHARE_IN_A_CHAIN = 0.01
_ELEMENTS_IN_A_CHAIN = 100
_LONGEST_EXACT_CHAIN = 4
_APPROXIMATED = frozenset({"Softmax"})  # its integer kernel sums a rounded table, so any value may be one step off
_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})
_EXACT_IN_INTEGERS = (MOVING - {"Resize"}) | _PRODUCTS | {"QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class _Span:
    """One region's result: the reference's, the candidate's, and the reference's under each push, both ways."""

    want: Array
    got: Array
    pushed: dict[float, list[Array]]

    def moved_by(self, push: float) -> Difference:
        return worst(difference_of(self.want, run) for run in self.pushed[push])

    def share_outside(self, push: float) -> float:
        """The share of the candidate's elements that lie outside what this push spans."""
        runs = [self.want, *self.pushed[push]]
        if is_discrete(self.got.dtype):  # no label lies between two others
            return 1 - float(np.mean(np.any([run == self.got for run in runs], axis=0)))
        low, high = np.minimum.reduce(runs), np.maximum.reduce(runs)
        if self.got.dtype.kind == "f" and self.got.dtype != np.float16:
            slack = MARGIN * np.finfo(self.got.dtype).eps * np.abs(self.want)
            low, high = low - slack, high + slack
        is_between = (low <= self.got) & (self.got <= high)
        are_both_nan = (self.got != self.got) & (low != low)
        return 1 - float(np.mean(is_between | are_both_nan))

    def unsettled_labels(self) -> int:
        """How many elements a push of up to half a step changes."""
        runs = [run for push in (_TIE, _QUARTER, _HALF) for run in self.pushed[push]]
        return int(np.count_nonzero(np.any([run != self.want for run in runs], axis=0)))


def quantizers(regions: Regions, target: str) -> list[NodeProto]:
    """Those whose input the region computes. One that reads a cut sees the same values in both graphs."""
    index = regions.baseline.index
    nodes = index.contents(regions.nodes(regions.baseline, [target]))
    starts = {*regions.cuts, *index.inputs, *index.constant}
    return [node for node in nodes if node.op_type in QUANTIZERS and node.input[0] not in starts]


def judge(runtime: Runtime, regions: Regions, values: Values, results: Values) -> dict[str, float]:
    """The regions of `results` that are wrong, each with the relative error that rounding could explain."""
    at_ties = _run_pushed(runtime, regions, results, values, [_TIE])
    spans = {name: _Span(values[name], results[name], at_ties[name]) for name in results}
    # Most regions differ in no more than their ties.
    doubtful = [name for name, span in spans.items() if not span.pushed[_TIE] or span.share_outside(_TIE) > 0]
    if not doubtful:
        return {}
    further = _run_pushed(runtime, regions, doubtful, values, [_QUARTER, _HALF, _WHOLE])
    wrong = {}
    for name in doubtful:
        span = _Span(values[name], results[name], at_ties[name] | further[name])
        if _is_wrong(span, regions, name):
            wrong[name] = span.moved_by(_HALF).peak
    return wrong


def _is_wrong(span: _Span, regions: Regions, target: str) -> bool:
    """`docs/judge.md` lists these limits."""
    error = difference_of(span.want, span.got)
    if error.is_discrete and error.flips > 2 * span.unsettled_labels():
        return True
    if _ends_in_one_quantizer(regions, target):
        is_broad = span.share_outside(_QUARTER) > 0 and span.share_outside(_TIE) > _SHARE_BEYOND_TIES
        nodes = (regions.baseline.index.nodes[i] for i in regions.nodes(regions.baseline, [target]))
        is_approximated = any(node.op_type in _APPROXIMATED for node in nodes)
        return (is_broad and not is_approximated) or span.share_outside(_WHOLE) > 0

    is_broad = error.l2 > 2 * span.moved_by(_QUARTER).l2 and error.peak > 1.01 * span.moved_by(_HALF).peak
    by_whole_step = span.moved_by(_WHOLE)
    has_new_nan = span.want.dtype.kind == "f" and error.flips > 4 * by_whole_step.flips
    if is_broad or has_new_nan or error.peak > 4 * by_whole_step.peak:
        return True
    if _is_short_and_exact(regions, target):
        allowed_share = max(_SHARE_IN_A_CHAIN, _ELEMENTS_IN_A_CHAIN / span.got.size)
        return span.share_outside(_TIE) > allowed_share and error.l2 > span.moved_by(_TIE).l2 / 2
    return False


def _ends_in_one_quantizer(regions: Regions, target: str) -> bool:
    """Then each element of the result is one rounded value, and can be judged alone."""
    index = regions.baseline.index
    found = quantizers(regions, target)
    if len(found) != 1 or _dequantizer_before(index, found[0]):
        return False
    node = index.nodes[index.producer[target]]
    while node.op_type in MOVING | {"DequantizeLinear"} and node.input[0] in index.producer:
        node = index.nodes[index.producer[node.input[0]]]
    return node.op_type == "QuantizeLinear" and node.output[0] == found[0].output[0]


def _is_short_and_exact(regions: Regions, target: str) -> bool:
    """A few products of quantized operands, which integer kernels compute exactly but for rare ties."""
    index = regions.baseline.index
    found = quantizers(regions, target)
    nodes = [index.nodes[i] for i in regions.nodes(regions.baseline, [target])]
    operands = [name for node in nodes if node.op_type in _PRODUCTS for name in node.input]
    return (
        len(found) <= _LONGEST_EXACT_CHAIN
        and all(node.op_type in _EXACT_IN_INTEGERS for node in nodes)
        and not any(_dequantizer_before(index, node) for node in found)
        and not any(name in index.initializers for name in operands)
    )


def _dequantizer_before(index: Index, quantizer: NodeProto) -> NodeProto | None:
    """The DequantizeLinear right before a quantizer. ONNX Runtime merges the two roundings."""
    if quantizer.input[0] not in index.producer:
        return None
    before = index.nodes[index.producer[quantizer.input[0]]]
    return before if before.op_type == "DequantizeLinear" else None


def _run_pushed(
    runtime: Runtime, regions: Regions, targets: Collection[str], values: Values, pushes: list[float]
) -> dict[str, dict[float, list[Array]]]:
    """For each region and push, the reference's results with that push up and down."""
    pushed_tensors = {node.input[0] for name in targets for node in quantizers(regions, name)}
    model = _with_push(regions.apart(regions.baseline, targets, values), pushed_tensors)
    inputs = feeds(model, values)
    push_of = {}
    for push in pushes:
        for signed in (push, -push):
            push_of[Sample("", {**inputs, _PUSH: np.array(signed, np.float32)})] = push
    outcome = runtime.run_afresh(model, list(push_of))

    found: dict[str, dict[float, list[Array]]] = {name: {push: [] for push in pushes} for name in targets}
    for sample, push in push_of.items():
        outputs = outcome.outputs(sample)
        for name in targets:
            if outputs and outputs[result_name(name)].shape == values[name].shape:
                found[name][push].append(outputs[result_name(name)])
    return found


def _with_push(model: Model, tensors: Collection[str]) -> Model:
    """The quantizers that read one of these tensors get `_PUSH` steps added to their input."""
    constants = walk.constants(model.proto)
    proto = walk.copy(model.proto)
    proto.graph.input.append(helper.make_tensor_value_info(_PUSH, TensorProto.FLOAT, []))
    for number, body in enumerate(list(walk.bodies(proto))):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if node.op_type not in QUANTIZERS or node.input[0] not in tensors:
                continue
            scale = constants.get(node.input[1]) if len(node.input) > 1 else None
            element_type = scale.data_type if scale else TensorProto.FLOAT
            build = Builder(f"{_PUSH}{number}.{position}", 0)
            node.input[0] = _add_push(build, node, _dequantizer_before(model.index, node), element_type)
            walk.insert(body, position, build.nodes)
    return model.derive(proto)


def _add_push(build: Builder, quantizer: NodeProto, dequantizer: NodeProto | None, element_type: int) -> str:
    """The name of the quantizer's input plus `_PUSH` times the largest step."""
    source = quantizer.input[0]
    if quantizer.op_type == "DynamicQuantizeLinear":
        twin = build.add(quantizer.op_type, source)
        build.nodes[-1].output.extend([f"{twin}.scale", f"{twin}.zero"])
        scales = [f"{twin}.scale"]
    else:
        scales = [node.input[1] for node in (quantizer, dequantizer) if node]
    largest = [build.add("ReduceMax", build.add("Cast", scale, to=TensorProto.FLOAT), keepdims=0) for scale in scales]
    distance = build.add("Mul", build.add("Max", *largest), _PUSH)
    return build.add("Add", source, build.add("Cast", distance, to=element_type))
