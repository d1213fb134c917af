"""Judges MatMulNBits nodes whose `accuracy_level` allows the kernel to round its input, down to 8 bits.

Whether a kernel does so, and over which blocks, depends on the machine. So two correct results can be far apart, and
each is compared with the full-precision result instead.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ortcheck.compare.metrics.difference import difference_of
from ortcheck.compare.rounding.noise import HALF
from ortcheck.graph import float16_limits, walk
from ortcheck.graph.build import Builder
from ortcheck.graph.model import Model, may_round_its_input
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_STEPS = 127  # of a signed byte, on each side of zero


def explained(runtime: Runtime, model: Model, inputs: Values, got: Values) -> set[str]:
    """Return the outputs in `got` whose error is no more than rounding the inputs of MatMulNBits can cause."""
    sample = Sample("", inputs)
    exact = runtime.run_uncached(model.without_activation_rounding, [sample]).outputs(sample)
    coarsest = runtime.run_uncached(_with_coarsest_rounding(model), [sample]).outputs(sample)
    if exact is None or coarsest is None:
        return set()
    found = set()
    for name, value in got.items():
        error, allowed = difference_of(exact[name], value), difference_of(exact[name], coarsest[name])
        l2_limit, peak_limit = (HALF.floor + HALF.margin * size for size in (allowed.l2, allowed.peak))
        if error.l2 <= l2_limit and error.size <= peak_limit:
            found.add(name)
    return found


def _with_coarsest_rounding(model: Model) -> Model:
    """Return a copy in which extra nodes round each such input with one scale for a whole row, as Arm's kernels do."""
    proto = walk.copy(model.proto)
    # Edit inner graphs first: inserting a node may copy the others, together with their subgraphs.
    for body in reversed(list(walk.bodies(proto))):
        for position in reversed(range(len(body.node))):
            node = body.node[position]
            if may_round_its_input(node):
                source, scales = node.input[0], node.input[2]
                dtype = helper.tensor_dtype_to_np_dtype(model.scopes.element_type(scales) or TensorProto.FLOAT)
                build = Builder(f"{node.output[0]}#rounded", walk.opset(proto))
                node.input[0] = _rounded_by_row(build, source, dtype)
                walk.insert(body, position, build.nodes)
    return model.derive(proto).without_activation_rounding


def _rounded_by_row(build: Builder, source: str, dtype: np.dtype[Any]) -> str:
    """Add nodes that round each row of `source` to 8 bits, and return the name of their result."""
    largest = build.reduce("ReduceMax", build.add("Abs", source), [-1])
    step = build.add("Div", largest, build.floats(_STEPS, dtype))
    step = build.add("Add", step, build.floats(float16_limits.SMALLEST, dtype))  # a row may be all zeros
    return build.add("Mul", build.add("Round", build.add("Div", source, step)), step)
