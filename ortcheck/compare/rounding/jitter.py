"""Perturbs the last bits of a model's inputs and weights, to imitate rounding errors."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, numpy_helper

from ortcheck.graph import walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.runtime.trial import Sample, Values

# The fewest elements for a tensor to count as data. Smaller tensors may be scales, exponents or sizes.
_MIN_DATA = 8
# Operators for which a whole number must stay exact, since it may be a size, a label, a tie or an exponent.
_NEED_WHOLE_NUMBERS = frozenset(
    """ArgMax ArgMin Cast CastLike Ceil Equal Floor Greater GreaterOrEqual Hardmax If Less LessOrEqual Loop Mod NonZero
    OneHot Pow Range Resize Round Scan Sign TopK Unique Upsample""".split()
)


def jittered_samples(model: Model, inputs: Values, step: float, count: int) -> list[Sample]:
    """Return `count` copies of the inputs, with each float moved up or down at random by about the fraction `step`.

    A negative `step` gives the same random draws in the opposite direction. Whole numbers are left unchanged in tiny
    tensors and before operators that need them exact.
    """
    index = model.index
    sensitive: list[str] = []
    for i in index.working:
        if _needs_whole_numbers(model, i):
            sensitive.extend(index.reads[i])
    upstream = set(sensitive)
    for i in index.ancestors(sensitive):
        upstream.update(index.reads[i])

    random = np.random.default_rng(0)
    samples = []
    for draw in range(count):
        size = step * (1 - draw / (4 * count))  # with one size alone, an element would only ever take two values
        values = {}
        for name, value in inputs.items():
            is_plain_data = name not in upstream and isinstance(value, np.ndarray) and value.size >= _MIN_DATA
            values[name] = _jittered(value, random, size, moves_whole_numbers=is_plain_data)
        samples.append(Sample("", values))
    return samples


def with_jittered_constants(model: Model, is_chosen: Callable[[TensorProto], bool], step: float) -> Model:
    """Return a copy of the model with the chosen constants, except whole numbers, moved by the fraction `step`."""
    proto = walk.copy(model.proto)
    random = np.random.default_rng(0)
    for tensor in filter(is_chosen, walk.all_tensors(proto)):
        jittered = _jittered(weights.array(tensor, model.folder), random, step, moves_whole_numbers=False)
        tensor.CopyFrom(numpy_helper.from_array(jittered, tensor.name))
    if any(map(weights.is_external, model.proto.graph.initializer)):
        weights.set_large_aside(proto, model.folder)
    return model.derive(walk.copy(proto))


def is_weight(tensor: TensorProto) -> bool:
    """Return True if a constant is float32 or float64, and large enough to be data and not, say, a scale."""
    return tensor.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE) and math.prod(tensor.dims) >= _MIN_DATA


def _needs_whole_numbers(model: Model, position: int) -> bool:
    """Return True if the node at `position` may behave very differently when a whole-number input is perturbed."""
    node = model.index.nodes[position]
    if node.op_type == "Pow":
        return node.input[1] not in model.index.constant
    return node.op_type in _NEED_WHOLE_NUMBERS


def _jittered(value: Array, random: np.random.Generator, step: float, *, moves_whole_numbers: bool) -> Array:
    """Multiply each element of a float tensor by `1 + step` or `1 - step` at random. Return other values unchanged.

    The step is raised to the machine epsilon of the tensor's type if it is smaller.
    """
    if not isinstance(value, np.ndarray) or not np.issubdtype(value.dtype, np.floating):
        return value
    step = math.copysign(max(float(np.finfo(value.dtype).eps), abs(step)), step)
    factor = np.where(random.integers(0, 2, value.shape, bool), 1 + step, 1 - step).astype(value.dtype)
    with np.errstate(all="ignore"):
        moved = value * factor
        # Masks use the largest finite float, which must not overflow. It is a whole number, so both cases keep it.
        stays = np.isinf(moved) if moves_whole_numbers else value == np.rint(value)
    return np.where(stays, value, moved)
