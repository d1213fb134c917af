"""Judges MatMulNBits nodes whose `accuracy_level` allows the kernel to round its input, down to 8 bits.

Whether a kernel does so, and over which blocks, depends on the machine. So two correct results can be far apart, and
each is compared with the full-precision result instead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortcheck.compare.metrics.difference import GROSS, compare_outputs, difference_of
from ortcheck.compare.rounding.noise import HALF
from ortcheck.graph import float16_limits, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model, may_round_its_input
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample

_STEPS = 127  # of a signed byte, on each side of zero
_NEVER_ROUNDING = 0.9  # a relative L2 error; an output of only zeros has 1
_FLOAT_OPERANDS = (0, 2, 5)  # the input, the scales and the bias; zero points may be floats or packed integers


@dataclass(frozen=True)
class RoundingLimit:
    """The error that rounding the inputs of a model's MatMulNBits nodes can cause on some samples."""

    runtime: Runtime
    model: Model
    samples: Sequence[Sample]

    def explains(self, sample: Sample, name: str, value: Any) -> bool:
        """Return True if `value` is as close to the full-precision output `name` as rounding allows.

        Use this for single layers. After many layers, the max error says too little.
        """
        exact, coarsest = self._exact.outputs(sample), self._coarsest.outputs(sample)
        if exact is None or coarsest is None:
            return False
        error, allowed = difference_of(exact[name], value), difference_of(exact[name], coarsest[name])
        return error.l2 <= _limit(allowed.l2) and error.size <= _limit(allowed.peak)

    def far_exceeded_on(self, outcome: Outcome) -> Sample | None:
        """Return the sample on which a run of the whole model is grossly wrong, or None if rounding can explain it."""
        errors = self._errors(outcome)
        worst = max(errors, key=errors.__getitem__, default=None)
        if worst is None or errors[worst] <= GROSS:
            return None
        # The worst of all samples is steadier than one, on which rounding may happen to do little.
        allowed = max(self._errors(self._coarsest).values(), default=math.inf)
        return worst if errors[worst] > min(_limit(allowed), _NEVER_ROUNDING) else None

    def _errors(self, outcome: Outcome) -> dict[Sample, float]:
        """Return the largest relative L2 error of any float output, for each sample that ran in both precisions."""
        errors = {}
        for sample in outcome.accepted(self._exact.accepted(self.samples)):
            differences = compare_outputs(self._exact.outputs(sample) or {}, outcome.outputs(sample) or {}).values()
            floats = [one for one in differences if not (one.structural or one.is_discrete or one.is_integer)]
            errors[sample] = max((one.l2 for one in floats), default=0)
        return errors

    @cached_property
    def _exact(self) -> Outcome:
        return self.runtime.run_uncached(in_float32(self.model), self.samples)

    @cached_property
    def _coarsest(self) -> Outcome:
        return self.runtime.run_uncached(_with_coarsest_rounding(self.model), self.samples)


def _limit(error_of_rounding: float) -> float:
    return HALF.floor + HALF.margin * error_of_rounding


def in_float32(model: Model) -> Model:
    """Return a copy in which each MatMulNBits that may round its input computes in float32.

    Removing the `accuracy_level` is not enough, because a float16 node then sums in float16 on Arm.
    """

    def widen(build: Builder, node: NodeProto) -> list[NodeProto]:
        if float_type(model, node) != np.float16:
            return []
        for slot, name in enumerate(node.input):
            if name and (slot in _FLOAT_OPERANDS or model.scopes.element_type(name) == TensorProto.FLOAT16):
                node.input[slot] = build.add("Cast", name, to=TensorProto.FLOAT)
        result, node.output[0] = node.output[0], f"{build.prefix}/float32"
        return [helper.make_node("Cast", node.output, [result], f"{build.prefix}/float16", to=TensorProto.FLOAT16)]

    return _edited(model, widen)


def _with_coarsest_rounding(model: Model) -> Model:
    """Return a copy in which extra nodes round each such input with one scale for a whole row, as Arm's kernels do."""

    def round_input(build: Builder, node: NodeProto) -> list[NodeProto]:
        source, dtype = node.input[0], float_type(model, node)
        largest = build.reduce("ReduceMax", build.add("Abs", source), [-1])
        step = build.add("Div", largest, build.floats(_STEPS, dtype))
        step = build.add("Add", step, build.floats(float16_limits.SMALLEST, dtype))  # a row may be all zeros
        node.input[0] = build.add("Mul", build.add("Round", build.add("Div", source, step)), step)
        return []

    return _edited(model, round_input)


def _edited(model: Model, edit: Callable[[Builder, NodeProto], list[NodeProto]]) -> Model:
    """Return a copy without any `accuracy_level`, after calling `edit` on each node that had one.

    `edit` adds the nodes that come before it to the builder, and returns those that come after it.
    """
    proto = walk.copy(model.inlined.proto)
    # Edit inner graphs first: inserting a node may copy the others, together with their subgraphs.
    for body in reversed(list(walk.bodies(proto))):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if may_round_its_input(node):
                build = Builder(f"{node.output[0]}#rounding", walk.opset(proto))
                walk.insert(body, position + 1, edit(build, node))
                walk.insert(body, position, build.nodes)
    return replace(model, proto=proto, source=None).without_activation_rounding


def float_type(model: Model, node: NodeProto) -> np.dtype[Any]:
    """Return the type that a MatMulNBits computes in. Its scales have that type, and are usually stored."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(model.scopes.element_type(node.input[2]) or TensorProto.FLOAT))
