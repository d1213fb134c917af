"""What a float16 can hold. The report reads this before the workers start, so it does without numpy."""

import math

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
"""Below it, digits are lost."""
SMALLEST = 2.0**-24
_MANTISSA_BITS = 10


def step_at(magnitude: float) -> float:
    """The distance between two neighbouring float16 values of this size."""
    _, exponent = math.frexp(min(max(magnitude, SMALLEST_NORMAL), LARGEST / 2))
    return math.ldexp(1, exponent - 1 - _MANTISSA_BITS)
