"""What was measured at the end of one region."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np

from ortcheck.compare.metrics.difference import EPS, Difference, is_flat
from ortcheck.graph.walk import Array


class Activity(IntEnum):
    """What a sample gave a region to work on, from the least to the most."""

    EMPTY = auto()
    NAN = auto()
    FLAT = auto()
    """One value throughout, such as the zeros behind a Relu that never opens."""
    VARIED = auto()


@dataclass(frozen=True)
class Measurement:
    """The error of one rewritten region on one sample. It holds no tensor, so it is cheap to keep."""

    tensor: str
    error: Difference
    noise: float = EPS
    is_wrong: bool = False
    activity: Activity = Activity.VARIED
    dtype: np.dtype[Any] | None = None
    """None for a sequence or a map."""
    has_negatives: bool = True
    moves_zeros: bool = False
    """Whether the candidate has another number where the reference has an exact zero."""


def describe(tensor: str, error: Difference, result: Any, got: Any, sources: Iterable[Any]) -> Measurement:
    """A measurement that is not yet held against noise. `got` is the candidate's form of `result`.

    `sources` are those of the region's inputs that a sample's values can change.
    """
    is_array = isinstance(result, np.ndarray)
    is_disturbed = bool(error) and not error.structural and _is_float(result)
    return Measurement(
        tensor,
        error,
        is_wrong=bool(error.structural),
        activity=_activity(result, list(sources)),
        dtype=result.dtype if is_array else None,
        has_negatives=not is_disturbed or not result.min() >= 0,
        moves_zeros=is_disturbed and bool(np.any((result == 0) & (got != 0))),
    )


def _activity(result: Any, operands: list[Any]) -> Activity:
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
