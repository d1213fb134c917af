"""Judges graph regions that contain quantizers, where a correct rewrite may change a value by a whole step.

The baseline's region runs again with the input of each quantizer pushed, that is shifted, up and down by a fraction of
a quantization step. A correct result lies within the range that those runs span.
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

# The name of the added graph input that holds the push, in steps.
_PUSH = "#push"
# The sizes of the pushes, in quantization steps. The smallest only changes values that are almost exactly on a tie.
_TIE, _QUARTER, _HALF, _WHOLE = 0.01, 0.25, 0.5, 1.0
# After a single quantizer, the share of elements that may differ without being on a tie.
_SHARE_BEYOND_TIES = 0.002
# In a chain of quantizers, one early tie changes many elements at the end. So this share of the elements, or this
# number if it is more, may lie outside the range that ties explain.
_SHARE_IN_A_CHAIN = 0.01
_ELEMENTS_IN_A_CHAIN = 100
# The most quantizers for which that test applies. In a longer chain, ties spread to too many elements.
_LONGEST_EXACT_CHAIN = 4
# The integer kernel of Softmax sums a table of rounded values, so any element may differ by one step.
_APPROXIMATED = frozenset({"Softmax"})
_PRODUCTS = frozenset({"Conv", "Gemm", "MatMul"})
_EXACT_IN_INTEGERS = (MOVING - {"Resize"}) | _PRODUCTS | {"QuantizeLinear", "DequantizeLinear"}


@dataclass(frozen=True)
class _Span:
    """One region's result in the baseline, in the candidate, and in the baseline with each push applied up and down."""

    want: Array
    got: Array
    pushed: dict[float, list[Array]]

    def moved_by(self, push: float) -> Difference:
        """Return how far a push of this size, in the worse direction, moves the baseline's result."""
        return worst(difference_of(self.want, run) for run in self.pushed[push])

    def share_outside(self, push: float) -> float:
        """Return the fraction of the candidate's elements outside the range that a push of this size spans."""
        runs = [self.want, *self.pushed[push]]
        if is_discrete(self.got.dtype):  # labels have no order, so they must equal one of the runs
            return 1 - float(np.mean(np.any([run == self.got for run in runs], axis=0)))
        low, high = np.minimum.reduce(runs), np.maximum.reduce(runs)
        if self.got.dtype.kind == "f" and self.got.dtype != np.float16:
            # Dequantized values also have normal float rounding error.
            slack = MARGIN * np.finfo(self.got.dtype).eps * np.abs(self.want)
            low, high = low - slack, high + slack
        is_between = (low <= self.got) & (self.got <= high)
        are_both_nan = (self.got != self.got) & (low != low)
        return 1 - float(np.mean(is_between | are_both_nan))

    def unsettled_labels(self) -> int:
        """Return the number of elements that a push of up to half a step changes."""
        runs = [*self.pushed[_TIE], *self.pushed[_QUARTER], *self.pushed[_HALF]]
        return int(np.count_nonzero(np.any([run != self.want for run in runs], axis=0)))


def quantizers(regions: Regions, target: str) -> list[NodeProto]:
    """Return the quantizer nodes in the baseline's region of `target` whose input is computed inside that region.

    A quantizer that directly reads an input of the region sees the same values in both graphs, so it is left out.
    """
    index = regions.baseline.index
    nodes = index.contents(regions.nodes(regions.baseline, [target]))
    starts = {*regions.cuts, *index.inputs, *index.constant}
    return [node for node in nodes if node.op_type in QUANTIZERS and node.input[0] not in starts]


