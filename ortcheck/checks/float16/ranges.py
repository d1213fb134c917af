"""Measures the largest and the smallest magnitude of every float tensor, including those in subgraphs.

Nodes added to the model do the measuring, so that the runtime returns two numbers for each tensor instead of the whole
tensor. Each graph concatenates its numbers into one vector. An If, Loop or Scan node passes on the vectors of its
subgraphs as an extra output.
"""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from ortcheck.checks.float16 import mixing
from ortcheck.checks.float16.network import SINGLE, Network
from ortcheck.errors import UncheckedError
from ortcheck.graph import walk, weights
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample

_FLOAT = np.dtype(np.float32)
# The smallest value is looked for only in constants up to this size. A large weight matrix always has a tiny one.
_MAX_ELEMENTS = 1 << 16
_MAX_CONCAT_INPUTS = 100  # a node's run time in ONNX Runtime grows with the square of its number of inputs
_TINY = 1e-37  # added to a divisor to avoid 0/0; its inverse still fits into float32
_MASKING = 1e30  # masks use values near the float32 limit in place of infinity


@dataclass(frozen=True)
class Range:
    """The largest (`peak`) and smallest (`least`) nonzero absolute value in one tensor, over all samples."""

    peak: float
    least: float

    @property
    def is_mask(self) -> bool:
        """True if the tensor's largest value is so large that it stands for infinity, as in an attention mask."""
        return self.peak >= _MASKING


def measure(network: Network, wide: Model, runtime: Runtime, samples: Sequence[Sample]) -> dict[str, Range]:
    """Run the model on `samples`, and return the range of each float tensor that is not all zero.

    `wide` is the network's model with every node in float32. Raise `UncheckedError` if no sample runs.
    """
    proto = walk.copy(wide.proto)
    vector, names = _RangeProbe(network, walk.opset(proto)).add_to(proto.graph)
    proto.graph.ClearField("output")
    proto.graph.output.append(ValueInfoProto(name=vector))
    outcome = runtime.run_uncached(wide.derive(proto), samples)
    runs = [outputs[vector] for outputs in outcome.successes()]
    if not runs:
        failure = outcome.result(samples[0])
        raise UncheckedError(f"the tensors' value ranges could not be measured ({getattr(failure, 'summary', '')}).")

    ranges = _of_constants(network)
    # Take the maximum over the samples, ignoring NaN, and drop the leading pair of zeros.
    _, *pairs = np.fmax.reduce(runs).reshape(-1, 2).tolist()
    for name, (peak, inverse_of_least) in zip(names, pairs, strict=True):
        if peak > 0:
            ranges[name] = Range(peak, 1 / inverse_of_least if inverse_of_least > 0 else peak)
    return ranges


def _of_constants(network: Network) -> dict[str, Range]:
    """Return the range of each float constant that is not empty or all zero."""
    ranges = {}
    for name, tensor in network.constants.items():
        if not network.type_of(name) or not math.prod(tensor.dims):
            continue
        values = weights.array(tensor, network.model.folder)
        peak = max(float(values.max()), -float(values.min()))
        if peak > 0:
            least = float(np.abs(values[values != 0]).min()) if values.size <= _MAX_ELEMENTS else peak
            ranges[name] = Range(peak, least)
    return ranges


