"""Proposes the mixed-precision model that keeps the faulty nodes in float32 as a fix."""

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
    "ONNX Runtime's converter cannot write the fixed float16 model, or would be too slow, so ortcheck wrote it. "
    "To recreate the file, run ortcheck again."
)
_MAX_BLOCKED_BY_CONVERTER = 2000  # its time grows with the square of this count, to a minute at 4,000 nodes
_NOT_MINIMAL = "The search reached its limit of model runs, so the fix may keep more nodes in float32 than it needs."


def mixed_precision(
    conversion: Float16Conversion, converter: Tool | None, kept: Kept, limit: float
) -> Iterator[Remedy]:
    """Yield the proposed fixes that keep the `kept` nodes in float32, the preferred one first.

    The first is written by ONNX Runtime's converter, because users can reproduce it. The second is written by ortcheck.
    `converter` is None for a model that is float16 already, which gets only the second.
    """
    names = _block_list(conversion, converter, kept.nodes)
    notes = [] if kept.is_minimal else [_NOT_MINIMAL]

    def remedy(model: Model, recipe: str | None, notes: list[str]) -> Remedy:
        share = math.floor(1000 * _share_in_half(model)) / 1000  # rounded down, so that 100% means all
        edit = f"kept {count(len(kept.nodes), 'node')} in float32 ({share:.1%} of the weights are float16)"
        description = Fix(tool=Stage.FLOAT16.value, edits=[edit], recipe=recipe, node_block_list=names)
        return Remedy(model.in_order(), None, description, _within(conversion, limit), notes=notes)

    if converter and len(names) <= _MAX_BLOCKED_BY_CONVERTER:
        blocking = converter.without(names) if kept.nodes else converter
        if isinstance(product := blocking.product(), Model):
            yield remedy(product, blocking.recipe(), notes)
    yield remedy(conversion.keeping(kept.nodes), None, [*notes, _NO_RECIPE] if converter else notes)


def _within(conversion: Float16Conversion, limit: float) -> Requirement:
    """Return the test that a fixed model must pass: its loss against the float32 run may not exceed `limit`.

    The model is run twice: with rounding forced and its nearly overflowing tensors made to overflow, and with the
    session options that users will run.
    """

    def compare_with_float32(fixed: Task, options: SessionOptions) -> SampleCoverage:
        candidates = [conversion.under_stress(fixed.model), Outputs(fixed.runtime, fixed.model, options)]
        return SampleCoverage.of(*(conversion.judge.judge(one, fixed.usual_samples, limit) for one in candidates))

    return compare_with_float32


def _share_in_half(model: Model) -> float:
    """Return the fraction of the model's float weight elements that are stored in float16."""
    counts = {SINGLE: 0, HALF: 0}
    for tensor in walk.all_tensors(model.proto):
        if tensor.data_type in counts:
            counts[tensor.data_type] += math.prod(tensor.dims)
    return counts[HALF] / max(sum(counts.values()), 1)


def _block_list(conversion: Float16Conversion, converter: Tool | None, kept: Collection[NodeKey]) -> list[str]:
    """Return the `node_block_list` that makes ONNX Runtime's converter leave the `kept` nodes in float32.

    The list also names the nodes that were never going to be float16, and the Constant nodes that only listed nodes
    read.
    """
    network = conversion.network
    blocked = set(kept)
    if converter:
        blocked.update(key for key in network.nodes if network.floats_at(key) and key not in conversion.half)
    names = []
    for node in walk.with_inner(network.model.index.nodes):
        key = key_of(node)
        is_blocked_constant = key in network.constants and blocked.issuperset(network.readers.get(key) or [key])
        if key in blocked or (is_blocked_constant and network.type_of(key) == SINGLE):
            names.append(walk.label(node))
    return names
