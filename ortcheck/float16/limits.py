"""What a float16 can hold."""

import numpy as np

_HALF = np.finfo(np.float16)

LARGEST = float(_HALF.max)
SMALLEST_NORMAL = float(_HALF.smallest_normal)
"""Below it, digits are lost."""
SMALLEST = float(_HALF.smallest_subnormal)


def step_at(magnitude: float) -> float:
    """The distance between two neighbouring float16 values of this size."""
    return float(np.spacing(np.float16(min(magnitude, LARGEST / 2))))
