"""Measures where a run spends its time, with ONNX Runtime's profiler."""

from collections import defaultdict

from ortcheck.runtime.profile import NodeTime
from ortcheck.runtime.trial import Sample
from ortcheck.tuning_results import OperatorTime, SlowNode
from ortcheck.variants.variant import Variant

_RUNS = 6  # more runs give steadier times for the nodes, but take longer
_SLOWEST_NODES = 10  # the length of the report's list


def profile(variant: Variant, sample: Sample) -> tuple[list[OperatorTime], list[SlowNode]]:
    """Profile the model on a sample. Return the time of each operator type, and the slowest nodes, slowest first."""
    model = variant.model
    runs = [Sample(sample.name, sample.values) for _ in range(_RUNS)]
    nodes = variant.runtime.profile(model.source or model, runs, variant.options)
    by_operator: dict[str, list[NodeTime]] = defaultdict(list)
    for node in nodes:
        by_operator[node.operator].append(node)
    operators = [OperatorTime(name, len(alike), _milliseconds(alike)) for name, alike in by_operator.items()]
    slowest = sorted(nodes, key=lambda node: node.seconds, reverse=True)[:_SLOWEST_NODES]
    return (
        sorted(operators, key=lambda operator: operator.milliseconds, reverse=True),
        [SlowNode(node.name, node.operator, _milliseconds([node])) for node in slowest],
    )


def _milliseconds(nodes: list[NodeTime]) -> float:
    return round(1000 * sum(node.seconds for node in nodes), 4)
