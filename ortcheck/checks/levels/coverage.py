"""Builds the report's summary of what the levels check tested and what it did not."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ortcheck.compare.metrics.difference import EPS, difference_of
from ortcheck.graph.diff import Diff
from ortcheck.graph.model import Model
from ortcheck.isolate.search import Search
from ortcheck.results import Coverage, Origin
from ortcheck.runtime.trial import Values
from ortcheck.variants.optimizers import ALWAYS_ON

_MAX_FLAT_RANGE = 8 * EPS  # values this close together differ only by float32 rounding


def of_search(search: Search, branches_not_taken: list[str]) -> Coverage:
    """Summarize a search of the levels: the samples, the optimizers that fired, fusions and constant outputs."""
    baseline = search.judgements[-1].baseline
    samples = baseline.accepted(search.comparison.samples)
    outcomes = [judgement.candidate for judgement in search.judgements]
    fired = []
    for outcome in outcomes:
        fired += [name for name in outcome.fired if name not in ALWAYS_ON]
    graphs = [outcome.graph for outcome in outcomes if outcome.graph]
    usual_outputs = [baseline.outputs(sample) or {} for sample in samples if sample.origin is not Origin.EDGE]
    return Coverage(
        samples=[sample.described() for sample in samples],
        fired=list(dict.fromkeys(fired)),
        fused=Diff(search.unoptimized, graphs[-1]).fusions() if graphs else {},
        unfolded=_unfolded(graphs[-1]) if graphs else {},
        branches_not_taken=branches_not_taken,
        constant_outputs=_constant_outputs(usual_outputs),
    )


def _unfolded(optimized: Model) -> dict[str, int]:
    """Count by operator the nodes of an optimized graph that compute constants."""
    working = set(optimized.index.working)
    return dict(Counter(node.op_type for i, node in enumerate(optimized.index.nodes) if i not in working))


def _constant_outputs(runs: Sequence[Values]) -> list[str]:
    """Return the names of the outputs that are the same in every run, or are a uniform tensor in each run."""
    constant = []
    for name in runs[0] if runs else ():
        values = [run[name] for run in runs]
        first, *others = values
        never_changes = bool(others) and not any(difference_of(first, other) for other in others)
        if never_changes or all(map(_is_flat, values)):
            constant.append(name)
    return constant


def _is_flat(value: object) -> bool:
    """Return True for a numeric tensor of several elements that are all nearly equal, or all NaN or infinite."""
    if not isinstance(value, np.ndarray) or value.size < 2 or value.dtype.kind not in "fiub":
        return False
    return not np.isfinite(value).any() or float(value.max()) - float(value.min()) <= _MAX_FLAT_RANGE
