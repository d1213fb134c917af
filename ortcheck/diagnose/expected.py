"""Holds the unoptimized outputs against those of the source framework."""

from collections.abc import Mapping

import numpy as np

from ortcheck.graph.model import Model
from ortcheck.inputs.given import fit_expected
from ortcheck.judge import noise
from ortcheck.judge.difference import PLAIN, QUANTIZERS, close, compare
from ortcheck.results import Finding
from ortcheck.runtime.trial import Sample, Values
from ortcheck.search.hunt import Bench

_QUANTIZED = QUANTIZERS | {"DequantizeLinear", "MatMulNBits", "MatMulInteger"}
# The framework usually ran in float32, so a narrower model is that much further from it.
_HALF_LIMIT, _QUANTIZED_LIMIT = 0.03, 0.5


def mismatch(
    model: Model, bench: Bench, expected: Mapping[Sample, Values], actual: Mapping[Sample, Values]
) -> Finding | None:
    limit = _QUANTIZED_LIMIT if model.operators & _QUANTIZED else _HALF_LIMIT if noise.has_halves(model) else PLAIN
    for sample in (sample for sample in expected if sample in actual):
        for name, want in expected[sample].items():
            got = actual[sample].get(name)
            want = fit_expected(want, got)
            if isinstance(got, np.ndarray) and (got.dtype.kind in (want.dtype.kind, "O") or got.dtype.kind == "f"):
                want = want.astype(got.dtype)
            difference = compare(want, got)
            if bench.tolerance:
                is_right = close(want, got, bench.tolerance.atol, bench.tolerance.rtol)
            else:
                is_right = difference.size <= limit
            if not is_right:
                message = f"{name} {difference}, compared with --expected"
                return Finding("model", "error", difference.kind, "disable", message=message, sample=sample.name)
    return None
