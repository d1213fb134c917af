"""Finds and rewrites LayerNorm and RMSNorm sites, for the two patterns of those names.

    y = (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias        LayerNorm
    y = x / sqrt(mean(x * x) + epsilon) * scale + bias                    RMSNorm

A site is recognized by what it computes. The candidate nodes are evaluated in numpy on a few rows, where a row is the
set of elements that one mean is taken over. Three rows determine epsilon, scale and bias. The other rows test whether
one of the equations above, with those parameters, reproduces the results.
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
from ortcheck.patterns.formula import MEANS, STATISTICS, SUMS, Formula
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite
from ortcheck.patterns.spelling import rewrite_to_fusable_form

_AFFINE = ("Mul", "Div", "Add", "Sub", "Cast", "Identity")
_MAX_REDUCTION_DISTANCE = 10  # how many nodes upstream of a square root to search for a reduction
# The magnitudes of the rows that the parameters are fitted on. Any epsilon is negligible for a huge row, whereas even
# a small epsilon changes the result for a tiny row.
_HUGE, _TINY = 1e6, 1e-4
_MAX_EPSILON = 2  # a larger fitted epsilon means that the result grows with the input, which is no normalization
_TEST_SCALES = (1, 1e-2, 1e-5)  # the magnitudes of the test rows; the small ones reveal a misplaced epsilon
_FITTED_ROWS = 3
_GUESSED_WIDTH = 8  # the size to test with, for a reduced axis that is dynamic
# Errors relative to the largest scale. A close match counts as a site, but only an exact match is rewritten in a fix.
_CLOSE, _EXACT = 1e-2, 1e-6

# The LayerNorm and RMSNorm patterns share one search of each graph.
_sites_by_graph: WeakKeyDictionary[Graph, list[PatternSite]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Normalization:
    """The parameters of the LayerNorm or RMSNorm that a group of nodes was found to compute."""

    source: str
    is_centred: bool
    """True for LayerNorm, which subtracts the mean, and False for RMSNorm."""
    rank: int
    axes: tuple[int, ...]
    epsilon: float
    scale: Array
    bias: Array
    """The additive term. Like `scale`, it has one dimension for each entry of `axes`."""
    has_dynamic_axis: bool
    """Whether the size of one of `axes` is not known until the model runs."""
    is_exact: bool
    """False if the nodes only approximate the equation, for example by adding epsilon outside the square root."""


def sites(graph: Graph, *, centred: bool) -> list[PatternSite]:
    """Return the LayerNorm sites if `centred` is true, and otherwise the RMSNorm sites.

    Only sites written with basic operators are returned, not fused operators. The part of a LayerNorm that follows the
    subtraction of the mean does not count as an RMSNorm.
    """
    if graph not in _sites_by_graph:
        found = []
        for root in _square_roots(graph):
            if site := _site_at(graph, root):
                found.append(site)
        _sites_by_graph[graph] = found
    return [site for site in _sites_by_graph[graph] if site.details.is_centred == centred]


def _square_roots(graph: Graph) -> Iterator[NodeProto]:
    """Yield the nodes that take the square root, or its reciprocal, of a value computed by a reduction."""
    for node in graph.of_type("Sqrt", "Pow", "ReduceL2"):
        if node.op_type == "Pow":
            exponent = graph.value(node.input[1])
            if exponent is None or not np.array_equal(np.abs(exponent).ravel(), [0.5]):
                continue
        earlier = graph.before(node.output[0], arithmetic.OPERATORS, _MAX_REDUCTION_DISTANCE)
        if any(other.op_type in STATISTICS for other in earlier):
            yield node


def _site_at(graph: Graph, root: NodeProto) -> PatternSite | None:
    """Return the normalization site that contains the square root node `root`, or None if there is none.

    LayerNorm is preferred, because the last nodes of a LayerNorm also match RMSNorm.
    """
    for candidates in formula.around(graph, root):
        uncentred = None
        for candidate in candidates:
            fit = _fit(candidate)
            if fit and fit.is_centred:
                return _with_affine_tail(candidate, fit, root)
            if fit and uncentred is None:
                uncentred = candidate, fit
        if uncentred:
            return _with_affine_tail(*uncentred, root)
    return None


def _with_affine_tail(core: Formula, fit: Normalization, root: NodeProto) -> PatternSite | None:
    """Build the site from the formula `core` plus the nodes after it that apply a constant scale and bias.

    Return None if the nodes turn out to compute an instance normalization or an L2 normalization.
    """
    graph = core.graph
    whole = core
    while not fit.bias.any() and (step := _affine_node_after(graph, whole.result)):
        longer = replace(whole, nodes=(*whole.nodes, step))
        longer_fit = _fit(longer)
        if longer_fit is None:
            is_per_instance = step.op_type == "Mul" and _is_uniform(fit.scale) and _has_values(longer)
            if is_per_instance:  # the scale varies along an axis that is not normalized
                return None
            break
        whole, fit = longer, longer_fit
    if fit.has_dynamic_axis and _is_uniform(fit.scale):  # an instance normalization, over time for example
        return None
    statistics = [node for node in whole.nodes if node.op_type in STATISTICS]
    is_unit_length = _is_uniform(fit.scale) and abs(fit.scale.flat[0] - 1) > _CLOSE
    if is_unit_length and all(node.op_type not in MEANS for node in statistics):  # an L2 norm: x / norm(x)
        return None
    return PatternSite(whole.nodes, (*statistics, root), fit)


def _affine_node_after(graph: Graph, name: str) -> NodeProto | None:
    """Return the only reader of the tensor `name` that scales, shifts, casts or copies it using constants alone.

    Return None if there is no such reader, or more than one.
    """
    steps = [node for node in graph.readers(name) if node.op_type in _AFFINE and graph.variables(node) == [name]]
    return steps[0] if len(steps) == 1 else None


def _has_values(candidate: Formula) -> bool:
    """Return True if the values of all the formula's constants are available."""
    return all(candidate.graph.value(name) is not None for name in candidate.constants)


