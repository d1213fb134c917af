"""Separates a float16 fault from the normal rounding error that every float16 model has.

The test is to keep the suspected nodes in float32, and to measure how much of the loss remains. The loss is an output's
error relative to the output's spread.
"""

from collections.abc import Collection

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import NodeKey
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.metrics.difference import GROSS
from ortcheck.compare.metrics.loss import HALF_LIMIT, NEGLIGIBLE_LOSS
from ortcheck.variants.rounded import Rounded

# A small loss is a fault if it falls by this factor once the nodes that leave float16's range are kept in float32.
_MARGIN_ON_RANGES = 4
# A loss is a trade-off if it falls by no more than this factor when only MatMul, Conv and similar nodes with weights
# remain in float16. In other words, those nodes cause at least half of it.
_MARGIN_ON_PRODUCTS = 2


def limit_for(conversion: Float16Conversion, judgement: Judgement) -> float:
    """Return the largest loss that this model may have in float16. `judgement` is the converted model's.

    The limit is normally `HALF_LIMIT`. It is lower if most of the loss disappears once the nodes that overflow or
    underflow are kept in float32. An overflow is thus a fault even if it changes an output only a little.
    """
    if (
        conversion.tolerance
        or judgement.mismatches
        or conversion.judge.worst_error(judgement) <= NEGLIGIBLE_LOSS
        or not conversion.out_of_range
    ):
        return HALF_LIMIT
    remaining_loss = conversion.judge.worst_error(_judge_keeping(conversion, conversion.out_of_range))
    return min(max(_MARGIN_ON_RANGES * remaining_loss, NEGLIGIBLE_LOSS), HALF_LIMIT)


def is_trade_off(conversion: Float16Conversion, judgement: Judgement) -> bool:
    """Return True if the loss is over the limit, but comes mostly from rounding in nodes such as MatMul and Conv.

    Running those nodes and their weights in float16 is the purpose of the conversion, so their error is only a warning.
    A loss beyond `GROSS` never qualifies, nor does an error beyond the user's own tolerance.
    """
    if conversion.tolerance or conversion.judge.worst_error(judgement) <= HALF_LIMIT:
        return False
    candidate = judgement.comparison.candidate
    if conversion.judge.judge(candidate, conversion.samples, GROSS).mismatches:
        return False
    loss = conversion.judge.worst_error(judgement)
    loss_of_weighted_nodes = conversion.judge.worst_error(_judge_keeping(conversion, conversion.cheap_to_keep))
    return loss <= _MARGIN_ON_PRODUCTS * loss_of_weighted_nodes


def _judge_keeping(conversion: Float16Conversion, nodes: Collection[NodeKey]) -> Judgement:
    """Compare the model that keeps `nodes` in float32 with the float32 run, with rounding forced."""
    return conversion.judge.judge(Rounded(conversion.runtime, conversion.keeping(nodes)), conversion.samples)
