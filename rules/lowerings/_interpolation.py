"""Builds the interpolation weights that the Resize and GridSample lowerings share."""

from ortcheck.graph.tensor import Tensor


def linear_weights(distance: Tensor) -> Tensor:
    """Return the linear interpolation weight of an element at `distance` from the sampled point."""
    return (1 - distance).op("Max", 0)


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    """Return the weight of an element at `distance` from the sampled point, by Keys's cubic with coefficient `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    is_near = distance.is_below(1)
    return near * is_near + far * (distance.is_below(2) - is_near)


def is_inside(places: Tensor, size: Tensor) -> Tensor:
    """Return 1 for each index in `places` that satisfies `0 <= index < size`, and 0 for the others."""
    return places.is_below(size) - places.is_below(0)
