"""Define the range and precision of float16.

This module avoids numpy, because the report code imports it before the worker processes start.
"""

import math

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14
"""The smallest normal float16. Smaller values are subnormal and lose precision."""
SMALLEST = 2.0**-24
_MANTISSA_BITS = 10


def ulp_at(magnitude: float) -> float:
    """Return the spacing (one ULP) between adjacent float16 values at this magnitude."""
    _, exponent = math.frexp(min(max(magnitude, SMALLEST_NORMAL), LARGEST / 2))
    return math.ldexp(1, exponent - 1 - _MANTISSA_BITS)
