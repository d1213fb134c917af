"""Which steps of a candidate are at fault."""

from collections.abc import Callable, Iterable, Sequence

from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.oracle import Oracle


def blame(oracle: Oracle, case: Case) -> list[str]:
    """The fewest steps without which the case no longer has the mismatch. Empty if there are none."""

    def repairs(steps: list[str]) -> bool:
        if oracle.shows(case, steps):
            return False
        if oracle.mismatch.failure:
            return True
        # A wrong result that turns into a failure is not cured.
        return not any(mismatch.failure for mismatch in oracle.mismatches(case, steps))

    outcome = oracle.run(case)
    makers = oracle.candidate.makers(outcome, oracle.mismatch.tensor)
    return fewest_steps(filter(None, [makers, *oracle.candidate.suspects(outcome)]), repairs)


def with_successors(oracle: Oracle, case: Case, culprits: Sequence[str]) -> list[str]:
    """With one fusion off, another may take the same nodes and go wrong too. Then both are to blame."""

    def repairs(steps: list[str]) -> bool:
        return not oracle.mismatches(case, steps)

    if repairs(list(culprits)):
        return list(culprits)
    suspects = oracle.candidate.suspects(oracle.run(case, culprits))
    successors = fewest_steps(suspects, lambda steps: repairs([*culprits, *steps]))
    together = [*culprits, *successors]
    needed = fewest_steps([together], repairs) if successors else []
    return together if set(needed).isdisjoint(culprits) else needed


def faulty_settings(oracle: Oracle, case: Case) -> list[str]:
    """The settings in force, such as the user's own config entries, that the mismatch needs."""
    in_force = oracle.candidate.settings()
    faulty = []
    for setting in in_force:
        others = [other for other in in_force if other != setting]
        if not oracle.against(oracle.candidate.with_settings(others)).shows(case):
            faulty.append(str(setting))
    return faulty


def steps_beside_settings(oracle: Oracle, case: Case) -> list[str]:
    """Find the steps that cause most of the error under a guilty setting.

    Leaving them out may be no full cure, as a setting that picks an approximate kernel has an error of its own.
    """
    most = min(oracle.output_error(case), 1) / 2
    suspects = oracle.candidate.suspects(oracle.run(case))
    return fewest_steps(suspects, lambda steps: bool(steps) and oracle.depends_on(steps, case, most))


def fewest_steps(suspects: Iterable[Sequence[str]], repairs: Callable[[list[str]], bool]) -> list[str]:
    """A minimal set of steps whose absence cures the fault, from the first list of suspects that has one.

    One step is preferred to several. Of single cures the last to run is blamed, as the others only prepare its ground.
    """
    if repairs([]):  # then leaving out any step would seem to
        return []
    for steps in suspects:
        found = minimal(steps, repairs) if repairs(list(steps)) else []
        if len(found) == 1:
            return found
        # Leaving out everything can fail where leaving out one step does not.
        for step in reversed(steps):
            if repairs([step]):
                return [step]
        if found:
            return found
    return []