def _is_uniform(values: Array) -> bool:
    """Return True if all elements are equal, up to rounding error."""
    return bool(np.ptp(values) <= _EXACT * np.abs(values).max())


@dataclass(frozen=True)
class _TestLayout:
    """The shape and the reduced axes of the input that a candidate formula is evaluated on."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    guessed: tuple[int, ...]
    """The positions in `axes` of the dynamic axes, whose sizes in `shape` are guesses."""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The sizes of the reduced axes."""
        return tuple(self.shape[axis] for axis in self.axes)

    def run(self, candidate: Formula, rows: Array) -> Array | None:
        """Evaluate the formula on a matrix of rows, and return the result as a matrix of the same shape.

        Return None if the evaluation fails, changes the shape, or gives a NaN or an infinity.
        """
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        order = [*others, *self.axes]
        x = rows.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))
        y = candidate(x)
        if y is None or y.shape != x.shape or not np.isfinite(y).all():
            return None
        return y.transpose(order).reshape(rows.shape)


def _layout(candidate: Formula) -> _TestLayout | None:
    """Choose a small input shape to evaluate the formula on, with enough rows to fit and test the parameters.

    Return None unless the formula reduces one axis or the last few axes, and not the first axis. Also return None if a
    row would have fewer than two elements, or the input would be empty or too large.
    """
    graph = candidate.graph
    given_axes = candidate.reduced_axes
    if not given_axes:
        return None
    weight_shapes = []
    for name in candidate.constants:
        value = graph.value(name)
        if value is not None and _is_weight(value):
            weight_shapes.append(value.shape)
    dims = graph.dims(candidate.source)
    if dims is None:
        ranks = [3, *(len(shape) for shape in weight_shapes), *(abs(axis) + 1 for axis in given_axes)]
        dims = [None] * max(ranks)
    rank = len(dims)
    axes = tuple(sorted({axis % max(rank, 1) for axis in given_axes}))
    if 0 in axes or (len(axes) > 1 and axes != tuple(range(rank - len(axes), rank))):
        return None

    # Axes that are not reduced shrink to size 2, unless a constant target shape depends on their real sizes.
    needs_real_sizes = any(
        node.op_type in ("Reshape", "Expand") and node.input[1] in graph.constants for node in candidate.nodes
    )
    shape = [size if isinstance(size, int) and needs_real_sizes else 2 for size in dims]
    guessed = []
    for place, axis in enumerate(axes):
        of_weights = (sizes[axis - rank] for sizes in weight_shapes if len(sizes) >= rank - axis)
        known = [size for size in (dims[axis], *of_weights) if isinstance(size, int) and size > 1]
        if known:
            shape[axis] = known[0]
        elif dims[axis] == 1:
            shape[axis] = 1
        else:
            shape[axis] = _GUESSED_WIDTH
            guessed.append(place)
    width = math.prod(shape[axis] for axis in axes)
    while 0 < math.prod(shape) < (_FITTED_ROWS + len(_TEST_SCALES)) * width:
        shape[0] += 1
    if width < 2 or not 0 < math.prod(shape) <= arithmetic.MAX_ELEMENTS:
        return None
    return _TestLayout(tuple(shape), axes, tuple(guessed))


def _is_weight(value: Array) -> bool:
    return value.dtype.kind == "f" and value.size > 1


