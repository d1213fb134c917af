"""The figure that a report gives for a comparison, whether it passed or not."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ortcheck.compare.comparison import Judgement
from ortcheck.compare.difference import Difference, compare_outputs
from ortcheck.compare.tolerance import AllClose
from ortcheck.graph.model import Model
from ortcheck.results import Origin, OutputDifference
from ortcheck.runtime.trial import Sample, Values

_SCORE_NAMES = re.compile("logit|prob|score|class", re.IGNORECASE)
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger", "QGemm", "QLinearMatMul")
_AFTER_A_PRODUCT = ("Add", "Cast", "DequantizeLinear", "Identity", "Mul", "QuantizeLinear")

Measure = Callable[[Sample, str, Difference], float]
"""Gives the error of one output on one sample, as the limit of a check is meant."""


def largest_difference(
    against: str, judgements: Sequence[Judgement], measure: Measure | None = None
) -> OutputDifference | None:
    """Return the worst difference of these candidates, or None if none ran. Edge samples and doubts are left out."""
    tolerance = judgements[0].comparison.tolerance
    measure = measure or (_share_of_largest if isinstance(tolerance, AllClose) else _share_of_peak)
    runs = {judgement: _runs(judgement) for judgement in judgements}
    found = []
    for by_sample in runs.values():
        for sample, (want, got) in by_sample.items():
            for name, difference in compare_outputs(want, got).items():
                found.append((measure(sample, name, difference), name, difference))
    if not found:
        return None
    error, output, worst = max(found, key=lambda item: item[0])
    agreements = [_top_class_agreement(one.comparison.candidate.model, pairs.values()) for one, pairs in runs.items()]
    return OutputDifference(
        against,
        output,
        error=_rounded(error),
        relative_l2=_rounded(max(difference.loss for _, _, difference in found)),
        limit=_as_share(tolerance, worst) if isinstance(tolerance, AllClose) else None,
        top_class_agreement=min((share for share in agreements if share is not None), default=None),
    )


def _share_of_peak(sample: Sample, output: str, difference: Difference) -> float:
    return difference.size


def _share_of_largest(sample: Sample, output: str, difference: Difference) -> float:
    """`--atol` and `--rtol` give huge values no peak of their own."""
    return difference.overall if math.isfinite(difference.size) else math.inf


def _runs(judgement: Judgement) -> dict[Sample, tuple[Values, Values]]:
    runs = {}
    for sample in judgement.comparison.samples:
        want, got = judgement.reference.outputs(sample), judgement.candidate.outputs(sample)
        if want and got and sample.origin is not Origin.EDGE and sample not in judgement.doubts:
            runs[sample] = want, got
    return runs


def _as_share(tolerance: AllClose, difference: Difference) -> float | None:
    """What it allows at the output's peak."""
    if not difference.overall:
        return None
    peak = difference.absolute / difference.overall
    return _rounded(tolerance.atol / peak + tolerance.rtol)


def _rounded(value: float) -> float | None:
    return float(f"{value:.3g}") if math.isfinite(value) else None


def _top_class_agreement(model: Model, runs: Iterable[tuple[Values, Values]]) -> float | None:
    """Over the rows of all outputs that look like class scores."""
    rows = same = 0
    for want, got in runs:
        for name, ours in want.items():
            theirs = got.get(name)
            if _are_scores(model, name, ours) and isinstance(theirs, np.ndarray) and theirs.shape == ours.shape:
                counts = ours.max(axis=-1) > ours.min(axis=-1)  # not the padding, nor NaN
                rows += int(np.count_nonzero(counts))
                same += int(np.count_nonzero(counts & (ours.argmax(axis=-1) == theirs.argmax(axis=-1))))
    return math.floor(1000 * same / rows) / 1000 if rows else None  # rounded down, so that 1 means all


def _are_scores(model: Model, name: str, value: object) -> bool:
    """By their name, or as they come from a Softmax, or as one row for each input from a last linear layer."""
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim in (2, 3) and value.size):
        return False
    index = model.index
    operator, tensor = "", name
    while tensor in index.producer:
        node = index.nodes[index.producer[tensor]]
        operator = node.op_type
        if operator not in _AFTER_A_PRODUCT:
            break
        tensor = next((operand for operand in node.input if operand in index.value_dependent), "")
    is_last_layer = value.ndim == 2 and operator in _PRODUCTS
    return is_last_layer or operator in ("Softmax", "LogSoftmax") or bool(_SCORE_NAMES.search(name))
