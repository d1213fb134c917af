"""Tells a fault from the honest rounding that any float16 model has, by what is left once the suspects are float32."""

from collections.abc import Collection

from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.float16.network import NodeKey
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.metrics.difference import GROSS
from ortcheck.compare.metrics.loss import FAINT_LOSS, HALF_LIMIT
from ortcheck.variants.rounded import Rounded

_MARGIN_ON_RANGES = 4
_MARGIN_ON_PRODUCTS = 2


def limit_for(conversion: Float16Conversion, judgement: Judgement) -> float:
    """The error that this model may have: no more than is harmless, nor far more than it has with its ranges mended.

    So an overflow is a fault even if it moves an output only a little. `judgement` is that of the converted model.
    """
    if (
        conversion.tolerance
        or judgement.mismatches
        or conversion.judge.worst_error(judgement) <= FAINT_LOSS
        or not conversion.out_of_range
    ):
        return HALF_LIMIT
    left = conversion.judge.worst_error(_keeping(conversion, conversion.out_of_range))
    return min(max(_MARGIN_ON_RANGES * left, FAINT_LOSS), HALF_LIMIT)


def is_trade_off(conversion: Float16Conversion, judgement: Judgement) -> bool:
    """Whether a harmful error is mostly the rounding of the products with weights, which float16 is chosen for."""
    if conversion.tolerance or conversion.judge.worst_error(judgement) <= HALF_LIMIT:
        return False
    candidate = judgement.comparison.candidate
    if conversion.judge.judge(candidate, conversion.samples, GROSS).mismatches:
        return False
    return conversion.judge.worst_error(judgement) <= _MARGIN_ON_PRODUCTS * conversion.judge.worst_error(
        _keeping(conversion, conversion.cheap_to_keep)
    )


def _keeping(conversion: Float16Conversion, nodes: Collection[NodeKey]) -> Judgement:
    return conversion.judge.judge(Rounded(conversion.runtime, conversion.keeping(nodes)), conversion.samples)