@dataclass(frozen=True)
class _RangeProbe:
    """A builder of the nodes that compute two numbers for each tensor: max(|x|), and max(1/|x|) over nonzero x.

    Both numbers are maxima, so zeros can stand for a branch that was not taken or a loop that did not run. Each graph's
    vector starts with a pair of zeros, so that it is never empty.
    """

    network: Network
    opset: int

    def add_to(self, graph: GraphProto) -> tuple[str, list[str]]:
        """Add the measuring nodes to `graph` and its subgraphs.

        Return the name of the graph's vector, and the tensor name for each of its pairs after the leading zeros. An
        empty name marks the leading zeros of a subgraph's vector.
        """
        build = Builder(f"#range/{uuid.uuid4().hex}", self.opset)
        tensors: dict[str, str] = {}
        for tensor in (*(value.name for value in graph.input), *walk.outputs_of(graph.node)):
            name = mixing.original_name(tensor)
            if self.network.type_of(name) and name not in self.network.constants:
                tensors.setdefault(name, tensor)

        inner_names = []
        inner_parts = []
        for node in graph.node:
            if node.op_type in ("If", "Loop", "Scan"):
                vector, measured = self._from_branches(node) if node.op_type == "If" else self._from_body(build, node)
                inner_parts.append(vector)
                inner_names += measured
        names = list(reversed(tensors))  # so that each tensor is freed early; `probes.freeing_order` says why
        parts: list[str] = []
        # The constants are shared, because ONNX Runtime's load time grows with the square of their number.
        constants = build.floats([0], _FLOAT), build.floats(_TINY, _FLOAT), build.ints([-1])
        for name in names:
            parts.extend(_pair(build, tensors[name], *constants))
        starts = range(0, len(parts), _MAX_CONCAT_INPUTS)
        groups = [build.add("Concat", *parts[start : start + _MAX_CONCAT_INPUTS], axis=0) for start in starts]
        vector = build.add("Concat", build.floats([0, 0], _FLOAT), *groups, *inner_parts, axis=0)
        graph.node.extend(build.nodes)
        return vector, [*names, *inner_names]

    def _from_branches(self, node: NodeProto) -> tuple[str, list[str]]:
        """Measure both branches of an If node. Return its extra output, and the tensor name for each pair in it.

        The branches' outputs must have one layout, so each branch fills in zeros for the tensors of the other.
        """
        branches = list(walk.subgraphs(node))
        measured = [self.add_to(branch) for branch in branches]
        for branch, (own, _) in zip(branches, measured, strict=True):
            build = Builder(f"{own}/both", self.opset)
            parts = []
            for vector, names in measured:
                parts.append(own if vector == own else build.floats(np.zeros(2 + 2 * len(names)), _FLOAT))
            branch.output.append(helper.make_tensor_value_info(build.add("Concat", *parts, axis=0), SINGLE, None))
            branch.node.extend(build.nodes)
        node.output.append(f"{own}/taken")
        all_names = []
        for _, names in measured:
            all_names += ["", *names]
        return node.output[-1], all_names

    def _from_body(self, build: Builder, node: NodeProto) -> tuple[str, list[str]]:
        """Measure the body of a Loop or Scan. Return the maxima over all iterations, and each pair's tensor name.

        The vectors of the iterations are stacked as a scan output. A row of zeros is added, in case there are none.
        """
        (body,) = walk.subgraphs(node)
        vector, names = self.add_to(body)
        length = 2 + 2 * len(names)
        body.output.append(helper.make_tensor_value_info(vector, SINGLE, [length]))
        node.output.append(f"{vector}/trips")
        for attribute in node.attribute:
            if attribute.name in ("scan_output_axes", "scan_output_directions"):
                attribute.ints.append(0)

        flat = build.add("Reshape", node.output[-1], build.ints([-1]))
        padded = build.add("Concat", flat, build.floats(np.zeros(length), _FLOAT), axis=0)
        rows = build.add("Reshape", padded, build.ints([-1, length]))
        return build.add("Reshape", build.reduce("ReduceMax", rows, [0]), build.ints([-1])), ["", *names]


def _pair(build: Builder, tensor: str, zero: str, tiny: str, flat_shape: str) -> tuple[str, str]:
    """Add nodes that compute a tensor's max(|x|) and max(1/|x|) over nonzero x, and return their two outputs.

    Only the oldest operators are used, so that the nodes are valid at any opset.
    """
    flat = build.add("Reshape", build.add("Cast", tensor, to=SINGLE), flat_shape)
    magnitudes = build.add("Abs", build.add("Concat", flat, zero, axis=0))  # the tensor may be empty
    is_not_zero = build.add("Cast", build.add("Greater", magnitudes, zero), to=SINGLE)
    inverses = build.add("Div", is_not_zero, build.add("Add", magnitudes, tiny))
    return build.add("ReduceMax", magnitudes), build.add("ReduceMax", inverses)
