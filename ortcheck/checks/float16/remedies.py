"""The mixed-precision model that keeps some nodes in float32."""

import math
from collections.abc import Collection, Iterator

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import HALF, SINGLE, NodeKey, key_of
from ortcheck.checks.float16.search import Kept
from ortcheck.checks.result import Remedy, Requirement, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.report.render.words import count
from ortcheck.results import Fix, Stage
from ortcheck.variants.session import Outputs
from ortcheck.variants.tool import Tool

_NO_RECIPE = (
    "ONNX Runtime's converter cannot write the fixed float16 model, so ortcheck did: run it again to remake it."
)
_NOT_MINIMAL = "The search ran out of trials, so fewer float32 nodes may do."


def mixed_precision(
    conversion: Float16Conversion, converter: Tool | None, kept: Kept, limit: float
) -> Iterator[Remedy]:
    """Yield the converter's form first, as the user can make that again, and then ortcheck's own.

    `converter` is None for a model that is float16 already.
    """
    names = _block_list(conversion, converter, kept.nodes)
    notes = [] if kept.is_minimal else [_NOT_MINIMAL]

    def remedy(model: Model, recipe: str | None, notes: list[str]) -> Remedy:
        share = math.floor(1000 * _share_in_half(model)) / 1000  # rounded down, so that 100% means all
        edit = f"kept {count(len(kept.nodes), 'node')} in float32, and {share:.1%} of the weights in float16"
        description = Fix(tool=Stage.FLOAT16.value, edits=[edit], recipe=recipe, node_block_list=names)
        return Remedy(model.in_order(), None, description, _within(conversion, limit), notes=notes)

    if converter:
        blocking = converter.without(names) if kept.nodes else converter
        if isinstance(product := blocking.product(), Model):
            yield remedy(product, blocking.recipe(), notes)
    yield remedy(conversion.keeping(kept.nodes), None, [*notes, _NO_RECIPE] if converter else notes)


def _within(conversion: Float16Conversion, limit: float) -> Requirement:
    """The fix must stay near the float32 run: with rounding forced and headroom to spare, and as it will be shipped."""

    def compare_with_float32(fixed: Task, options: SessionOptions) -> SampleCoverage:
        candidates = [conversion.under_stress(fixed.model), Outputs(fixed.runtime, fixed.model, options)]
        return SampleCoverage.of(*(conversion.judge.judge(one, fixed.usual_samples, limit) for one in candidates))

    return compare_with_float32


def _share_in_half(model: Model) -> float:
    """Return the share of the float weights that are float16."""
    counts = {SINGLE: 0, HALF: 0}
    for tensor in walk.all_tensors(model.proto):
        if tensor.data_type in counts:
            counts[tensor.data_type] += math.prod(tensor.dims)
    return counts[HALF] / max(sum(counts.values()), 1)


def _block_list(conversion: Float16Conversion, converter: Tool | None, kept: Collection[NodeKey]) -> list[str]:
    """List the kept nodes, with the nodes that were never to be float16 and the constants that only float32 reads."""
    network = conversion.network
    blocked = set(kept)
    if converter:
        blocked.update(key for key in network.nodes if network.floats_at(key) and key not in conversion.half)
    names = []
    for node in walk.with_inner(network.model.index.nodes):
        key = key_of(node)
        is_their_constant = key in network.constants and blocked.issuperset(network.readers.get(key) or [key])
        if key in blocked or (is_their_constant and network.type_of(key) == SINGLE):
            names.append(walk.label(node))
    return names
