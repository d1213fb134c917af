"""Measures how far rounding alone moves a region, by disturbing its inputs and weights in the last bit."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import TensorProto, numpy_helper

from ortcheck.graph import walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.judge.difference import EPS, EPS_16, PLAIN_IF_QUANTIZED, QUANTIZERS, Difference, compare, worst
from ortcheck.judge.regions import Regions, feeds, result_name
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

MARGIN = 64
"""Healthy regions of real models stay under 9 times their noise, and the faintest planted fault is above 460."""
MARGIN_16 = 4
"""With only ten bits of mantissa, 64 times the noise would be 6%."""
_BEFORE_A_FLIP = 16 * EPS  # how far off a healthy value may be when it reaches a comparison or an ArgMax
_FEW_ELEMENTS = 100_000
_LEAST_WEIGHT = 8  # smaller constants may be scales, exponents or sizes


def weigh(
    runtime: Runtime, regions: Regions, errors: Mapping[str, Difference], values: Values, *, all_halves: bool
) -> dict[str, tuple[float, bool]]:
    """For each region: the relative error that rounding explains, and whether its error is a fault."""
    halves = {name for name in errors if all_halves or _rounds_to_half(regions, name, values)}
    plain = [name for name in errors if name not in halves]
    coarse = [name for name in errors if name in halves and errors[name].size > MARGIN_16 * EPS_16]
    moved = _measure(runtime, regions, plain, values, EPS) | _measure(runtime, regions, coarse, values, EPS_16)
    flipped = [name for name in plain if errors[name].flips]
    flipping = moved | _measure(runtime, regions, flipped, values, _BEFORE_A_FLIP)
    absorbed = _absorbed_halves(runtime, regions, plain, values) if plain else {}
    found = {}
    for name, error in errors.items():
        margin, floor = (MARGIN_16, EPS_16) if name in halves else (MARGIN, EPS)
        least, noise = max(margin * floor, MARGIN_16 * absorbed.get(name, 0)), moved.get(name, Difference())
        is_wrong = error.l2 > max(least, margin * noise.l2) or error.peak > max(least, margin * noise.peak)
        if error.flips:
            is_discrete = isinstance(values[name], np.ndarray) and values[name].dtype.kind != "f"
            is_wrong = error.flips > 4 * flipping[name].flips or (is_wrong and not is_discrete)
        found[name] = max(noise.peak, floor), is_wrong
    return found


def has_halves(model: Model) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in walk.all_tensors(model.proto))


def casts_constants_to_half(model: Model) -> bool:
    """Unoptimized, ONNX Runtime skips such a cast, and constant folding then carries it out."""
    index = model.index
    casts = (node for node in index.nodes if node.op_type == "Cast" and node.input[0] in index.constant)
    return any(walk.attribute(node, "to") == TensorProto.FLOAT16 for node in casts)


def least_for(model: Model) -> float:
    """The relative error at a model's outputs that is never held against it where its regions cannot be judged."""
    if model.operators & QUANTIZERS:
        return PLAIN_IF_QUANTIZED
    return MARGIN_16 * EPS_16 if has_halves(model) or casts_constants_to_half(model) else MARGIN * EPS


def jitter(value: Array, random: np.random.Generator, step: float = EPS) -> Array:
    """Whole numbers stay: they may be sizes, masks or ties."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return value
    step = max(float(np.finfo(value.dtype).eps), step)
    factor = np.where(random.integers(0, 2, value.shape, bool), 1 + step, 1 - step).astype(value.dtype)
    with np.errstate(all="ignore"):
        return np.where(value == np.rint(value), value, value * factor)


def jitter_constants(model: Model, chosen: Callable[[TensorProto], bool]) -> Model:
    proto, random = walk.copy(model.proto), np.random.default_rng(0)
    for tensor in filter(chosen, walk.all_tensors(proto)):
        tensor.CopyFrom(numpy_helper.from_array(jitter(weights.array(tensor, model.folder), random), tensor.name))
    if any(map(weights.is_external, model.proto.graph.initializer)):
        weights.set_large_aside(proto, model.folder)
    return model.derive(walk.copy(proto))


def is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE) and math.prod(tensor.dims) >= _LEAST_WEIGHT


def _measure(
    runtime: Runtime, regions: Regions, targets: Collection[str], values: Values, step: float
) -> dict[str, Difference]:
    """The worst of a few draws. More for small tensors, where one draw can cancel by luck."""
    if not targets:
        return {}
    model = jitter_constants(regions.apart(regions.reference, targets, values), is_weight)
    random = np.random.default_rng(0)
    exact = feeds(model, values)
    count = 8 if sum(np.size(value) for value in exact.values()) < _FEW_ELEMENTS else 2
    draws = [Sample("", {name: jitter(value, random, step) for name, value in exact.items()}) for _ in range(count)]
    return _deviations(runtime, model, draws, targets, values)


def _absorbed_halves(runtime: Runtime, regions: Regions, targets: Collection[str], values: Values) -> dict[str, float]:
    """How far each region moves with the last bit of the float16 constants that the optimizer folded into others."""
    reference = regions.apart(regions.reference, targets, values)
    if not has_halves(reference):
        return {}
    optimized = regions.apart(regions.optimized, targets, values)
    kept = {_fingerprint(tensor, optimized) for tensor in walk.all_tensors(optimized.proto)}
    model = jitter_constants(
        reference,
        lambda tensor: tensor.data_type == TensorProto.FLOAT16 and _fingerprint(tensor, reference) not in kept,
    )
    found = _deviations(runtime, model, [Sample("", feeds(model, values))], targets, values)
    return {name: min(max(difference.l2, difference.peak), EPS_16) for name, difference in found.items()}


def _rounds_to_half(regions: Regions, target: str, values: Values) -> bool:
    """Whether either form of the region holds a computed tensor in float16."""
    for side in (regions.reference, regions.optimized):
        ends = [target, *regions.sources(side, [target])]
        if any(getattr(values.get(name), "dtype", None) == np.float16 for name in ends):
            return True
        for node in side.index.contents(regions.nodes(side, [target])):
            is_cast = node.op_type == "Cast" and walk.attribute(node, "to") == TensorProto.FLOAT16
            if is_cast and node.output[0] not in side.index.constant:
                return True
    return False


def _fingerprint(tensor: TensorProto, model: Model) -> float:
    """The same after a cast, a transposition or padding with zeros."""
    if tensor.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        return 0
    return float(np.float32(np.abs(weights.array(tensor, model.folder)).sum(dtype=np.float64)))


def _deviations(
    runtime: Runtime, model: Model, draws: list[Sample], targets: Collection[str], values: Values
) -> dict[str, Difference]:
    outcome = runtime.run_afresh(model, draws)
    results = [outputs for draw in draws if (outputs := outcome.outputs(draw))]
    return {
        name: worst(compare(values[name], outputs.get(result_name(name))) for outputs in results) for name in targets
    }
