"""How close a model's float16 tensors come to the limits."""

import math

from ortcheck.float16 import limits
from ortcheck.float16.conversion import Conversion
from ortcheck.results import TensorRange


def along_the_model(conversion: Conversion) -> list[TensorRange]:
    """The inputs and computed tensors that are float16, in running order. Masks are infinite on purpose."""
    network = conversion.network
    names = [*network.model.index.inputs, *network.producer]
    found = []
    for name in names:
        measured = conversion.ranges.get(name)
        if measured and not measured.is_mask and conversion.half.intersection(network.touching(name)):
            found.append(TensorRange(name, measured.peak, measured.least))
    return found


def tightest(conversion: Conversion, limit: float) -> TensorRange | None:
    """In a model that is right: the largest tensor, but for those that are seen to overflow with no harm."""
    most = limits.LARGEST
    if conversion.near_the_limit:
        stressed = conversion.under_stress(conversion.keeping(()))
        if not conversion.judge.judge(stressed, conversion.samples, limit).mismatches:
            most = math.nextafter(min(conversion.ranges[name].peak for name in conversion.near_the_limit), 0)
    fixed = conversion.network.model.index.constant
    fitting = [found for found in along_the_model(conversion) if found.peak <= most and found.tensor not in fixed]
    return max(fitting, key=lambda found: found.peak, default=None)
