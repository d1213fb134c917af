"""Measures the largest and the smallest magnitude of every float tensor, in subgraphs too.

Nodes that are added to the model do the measuring, so that two numbers leave the runtime for each tensor, and not the
tensor. A graph gathers its own in one vector, and a node with subgraphs passes theirs on as one more output.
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
_MAX_ELEMENTS = 1 << 16  # of a constant whose smallest value is looked for; a weight matrix always has a tiny one
_TINY = 1e-37
_MASKING = 1e30  # from here on a value stands for infinity


@dataclass(frozen=True)
class Range:
    """The magnitudes in one tensor, over all samples. Zeros do not count."""

    peak: float
    least: float

    @property
    def is_mask(self) -> bool:
        """Whether its peak is meant as an infinity."""
        return self.peak >= _MASKING


def measure(network: Network, wide: Model, runtime: Runtime, samples: Sequence[Sample]) -> dict[str, Range]:
    """For each tensor that is not all zero. `wide` is the network with all its nodes in float32."""
    proto = walk.copy(wide.proto)
    vector, names = _Gauge(network, walk.opset(proto)).add_to(proto.graph)
    proto.graph.ClearField("output")
    proto.graph.output.append(ValueInfoProto(name=vector))
    outcome = runtime.run_afresh(wide.derive(proto), samples)
    runs = [outputs[vector] for outputs in outcome.successes()]
    if not runs:
        failure = outcome.result(samples[0])
        raise UncheckedError(f"the sizes of its tensors could not be measured ({getattr(failure, 'summary', '')}).")

    ranges = _of_constants(network)
    _, *pairs = np.fmax.reduce(runs).reshape(-1, 2).tolist()
    for name, (peak, inverse_of_least) in zip(names, pairs, strict=True):
        if peak > 0:
            ranges[name] = Range(peak, 1 / inverse_of_least if inverse_of_least > 0 else peak)
    return ranges


def _of_constants(network: Network) -> dict[str, Range]:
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
class _Gauge:
    """Adds the measuring nodes. For each tensor they give its peak, and the inverse of its least magnitude.

    So both are maxima, and zeros can stand for a branch that was not taken. A vector starts with a pair of zeros.
    """

    network: Network
    opset: int

    def add_to(self, graph: GraphProto) -> tuple[str, list[str]]:
        """Returns the name of the graph's vector, and the tensors that it has a pair for."""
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
        parts = [part for name in names for part in _pair(build, tensors[name])]
        vector = build.add("Concat", build.floats([0, 0], _FLOAT), *parts, *inner_parts, axis=0)
        graph.node.extend(build.nodes)
        return vector, [*names, *inner_names]

    def _from_branches(self, node: NodeProto) -> tuple[str, list[str]]:
        """Each branch gives its own pairs, and zeros for those of the other."""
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
        return node.output[-1], [name for _, names in measured for name in ("", *names)]

    def _from_body(self, build: Builder, node: NodeProto) -> tuple[str, list[str]]:
        """The vectors of all trips are stacked as a scan output, of which there may be none."""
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


def _pair(build: Builder, tensor: str) -> tuple[str, str]:
    """Written with the oldest operators, so that it serves at any opset."""
    zero = build.floats([0], _FLOAT)
    flat = build.add("Reshape", build.add("Cast", tensor, to=SINGLE), build.ints([-1]))
    magnitudes = build.add("Abs", build.add("Concat", flat, zero, axis=0))  # the tensor may be empty
    is_not_zero = build.add("Cast", build.add("Greater", magnitudes, zero), to=SINGLE)
    inverses = build.add("Div", is_not_zero, build.add("Add", magnitudes, build.floats(_TINY, _FLOAT)))
    return build.add("ReduceMax", magnitudes), build.add("ReduceMax", inverses)
