"""Searches over any predicate."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def minimal(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """A part of `items` for which `holds` is true, and false without any one of them. It is true for `items`.

    Earlier items are dropped first. The predicate need not be monotonic.
    """

    @cache
    def test(places: tuple[int, ...]) -> bool:
        return holds([items[place] for place in places])

    # Try to drop each stretch of `step` items, and halve the step, until no single item can go.
    kept = tuple(range(len(items)))
    step = (len(kept) + 1) // 2
    while kept:
        start = 0
        before = len(kept)
        while start < len(kept):
            rest = kept[:start] + kept[start + step :]
            if (rest or step == 1) and test(rest):
                kept = rest
            else:
                start += step
        if step == 1 and len(kept) == before:
            break
        step = (min(step, len(kept)) + 1) // 2
    return [items[place] for place in kept]


def first(count: int, holds: Callable[[int], bool]) -> int:
    """A number from 1 to `count` for which `holds` is true, and false for the one before. It is true for `count`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
