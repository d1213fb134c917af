"""What LayerNorm and RMSNorm share: finding either by what it computes, and writing it in the usual way.

    y = (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias        LayerNorm
    y = x / sqrt(mean(x * x) + epsilon) * scale + bias                    RMSNorm

A formula is run on a few rows. Three of them give the epsilon, the scale and the bias, and the others test that fit.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from onnx import NodeProto, helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.walk import Array
from ortcheck.patterns import arithmetic, editing, formula
from ortcheck.patterns.formula import STATISTICS, Formula
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.patterns.spelling import respelling

_AFFINE = ("Mul", "Div", "Add", "Sub", "Cast", "Identity")
_FARTHEST_STATISTIC = 10  # nodes before the root
_HUGE, _TINY = 1e6, 1e-4  # rows beside which any epsilon is negligible, and none is
_LARGEST_EPSILON = 2
_TEST_SCALES = (1, 1e-2, 1e-5)
_FITTED_ROWS = 3
_GUESSED_WIDTH = 8
_CLOSE, _EXACT = 1e-2, 1e-6

_found: WeakKeyDictionary[Graph, list[PatternSite]] = WeakKeyDictionary()  # both patterns ask


@dataclass(frozen=True)
class Normalization:
    """What a formula was found to compute."""

    source: str
    is_centred: bool
    rank: int
    axes: tuple[int, ...]
    epsilon: float
    scale: Array
    bias: Array
    """Like `scale`, it has one axis for each of `axes`."""
    is_over_open_axes: bool
    """Whether the size of one of `axes` is not known until the model runs."""
    is_exact: bool
    """False if it only comes close, as with an epsilon outside the root."""


def sites(graph: Graph, *, centred: bool) -> list[PatternSite]:
    """The LayerNorms that are spelt out, or else the RMSNorms. The tail of a LayerNorm is no RMSNorm."""
    if graph not in _found:
        _found[graph] = [site for root in _roots(graph) if (site := _site_at(graph, root))]
    return [site for site in _found[graph] if site.details.is_centred == centred]


def _roots(graph: Graph) -> Iterator[NodeProto]:
    """The nodes that take the root of a statistic."""
    for node in graph.of_type("Sqrt", "Pow", "ReduceL2"):
        if node.op_type == "Pow":
            exponent = graph.value(node.input[1])
            if exponent is None or not np.array_equal(np.abs(exponent).ravel(), [0.5]):
                continue
        earlier = graph.before(node.output[0], arithmetic.OPERATORS, _FARTHEST_STATISTIC)
        if any(other.op_type in STATISTICS for other in earlier):
            yield node


def _site_at(graph: Graph, root: NodeProto) -> PatternSite | None:
    for with_one_result in formula.around(graph, root):
        uncentred = None
        for candidate in with_one_result:
            fit = _fit(candidate)
            if fit and fit.is_centred:
                return _with_affine_tail(candidate, fit, root)
            if fit and uncentred is None:
                uncentred = candidate, fit
        if uncentred:
            return _with_affine_tail(*uncentred, root)
    return None


def _with_affine_tail(core: Formula, fit: Normalization, root: NodeProto) -> PatternSite | None:
    """The site takes in the scale and the bias after it. None if it turns out to be another normalization."""
    graph = core.graph
    whole = core
    while not fit.bias.any() and (step := _affine_step_after(graph, whole.result)):
        longer = replace(whole, nodes=(*whole.nodes, step))
        longer_fit = _fit(longer)
        if longer_fit is None:
            is_per_instance = step.op_type == "Mul" and _is_uniform(fit.scale) and _has_values(longer)
            if is_per_instance:  # its scale runs along another axis
                return None
            break
        whole, fit = longer, longer_fit
    if fit.is_over_open_axes and _is_uniform(fit.scale):  # such as time: it is an instance normalization
        return None
    statistics = [node for node in whole.nodes if node.op_type in STATISTICS]
    is_unit_length = _is_uniform(fit.scale) and abs(fit.scale.flat[0] - 1) > _CLOSE
    if is_unit_length and all(node.op_type != "ReduceMean" for node in statistics):  # it is x / norm(x)
        return None
    return PatternSite(whole.nodes, (*statistics, root), fit)


def _affine_step_after(graph: Graph, name: str) -> NodeProto | None:
    steps = [node for node in graph.readers(name) if node.op_type in _AFFINE and graph.variables(node) == [name]]
    return steps[0] if len(steps) == 1 else None


def _has_values(candidate: Formula) -> bool:
    return all(candidate.graph.value(name) is not None for name in candidate.constants)


def _is_uniform(values: Array) -> bool:
    return bool(np.ptp(values) <= _EXACT * np.abs(values).max())


@dataclass(frozen=True)
class _TrialShape:
    """The shape of a value to try a formula on. A row is what one mean is taken over."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    guessed: tuple[int, ...]
    """The places in `axes` whose size is not known until the model runs."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    def run(self, candidate: Formula, rows: Array) -> Array | None:
        """The formula's result, in rows again."""
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        order = [*others, *self.axes]
        x = rows.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))
        y = candidate(x)
        if y is None or y.shape != x.shape or not np.isfinite(y).all():
            return None
        return y.transpose(order).reshape(rows.shape)


