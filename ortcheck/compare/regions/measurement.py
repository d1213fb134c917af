"""Defines `Measurement`, the record of one graph region's error on one sample."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import EPS, Difference, is_flat
from ortcheck.graph.walk import Array


class Activity(IntEnum):
    """The kind of data that a region processed on a sample, ordered from the least to the most informative."""

    EMPTY = auto()
    NAN = auto()
    FLAT = auto()
    """Each float input was one repeated value, such as the zeros after a Relu that is never active."""
    VARIED = auto()


@dataclass(frozen=True)
class Measurement:
    """The error of one rewritten graph region on one sample. It holds no tensor data, so it is cheap to keep."""

    tensor: str
    error: Difference
    noise: float = EPS
    is_wrong: bool = False
    activity: Activity = Activity.VARIED
    dtype: np.dtype[Any] | None = None
    """The element type of the region's result, or None for a sequence or a map."""
    has_negatives: bool = True
    moves_zeros: bool = False
    """Whether the candidate has a nonzero value anywhere that the baseline has an exact zero."""


def describe(tensor: str, error: Difference, result: Any, got: Any, sources: Iterable[Any]) -> Measurement:
    """Build a region's measurement before its rounding noise is known. Only a shape or type change is marked as wrong.

    `result` is the baseline's value of the tensor, and `got` is the candidate's. `sources` are the values of the
    region's inputs that depend on the sample's values.
    """
    is_array = isinstance(result, np.ndarray)
    has_float_error = bool(error) and not error.structural and _is_float(result)
    return Measurement(
        tensor,
        error,
        is_wrong=bool(error.structural),
        activity=_activity(result, list(sources)),
        dtype=result.dtype if is_array else None,
        has_negatives=not has_float_error or not result.min() >= 0,
        moves_zeros=has_float_error and bool(np.any((result == 0) & (got != 0))),
    )


def _activity(result: Any, operands: list[Any]) -> Activity:
    """Classify the data that a region processed, from its result and the values of its inputs."""
    if any(map(_is_empty, operands)) and _is_empty(result):
        return Activity.EMPTY
    sources = [operand for operand in operands if _is_float(operand)]
    if _is_float(result) and _is_all_nan(result):
        return Activity.NAN
    if sources and all(map(_is_all_nan, sources)):
        return Activity.NAN
    if sources and all(map(is_flat, sources)):
        return Activity.FLAT
    return Activity.VARIED


def _is_empty(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 0


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def _is_all_nan(array: Array) -> bool:
    return bool(np.isnan(array.flat[0]) and np.isnan(array).all())
