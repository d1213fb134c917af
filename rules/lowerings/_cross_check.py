"""Runs one node and its lowering on the same operands, and where they differ asks a third voice."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from onnx import ModelProto

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import VISIBLE, Difference, difference_of
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NotCoveredError, Use, lowering_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.variants.session import Outputs

_VISIBLE_IN_FLOAT16 = 0.01
_NUDGE = 1e-3  # of one element
_MUCH_NEARER = 4  # times, for a voice to be on one side


class Vote(Enum):
    """How the voices stand, where the kernel and its lowering differ."""

    OUTVOTED = auto()
    """A third voice agrees with the lowering."""
    REFUSED = auto()
    """The kernel fails on a node whose lowering runs."""
    UNDECIDED = auto()
    ON_A_TIE = auto()
    """They differ only where a coordinate is about halfway, and its last bit decides."""


@dataclass(frozen=True)
class Disagreement:
    """A use on which the kernel does not give what its lowering does."""

    use: Use
    vote: Vote
    difference: Difference
    """Of the kernel's result from the lowering's; empty if it failed."""


def disagreement_on(runtime: Runtime, use: Use) -> Disagreement | None:
    """None if they agree, if a third voice is with the kernel, or if there is no lowering to run."""
    sample = Sample("", use.feeds)
    try:
        lowered = Outputs(runtime, Model(use.lowered(), runtime.folder))
    except NotCoveredError:
        return None
    want = _result(runtime, lowered.model.proto, sample)
    if isinstance(want, Failure) or not want.size:
        return None
    got = _result(runtime, use.alone(), sample)
    if isinstance(got, Failure):
        return Disagreement(use, Vote.REFUSED, Difference()) if use.is_valid else None

    difference = difference_of(want, got)
    visible = _VISIBLE_IN_FLOAT16 if want.dtype == np.float16 else VISIBLE
    if difference.size <= visible or not np.isfinite(use.x).all():  # the specification says little of NaN
        return None
    if not difference.structural and _is_on_ties(runtime, use, sample, got, visible * difference.scale):
        return Disagreement(use, Vote.ON_A_TIE, difference)
    if not compare(Comparison(lowered, Outputs(runtime, Model(use.alone(), runtime.folder)), [sample])).mismatches:
        return None  # within what rounding does to these values

    independent = lowering_of(use.node).independent_result(use)
    if independent is None:
        return Disagreement(use, Vote.UNDECIDED, difference)
    near = min(difference.size, 1) / _MUCH_NEARER
    if difference_of(independent.astype(got.dtype), got).size <= near:
        return None
    is_outvoted = difference_of(independent.astype(want.dtype), want).size <= near
    return Disagreement(use, Vote.OUTVOTED if is_outvoted else Vote.UNDECIDED, difference)


def _result(runtime: Runtime, proto: ModelProto, sample: Sample) -> Array | Failure:
    result = runtime.run_afresh(Model(proto, runtime.folder), [sample]).result(sample)
    return result if isinstance(result, Failure) else np.asarray(result["out"])


def _is_on_ties(runtime: Runtime, use: Use, sample: Sample, got: Array, limit: float) -> bool:
    """Whether each element that is off moves when the coordinates are nudged."""
    forms = [replace(use, nudge=nudge).lowered() for nudge in (0, -_NUDGE, _NUDGE)]
    if forms[0] == forms[1]:
        return False
    plain, lower, higher = (np.asarray(_result(runtime, form, sample)) for form in forms)
    return bool(np.all((np.abs(got - plain) <= limit) | (lower != higher)))
