"""Provide generic searches over a predicate: delta debugging and bisection."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")


def minimal(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Return a sublist of `items` that satisfies `holds`, and from which no single item can be removed.

    `holds(items)` must be true. The predicate need not be monotonic. Earlier items are dropped first.
    """

    @cache
    def test(places: tuple[int, ...]) -> bool:
        return holds([items[place] for place in places])

    # Try to drop each chunk of `step` items, then halve the step, until no single item can be dropped.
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
    """Bisect for a number n from 1 to `count` such that `holds(n)` is true and `holds(n - 1)` is false.

    `holds(count)` is assumed to be true and `holds(0)` to be false. Neither is called.
    """
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) // 2
        if holds(middle):
            high = middle
        else:
            low = middle
    return high
