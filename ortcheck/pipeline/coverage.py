"""What a check tested, and what it did not."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ortcheck.compare.branches import conditions
from ortcheck.compare.difference import EPS, difference_of
from ortcheck.graph import tags, unfold
from ortcheck.graph.model import Model
from ortcheck.repair.prove import fused
from ortcheck.results import Coverage, Origin, SampleInfo
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values
from ortcheck.variants.names import ALWAYS_ON

_MOST_PATHS = 12


def measure(runtime: Runtime, model: Model, baseline: Outcome, optimized: Sequence[Outcome]) -> Coverage:
    outputs = {sample: values for sample in baseline.runs if (values := baseline.outputs(sample)) is not None}
    usual = {sample: values for sample, values in outputs.items() if sample.origin != Origin.EDGE}
    fired = (name for outcome in optimized for name in outcome.fired if name not in ALWAYS_ON)
    graph = next((outcome.graph for outcome in reversed(optimized) if outcome.graph), None)
    return Coverage(
        samples=[describe(sample) for sample in outputs],
        fired=list(dict.fromkeys(fired)),
        fused=fused(baseline.graph or model, graph),
        branches_not_taken=_branches_not_taken(runtime, model, baseline.graph or model, list(outputs)),
        constant_outputs=_constant_outputs(usual),
    )


def describe(sample: Sample) -> SampleInfo:
    shapes = {name: list(np.shape(value)) for name, value in sample.values.items()}
    return SampleInfo(sample.name, sample.origin, shapes)


def _branches_not_taken(runtime: Runtime, model: Model, inlined: Model, samples: list[Sample]) -> list[str]:
    """Of each If that a sample reaches outside a loop."""
    taken: dict[int | None, set[bool]] = defaultdict(set)
    paths = [(inlined, samples)]
    for graph, group in paths:
        ways = defaultdict(list)
        for sample, way in conditions(runtime, graph, group).items():
            ways[tuple(way.items())].append(sample)
            for output, condition in way.items():
                taken[tags.of(graph.index.nodes[graph.index.producer[output]])].add(condition)
        if len(paths) < _MOST_PATHS:
            paths += [(unfold.with_branches(graph, dict(way)), part) for way, part in ways.items()]
    return [
        f"{'else' if True in seen else 'then'} branch of {label}"
        for tag, seen in taken.items()
        if tag is not None and len(seen) == 1
        for label in tags.labels(model.proto, frozenset([tag]))
    ]


def _constant_outputs(outputs: Mapping[Sample, Values]) -> list[str]:
    """Those that are the same for every sample, or hold one value throughout."""
    runs = list(outputs.values())

    def is_flat(value: object) -> bool:
        if not isinstance(value, np.ndarray) or value.size < 2 or value.dtype.kind not in "fiub":
            return False
        return not np.isfinite(value).any() or float(value.max()) - float(value.min()) <= 8 * EPS

    return [
        name
        for name in (runs[0] if runs else ())
        if all(is_flat(run[name]) for run in runs)
        or (len(runs) > 1 and not any(difference_of(runs[0][name], run[name]) for run in runs[1:]))
    ]