def _layout(candidate: Formula) -> _TrialShape | None:
    """None unless the formula reduces one axis, or the last few, and not the first."""
    graph = candidate.graph
    given_axes = candidate.reduced_axes
    if not given_axes:
        return None
    weights = [
        value.shape for value in map(graph.value, candidate.constants) if value is not None and _is_weight(value)
    ]
    dims = graph.dims(candidate.source)
    if dims is None:
        ranks = [3, *(len(shape) for shape in weights), *(abs(axis) + 1 for axis in given_axes)]
        dims = [None] * max(ranks)
    rank = len(dims)
    axes = tuple(sorted({axis % max(rank, 1) for axis in given_axes}))
    if 0 in axes or (len(axes) > 1 and axes != tuple(range(rank - len(axes), rank))):
        return None

    needs_real_sizes = any(
        node.op_type in ("Reshape", "Expand") and node.input[1] in graph.constants for node in candidate.nodes
    )
    shape = [size if isinstance(size, int) and needs_real_sizes else 2 for size in dims]
    guessed = []
    for place, axis in enumerate(axes):
        of_weights = (sizes[axis - rank] for sizes in weights if len(sizes) >= rank - axis)
        known = [size for size in (dims[axis], *of_weights) if isinstance(size, int) and size > 1]
        if not known and dims[axis] != 1:
            guessed.append(place)
        shape[axis] = known[0] if known else _GUESSED_WIDTH if place in guessed else 1
    width = math.prod(shape[axis] for axis in axes)
    while 0 < math.prod(shape) < (_FITTED_ROWS + len(_TEST_SCALES)) * width:
        shape[0] += 1
    if width < 2 or not 0 < math.prod(shape) <= arithmetic.MAX_ELEMENTS:
        return None
    return _TrialShape(tuple(shape), axes, tuple(guessed))


def _is_weight(value: Array) -> bool:
    return value.dtype.kind == "f" and value.size > 1


