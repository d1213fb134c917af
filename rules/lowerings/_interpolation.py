"""What Resize and GridSample have in common."""

from ortcheck.graph.tensor import Tensor


def linear_weights(distance: Tensor) -> Tensor:
    """For an element at this distance from the point that is sampled."""
    return (1 - distance).op("Max", 0)


def cubic_weights(distance: Tensor, a: float) -> Tensor:
    """Keys's cubic, with the coefficient `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    is_near = distance.is_below(1)
    return near * is_near + far * (distance.is_below(2) - is_near)


def is_inside(places: Tensor, size: Tensor) -> Tensor:
    """1 or 0."""
    return places.is_below(size) - places.is_below(0)
