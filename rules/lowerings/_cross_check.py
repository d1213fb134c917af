"""Compares one node's kernel with its lowering (the same computation in simpler operators) on the same inputs.

If the two differ, an independent implementation in numpy or `onnx.reference` decides which one is right.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np
from onnx import ModelProto

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import VISIBLE, Difference, difference_of
from ortcheck.compare.repeatable import unrepeated
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, lowering_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.variants.session import Outputs

# The tolerance for float16, relative to the largest absolute value. `VISIBLE` would be only about one ULP there.
_VISIBLE_IN_FLOAT16 = 0.01
_NUDGE = 1e-3  # a coordinate that is within this many elements of a rounding boundary counts as a tie
# The independent result agrees with a side if it is this many times closer to that side than the two sides are to
# each other.
_MIN_CLOSENESS_FACTOR = 4


class Conclusion(Enum):
    """The conclusion when a kernel and its lowering disagree, ordered from most to least conclusive."""

    KERNEL_WRONG = auto()
    """An independent implementation agrees with the lowering, so the kernel is wrong."""
    REFUSED = auto()
    """The kernel fails on a node whose lowering runs."""
    UNDECIDED = auto()
    """There is no independent implementation, or it agrees with neither side."""
    ON_A_TIE = auto()
    """The results differ only where a coordinate lies on a rounding boundary, so either neighbour is acceptable."""


@dataclass(frozen=True)
class Disagreement:
    """A node with input values on which the kernel fails, or gives a different result from the lowering."""

    use: NodeWithInputs
    conclusion: Conclusion
    difference: Difference
    """The difference of the kernel's result from the lowering's result. Empty if the kernel failed."""


def disagreement_on(runtime: Runtime, use: NodeWithInputs) -> Disagreement | None:
    """Run a node's kernel and its lowering on the same inputs, and return how they disagree.

    Return None if they agree up to rounding noise, or if an independent implementation agrees with the kernel. Also
    return None if they cannot be compared: the lowering is unavailable, fails or gives an empty result, the kernel
    rejects an invalid node, or the first input is not finite.
    """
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
        return Disagreement(use, Conclusion.REFUSED, Difference()) if use.is_valid else None

    difference = difference_of(want, got)
    visible = _VISIBLE_IN_FLOAT16 if want.dtype == np.float16 else VISIBLE
    if difference.size <= visible or not np.isfinite(use.x).all():  # ONNX mostly leaves NaN handling open
        return None
    if not difference.structural and _is_on_ties(runtime, use, sample, got, visible * difference.scale):
        return Disagreement(use, Conclusion.ON_A_TIE, difference)
    kernel = Outputs(runtime, Model(use.alone(), runtime.folder))
    is_repeatable = not unrepeated({sample: {"out": got}}, runtime.run(kernel.model, [sample]))
    if is_repeatable and not compare(Comparison(lowered, kernel, [sample])).mismatches:
        return None  # the difference is explained by measured rounding noise

    independent = lowering_of(use.node).independent_result(use)
    if independent is None:
        return Disagreement(use, Conclusion.UNDECIDED, difference)
    near = min(difference.size, 1) / _MIN_CLOSENESS_FACTOR
    if difference_of(independent.astype(got.dtype), got).size <= near:
        return None
    confirms_lowering = difference_of(independent.astype(want.dtype), want).size <= near
    return Disagreement(use, Conclusion.KERNEL_WRONG if confirms_lowering else Conclusion.UNDECIDED, difference)


def _result(runtime: Runtime, proto: ModelProto, sample: Sample) -> Array | Failure:
    """Run a model whose only output is "out" with optimization disabled, and return that output or the failure."""
    # Memory that a kernel leaves unwritten may otherwise hold the right values from an earlier tensor.
    result = runtime.run_uncached(Model(proto, runtime.folder), [sample], dirty_memory=True).result(sample)
    return result if isinstance(result, Failure) else np.asarray(result["out"])


def _is_on_ties(runtime: Runtime, use: NodeWithInputs, sample: Sample, got: Array, limit: float) -> bool:
    """Return True if the kernel's result `got` differs from the lowering only at nearest-neighbour rounding ties.

    An element is on a tie if it changes when the lowering's coordinates are shifted slightly down and up. Differences
    up to `limit` are ignored.
    """
    forms = [replace(use, nudge=nudge).lowered() for nudge in (0, -_NUDGE, _NUDGE)]
    if forms[0] == forms[1]:  # this lowering rounds no coordinates
        return False
    plain, lower, higher = (np.asarray(_result(runtime, form, sample)) for form in forms)
    return bool(np.all((np.abs(got - plain) <= limit) | (lower != higher)))