def judge(runtime: Runtime, regions: Regions, values: Values, results: Values) -> dict[str, float]:
    """Return the regions whose error quantization does not explain, each with the relative error that it could explain.

    `results` holds the candidate's result of each region, and `values` holds the baseline's tensors.
    """
    at_ties = _run_pushed(runtime, regions, results, values, [_TIE])
    spans = {name: _Span(values[name], results[name], at_ties[name]) for name in results}
    # Most regions differ only at ties, and need no runs with larger pushes.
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
    """Return True if the candidate's result differs by more than rounding at the region's quantizers can explain."""
    error = difference_of(span.want, span.got)
    # The pushes only estimate the rounding, so the limits below allow 2 or 4 times as much. More would hide faults.
    if error.is_discrete and error.flips > 2 * span.unsettled_labels():
        return True
    if _ends_in_one_quantizer(regions, target):
        # Rounding adds half a step to each push. So the result is wrong if an element is over 1.5 steps from the
        # unrounded baseline, or if too many are over 0.51 steps from it and at least one is over 0.75.
        is_broad = span.share_outside(_QUARTER) > 0 and span.share_outside(_TIE) > _SHARE_BEYOND_TIES
        nodes = (regions.baseline.index.nodes[i] for i in regions.nodes(regions.baseline, [target]))
        is_approximated = any(node.op_type in _APPROXIMATED for node in nodes)
        return (is_broad and not is_approximated) or span.share_outside(_WHOLE) > 0

    # With several quantizers, elements cannot be judged one by one, so compare the size of the error instead.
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
    """Return True if the region has a single quantizer, followed only by dequantizing or moving values.

    Each element of the result is then one rounded value, and can be judged by itself.
    """
    index = regions.baseline.index
    found = quantizers(regions, target)
    if len(found) != 1 or _dequantizer_before(index, found[0]):
        return False
    node = index.nodes[index.producer[target]]
    while node.op_type in MOVING | {"DequantizeLinear"} and node.input[0] in index.producer:
        node = index.nodes[index.producer[node.input[0]]]
    return node.op_type == "QuantizeLinear" and node.output[0] == found[0].output[0]


def _is_short_and_exact(regions: Regions, target: str) -> bool:
    """Return True if the region is a short chain of MatMul, Gemm or Conv nodes on quantized operands.

    Integer kernels compute such a chain exactly, except at rare ties.
    """
    index = regions.baseline.index
    found = quantizers(regions, target)
    nodes = [index.nodes[i] for i in regions.nodes(regions.baseline, [target])]
    operands: list[str] = []
    for node in nodes:
        if node.op_type in _PRODUCTS:
            operands.extend(node.input)
    return (
        len(found) <= _LONGEST_EXACT_CHAIN
        and all(node.op_type in _EXACT_IN_INTEGERS for node in nodes)
        and not any(_dequantizer_before(index, node) for node in found)
        and not any(name in index.initializers for name in operands)
    )


def _dequantizer_before(index: Index, quantizer: NodeProto) -> NodeProto | None:
    """Return the DequantizeLinear that directly feeds a quantizer, or None if there is none.

    ONNX Runtime merges the two roundings of such a pair.
    """
    if quantizer.input[0] not in index.producer:
        return None
    before = index.nodes[index.producer[quantizer.input[0]]]
    return before if before.op_type == "DequantizeLinear" else None


def _run_pushed(
    runtime: Runtime, regions: Regions, targets: Collection[str], values: Values, pushes: list[float]
) -> dict[str, dict[float, list[Array]]]:
    """Run the baseline's regions with each push up and down, and return the results by region and then by push.

    A run that fails or changes the result's shape is left out.
    """
    pushed_tensors: set[str] = set()
    for name in targets:
        pushed_tensors.update(node.input[0] for node in quantizers(regions, name))
    model = _with_push(regions.apart(regions.baseline, targets, values), pushed_tensors)
    inputs = feeds(model, values)
    push_of = {}
    for push in pushes:
        for signed in (push, -push):
            push_of[Sample("", {**inputs, _PUSH: np.array(signed, np.float32)})] = push
    outcome = runtime.run_uncached(model, list(push_of))

    found: dict[str, dict[float, list[Array]]] = {name: {push: [] for push in pushes} for name in targets}
    for sample, push in push_of.items():
        outputs = outcome.outputs(sample)
        for name in targets:
            if outputs and outputs[result_name(name)].shape == values[name].shape:
                found[name][push].append(outputs[result_name(name)])
    return found


def _with_push(model: Model, tensors: Collection[str]) -> Model:
    """Return a copy of the model in which each quantizer that reads one of `tensors` has its input shifted.

    The shift, in quantization steps, is the new graph input `_PUSH`.
    """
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
    """Add nodes that shift a quantizer's input by `_PUSH` times the largest scale, and return the result's name."""
    source = quantizer.input[0]
    if quantizer.op_type == "DynamicQuantizeLinear":
        # The scale is computed at run time, so get it from a second copy of the quantizer.
        twin = build.add(quantizer.op_type, source)
        build.nodes[-1].output.extend([f"{twin}.scale", f"{twin}.zero"])
        scales = [f"{twin}.scale"]
    else:
        scales = [node.input[1] for node in (quantizer, dequantizer) if node]
    largest = [build.add("ReduceMax", build.add("Cast", scale, to=TensorProto.FLOAT), keepdims=0) for scale in scales]
    distance = build.add("Mul", build.add("Max", *largest), _PUSH)
    return build.add("Add", source, build.add("Cast", distance, to=element_type))
