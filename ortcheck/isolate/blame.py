"""Which steps of an optimizer are at fault."""

from collections.abc import Callable, Iterable, Sequence

from ortcheck.isolate.minimal import minimal


def blame(suspects: Iterable[Sequence[str]], cures: Callable[[list[str]], bool]) -> list[str]:
    """A minimal set of steps whose absence cures the fault, from the first list of suspects that has one.

    One step is preferred to several. Of single cures the last to run is blamed, as the others only prepare its ground.
    """
    if cures([]):  # then leaving out any step would seem to
        return []
    for steps in suspects:
        found = minimal(steps, cures) if cures(list(steps)) else []
        if len(found) == 1:
            return found
        # Leaving out everything can fail where leaving out one step does not.
        if single := next((step for step in reversed(steps) if cures([step])), None):
            return [single]
        if found:
            return found
    return []