def _fit(candidate: Formula) -> Normalization | None:
    """Return the parameters of the LayerNorm or RMSNorm that the formula computes, or None if it is neither."""
    layout = _layout(candidate)
    if layout is None:
        return None
    width = math.prod(layout.row_shape)
    rows = _test_rows(math.prod(layout.shape) // width, width)
    got = layout.run(candidate, rows)
    if got is None:
        return None

    # The fitted rows have a mean of 0, so LayerNorm and RMSNorm agree on them. With u as the row of unit variance,
    # the huge rows give bias + u * scale and bias - u * scale. For the tiny row, the second term shrinks by the factor
    # _TINY / sqrt(_TINY**2 + epsilon), which is solved for epsilon.
    bias = (got[0] + got[1]) / 2
    scale = (got[0] - bias) / (rows[0] / _HUGE)
    tiny_to_huge_ratio = np.abs(got[2] - bias).sum() / max(np.abs(got[0] - bias).sum(), _TINY**4)
    if not 0 < tiny_to_huge_ratio < 1 + _EXACT:
        return None
    epsilon = max(_TINY**2 * (1 / tiny_to_huge_ratio**2 - 1), 0)
    if epsilon > _MAX_EPSILON:
        return None

    tested = rows[_FITTED_ROWS:]
    for is_centred in (True, False):
        x = tested - tested.mean(1, keepdims=True) if is_centred else tested
        want = x / np.sqrt((x * x).mean(1, keepdims=True) + epsilon) * scale + bias
        errors = np.abs(got[_FITTED_ROWS:] - want).max(1) / np.abs(scale).max()
        if errors[0] <= _CLOSE:
            bias = np.where(np.abs(bias) < _EXACT**2 * np.abs(scale).max(), 0, bias)
            # A sum, or a correction by n / (n - 1), depends on the row width. If that width was guessed, the fitted
            # parameters may not hold for the model's real width.
            uses_width = any(node.op_type in ("Shape", "Size", *SUMS) for node in candidate.nodes)
            is_exact = errors.max() <= _EXACT and not (uses_width and layout.guessed)
            return Normalization(
                source=candidate.source,
                is_centred=is_centred,
                rank=len(layout.shape),
                axes=layout.axes,
                epsilon=epsilon,
                scale=_along_known_axes(scale, layout),
                bias=_along_known_axes(bias, layout),
                has_dynamic_axis=bool(layout.guessed),
                is_exact=bool(is_exact),
            )
    return None


def _test_rows(count: int, width: int) -> Array:
    """Build `count` input rows: three to fit the parameters on, followed by random rows to test the fit.

    No element of the first three rows is near 0. The random rows have several magnitudes and a nonzero mean.
    """
    unit = np.where(np.arange(width) % 2, 1.0, -1.0)
    unit -= unit.mean()
    unit /= unit.std()
    rows = np.random.default_rng(0).normal(1, 1, (count, width))
    rows[_FITTED_ROWS:] *= np.resize(_TEST_SCALES, count - _FITTED_ROWS)[:, None]
    rows[:_FITTED_ROWS] = np.outer([_HUGE, -_HUGE, _TINY], unit)
    return rows


def _along_known_axes(values: Array, layout: _TestLayout) -> Array:
    """Reshape a fitted scale or bias to the reduced axes, with size 1 on dynamic axes so that it broadcasts."""
    index = tuple(slice(1) if place in layout.guessed else slice(None) for place in range(len(layout.axes)))
    return values.reshape(layout.row_shape)[index]


def changes(graph: Graph, site: PatternSite, usual: str) -> Iterator[Change]:
    """Yield the change that rewrites a normalization site in the form that ONNX Runtime fuses.

    That form normalizes the last axes, so any other axis is transposed to the end and back. `usual` is the form as text
    for the user. Nothing is yielded if the site is already a fused operator, or its element types are unknown.
    """
    fit: Normalization | None = site.details
    if fit is None:
        return
    source_type, result_type = graph.dtype(fit.source), graph.dtype(site.result)
    if source_type is None or result_type is None:
        return
    has_casts = any(node.op_type == "Cast" and node.input[0] in graph.model.types for node in site.nodes)
    inner_type = np.result_type(source_type, result_type, np.float32) if has_casts else source_type
    write = partial(_write, fit=fit, source_type=source_type, inner_type=inner_type, result_type=result_type)
    change = rewrite_to_fusable_form(graph, site, write, usual, is_exact=fit.is_exact)
    if fit.axes[-1] == fit.rank - 1:
        yield change
        return
    first = walk.label(site.essential[0])
    reason = (
        f"{first} reduces axis {fit.axes[0]} of a rank-{fit.rank} tensor, "
        "but ONNX Runtime fuses a normalization only over the last axes."
    )
    done = f"transposed axis {fit.axes[0]} to the end before the normalization at {first}, and back after it"
    yield Change("axis", reason, change.edit, done if fit.is_exact else None)


def _write(
    build: Builder,
    fit: Normalization,
    source_type: np.dtype[Any],
    inner_type: np.dtype[Any],
    result_type: np.dtype[Any],
) -> None:
    """Add the nodes of the normalization `fit` in the form that ONNX Runtime fuses, computing in `inner_type`."""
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
