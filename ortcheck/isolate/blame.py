"""Find the steps or settings of a candidate that cause a mismatch.

A step is an ONNX Runtime optimizer or an offline tool's pass. It is blamed if disabling it removes the mismatch. A
setting is a switch, such as a session config entry, that changes the result while all steps stay enabled.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import minimal
from ortcheck.isolate.oracle import Oracle
from ortcheck.results import Level


def blame(oracle: Oracle, case: Case) -> list[str]:
    """Return a minimal list of steps that must be disabled to remove the mismatch, or an empty list if none does."""

    def repairs(steps: list[str]) -> bool:
        if oracle.shows(case, steps):
            return False
        if oracle.mismatch.failure:
            return True
        # Turning a wrong result into a failure is not a repair.
        return not any(mismatch.failure for mismatch in oracle.mismatches(case, steps))

    if _shows_unoptimized(oracle, case):
        return []
    outcome = oracle.run(case)
    steps_that_created = oracle.candidate.steps_that_created(outcome, oracle.mismatch.tensor)
    # Try the steps known to have written the wrong tensor's node first, then increasingly broad lists of suspects.
    suspects = filter(None, [steps_that_created, *oracle.candidate.suspects(outcome)])
    return fewest_steps(suspects, repairs, is_thorough=oracle.candidate.is_worth_a_long_search)


def _shows_unoptimized(oracle: Oracle, case: Case) -> bool:
    """Return True if a provider or a target has the mismatch even with optimization disabled."""
    candidate = oracle.candidate
    if candidate.is_on_cpu:
        return False
    return oracle.against(replace(candidate, options=replace(candidate.options, level=Level.DISABLE))).shows(case)


def with_successors(oracle: Oracle, case: Case, culprits: Sequence[str]) -> list[str]:
    """Return the culprits, extended with any steps that produce a mismatch once the culprits are disabled.

    With one fusion off, another may match the same nodes and be wrong too. Culprits that turn out to be unnecessary are
    dropped, but at least one of the original culprits always stays.
    """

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
    """Return, as `key=value`, each active setting of the candidate whose removal makes the mismatch disappear.

    These are typically the user's own session config entries.
    """
    active = oracle.candidate.settings()
    faulty = []
    for setting in active:
        others = [other for other in active if other != setting]
        if not oracle.against(oracle.candidate.with_settings(others)).shows(case):
            faulty.append(str(setting))
    return faulty


def steps_beside_settings(oracle: Oracle, case: Case) -> list[str]:
    """Return the steps that cause most of the output error while a faulty setting stays active.

    Disabling these steps may not remove the error completely, because a setting that selects an approximate kernel has
    an error of its own.
    """
    half_error = min(oracle.output_error(case), 1) / 2
    suspects = oracle.candidate.suspects(oracle.run(case))
    return fewest_steps(suspects, lambda steps: bool(steps) and oracle.depends_on(steps, case, half_error))


def fewest_steps(
    suspects: Iterable[Sequence[str]], repairs: Callable[[list[str]], bool], *, is_thorough: bool = True
) -> list[str]:
    """Return a minimal list of steps for which `repairs` is true, or an empty list if there is none.

    `repairs(steps)` tests whether disabling those steps removes the fault. The lists in `suspects` are tried in order.
    A single step is preferred to several. If several single steps work, the one that runs last is chosen, because the
    earlier ones only create the pattern that it rewrites. Single steps are tried only if `is_thorough`.
    """
    if repairs([]):  # the fault does not reproduce, so any step would look like the culprit
        return []
    for steps in suspects:
        found = minimal(steps, repairs) if repairs(list(steps)) else []
        if len(found) == 1:
            return found
        # Disabling one step can work even if disabling all of them does not.
        for step in reversed(steps if is_thorough else []):
            if repairs([step]):
                return [step]
        if found:
            return found
    return []