def _fit(candidate: Formula) -> Normalization | None:
    """The normalization that a formula computes, if it is one."""
    layout = _layout(candidate)
    if layout is None:
        return None
    width = math.prod(layout.row_shape)
    rows = _rows(math.prod(layout.shape) // width, width)
    got = layout.run(candidate, rows)
    if got is None:
        return None

    # The fitted rows have a mean of 0, so both kinds make the same of them.
    bias = (got[0] + got[1]) / 2
    scale = (got[0] - bias) / (rows[0] / _HUGE)
    shrinking = np.abs(got[2] - bias).sum() / max(np.abs(got[0] - bias).sum(), _TINY**4)
    if not 0 < shrinking < 1 + _EXACT:
        return None
    epsilon = max(_TINY**2 * (1 / shrinking**2 - 1), 0)
    if epsilon > _LARGEST_EPSILON:  # the result grows with the row, so it is not normalized
        return None

    tested = rows[_FITTED_ROWS:]
    for is_centred in (True, False):
        x = tested - tested.mean(1, keepdims=True) if is_centred else tested
        want = x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * scale + bias
        errors = np.abs(got[_FITTED_ROWS:] - want).max(1) / np.abs(scale).max()
        if errors[0] <= _CLOSE:
            bias = np.where(np.abs(bias) < _EXACT**2 * np.abs(scale).max(), 0, bias)
            # A sum, or a correction by n / (n - 1), was fitted to a width that may be another in the model.
            counts = any(node.op_type in ("Shape", "Size", *STATISTICS[1:]) for node in candidate.nodes)
            is_exact = errors.max() <= _EXACT and not (counts and layout.guessed)
            return Normalization(
                source=candidate.source,
                is_centred=is_centred,
                rank=len(layout.shape),
                axes=layout.axes,
                epsilon=epsilon,
                scale=_along_known_axes(scale, layout),
                bias=_along_known_axes(bias, layout),
                is_over_open_axes=bool(layout.guessed),
                is_exact=bool(is_exact),
            )
    return None


def _rows(count: int, width: int) -> Array:
    """Three rows to fit on, none of whose elements is near 0, and then rows of several scales with an offset."""
    unit = np.where(np.arange(width) % 2, 1.0, -1.0)
    unit -= unit.mean()
    unit /= unit.std()
    rows = np.random.default_rng(0).normal(1, 1, (count, width))
    rows[_FITTED_ROWS:] *= np.resize(_TEST_SCALES, count - _FITTED_ROWS)[:, None]
    rows[:_FITTED_ROWS] = np.outer([_HUGE, -_HUGE, _TINY], unit)
    return rows


def _along_known_axes(values: Array, layout: _TrialShape) -> Array:
    index = tuple(slice(1) if place in layout.guessed else slice(None) for place in range(len(layout.axes)))
    return values.reshape(layout.row_shape)[index]


def changes(graph: Graph, site: PatternSite, usual: str) -> Iterator[Change]:
    """Write the site in the usual way, over the last axes."""
    fit: Normalization | None = site.details
    types = (graph.dtype(fit.source), graph.dtype(site.result)) if fit else (None, None)
    if fit is None or types[0] is None or types[1] is None:
        return
    has_casts = any(node.op_type == "Cast" and node.input[0] in graph.model.types for node in site.nodes)
    inner_type = np.result_type(*types, np.float32) if has_casts else types[0]
    write = partial(_write, fit=fit, source_type=types[0], inner_type=inner_type, result_type=types[1])
    change = respelling(graph, site, write, usual, is_exact=fit.is_exact)
    if fit.axes[-1] == fit.rank - 1:
        yield change
        return
    first = walk.label(site.essential[0])
    reason = f"{first} reduces axis {fit.axes[0]} of {fit.rank}, and ONNX Runtime fuses only over the last axes."
    done = f"moved axis {fit.axes[0]} last for the normalization at {first}, and back" if fit.is_exact else None
    yield Change("axis", reason, change.edit, done)


def _write(
    build: Builder,
    fit: Normalization,
    source_type: np.dtype[Any],
    inner_type: np.dtype[Any],
    result_type: np.dtype[Any],
) -> None:
    x = fit.source
    if source_type != inner_type:
        x = build.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(inner_type))
    order = [*(axis for axis in range(fit.rank) if axis not in fit.axes), *fit.axes]
    is_moved = order != sorted(order)
    if is_moved:  # without the fence, an optimizer pushes the Transpose through the formula and undoes it
        x = editing.fence(build, build.add("Transpose", x, perm=order))

    last_axes = list(range(-len(fit.axes), 0))
    if fit.is_centred:
        x = build.add("Sub", x, build.mean(x, last_axes))
    power = build.mean(build.add("Pow", x, build.floats(2, inner_type)), last_axes)
    root = build.add("Sqrt", build.add("Add", power, build.floats(fit.epsilon, inner_type)))
    y = build.add("Mul", build.add("Div", x, root), build.floats(fit.scale, inner_type))
    if fit.is_centred or fit.bias.any():
        y = build.add("Add", y, build.floats(fit.bias, inner_type))

    if is_moved:
        y = build.add("Transpose", y, perm=np.argsort(order).tolist())
    if result_type != inner_type:
        build.add("Cast", y, to=helper.np_dtype_to_tensor_dtype(result_type))
