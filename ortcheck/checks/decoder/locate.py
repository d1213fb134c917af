"""Finds the first node whose result in a step differs from its result in the single pass.

The two branches of a merged decoder have different nodes. A tensor of one branch therefore counts as correct if any
node of the same operator in the other branch gives the same values.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from onnx import NodeProto

from ortcheck.checks.decoder.steps import Generation, Part
from ortcheck.compare.metrics.difference import QUANTIZERS, difference_of
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.rows import DYNAMIC_QUANTIZERS
from ortcheck.graph import tags, walk
from ortcheck.graph.index import Index
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_READING_ONLY_SHAPES = ("Shape", "Size")


@dataclass(frozen=True)
class Location:
    """The place where a prompt or a step starts to differ from the single pass."""

    nodes: list[NodeProto]
    """The first node that reads the tokens or the cache and has a wrong result. Empty if none was found.

    It is followed by the nodes before it whose results differ too, such as those that compute positions or a mask.
    """
    quantizer: NodeProto | None
    """The first quantizer that may have caused the difference by rounding differently, or None if none can have."""


def locate(runtime: Runtime, generation: Generation, part: Part, min_change: float) -> Location:
    """Find where a part differs from the single pass. A tensor differs if its relative error exceeds `min_change`."""
    model, agrees = _compare_tensors(runtime, generation, part, min_change)
    index, decoder = model.index, generation.decoder
    from_tokens = _computed_from(index, [decoder.tokens, *decoder.cache_axes])
    wrong = [name for name, is_equal in agrees.items() if not is_equal]
    if decoder.switch:
        # A tensor that the other branch lacks looks wrong. It is not, if a correct tensor is computed from it.
        correct = [name for name in from_tokens if agrees.get(name) and name in index.producer]
        harmless = _sources_of(index, [name for name in correct if _producer(index, name).op_type != "Softmax"])
        wrong = [name for name in wrong if name not in harmless]
    first = next((name for name in wrong if name in from_tokens), None)
    before = _sources_of(index, [first] if first else index.outputs)
    names = [first, *(name for name in wrong if name in before and name != first)] if first else []
    nodes = [index.nodes[position] for position in dict.fromkeys(index.producer[name] for name in names)]

    for node in index.nodes:
        result = node.output[0]
        # A dynamic quantizer's scale has no token axis to compare, so it always counts as different.
        differs = node.op_type in DYNAMIC_QUANTIZERS or (node.op_type in QUANTIZERS and not agrees.get(result))
        if differs and result in before and result in from_tokens:
            return Location(nodes, node)
    return Location(nodes, None)


def _producer(index: Index, name: str) -> NodeProto:
    return index.nodes[index.producer[name]]


def _compare_tensors(
    runtime: Runtime, generation: Generation, part: Part, min_change: float
) -> tuple[Model, dict[str, bool]]:
    """Return the graph that the part runs, and whether each of its comparable tensors agrees with the single pass."""
    inlined = generation.model.inlined
    whole_model, whole = _all_tensors(runtime, inlined, generation.text)
    model, values = _all_tensors(runtime, inlined, part.sample)
    shared_tags = tags.within(whole_model.index.nodes)
    by_operator: dict[str, list[str]] = defaultdict(list)
    for node in whole_model.index.nodes:
        by_operator[node.op_type] += node.output

    agrees = {}
    for position in model.index.working:
        node = model.index.nodes[position]
        for name in node.output:
            changes = []
            for other in [name] if tags.of(node) in shared_tags else by_operator[node.op_type]:
                place = generation.place(whole.get(other), values.get(name), part)
                if place is not None:
                    changes.append(difference_of(whole[other][place], values[name]).size)
            if changes:
                agrees[name] = min(changes) <= min_change
    return model, agrees


def _all_tensors(runtime: Runtime, model: Model, sample: Sample) -> tuple[Model, Values]:
    """Return the model with only the branches that the sample takes, and the value of each tensor that it computes."""
    model = take_all_branches(runtime, model, sample)
    names = walk.outputs_of(model.index.nodes[position] for position in model.index.working)
    return model, runtime.probe(model, [sample], names).get(sample, {})


def _computed_from(index: Index, names: Iterable[str]) -> set[str]:
    """Return the given tensors, and all tensors that depend on their values."""
    found = set(names)
    for node, reads in zip(index.nodes, index.reads, strict=True):
        if node.op_type not in _READING_ONLY_SHAPES and not found.isdisjoint(reads):
            found.update(filter(None, node.output))
    return found


def _sources_of(index: Index, names: Collection[str]) -> set[str]:
    """Return the given tensors, and all tensors on whose values they depend."""
    found = set(names)
    for node, reads in zip(reversed(index.nodes), reversed(index.reads), strict=True):
        if node.op_type not in _READING_ONLY_SHAPES and not found.isdisjoint(node.output):
            found.update(reads)
    return found
