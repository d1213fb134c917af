"""Decide whether a fault is an error or a warning, and whether it is a trade-off.

A trade-off is a difference that a default causes on purpose, giving up a little accuracy for speed. It is normally only
a warning, unless its error is too large.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ortcheck.compare import trade_offs
from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.loss import LossMeasure
from ortcheck.compare.mismatch import Mismatch
from ortcheck.isolate.fault import Fault, isolate
from ortcheck.progress import Progress
from ortcheck.results import Kind
from ortcheck.runtime.trial import Sample
from ortcheck.variants.variant import Setting, Variant


@dataclass(frozen=True)
class Policy:
    """The rules that decide which faults are errors and which are warnings."""

    strict: bool = False
    """Whether every fault is an error."""
    only_warns: bool = False
    """Whether every fault is only a warning, because the user did not request this comparison. `strict` wins."""
    allows_trade_offs: bool = True
    """False if accuracy-for-speed trade-offs exceed a limit that the user set, such as that of `--expected`."""
    may_accept: bool = False
    """Whether the user has accepted some known faults, so that finding an error does not settle the verdict."""

    def decides(self, faults: Sequence[Fault]) -> bool:
        """Return True if these faults settle the verdict, so that finding more cannot change it."""
        has_error = any(fault.is_error for fault in faults)
        return (self.only_warns and not self.strict) or (has_error and not self.may_accept)

    def is_error(self, mismatch: Mismatch) -> bool:
        """Return True if the mismatch counts as an error, before allowing for accuracy-for-speed trade-offs."""
        return self.strict or not (self.only_warns or mismatch.is_on_edge_sample)


def isolate_with_severity(
    comparison: Comparison, mismatch: Mismatch, highest: Variant, policy: Policy, progress: Progress
) -> Fault | None:
    """Trace a mismatch to its cause, and return the `Fault` with its severity and any setting that removes it.

    Returns None if the mismatch is harmless. `highest` is the candidate at the highest optimization level.
    """
    candidate = comparison.candidate
    has_own_limit = policy.strict or comparison.tolerance is not None
    allows_trade_offs = policy.allows_trade_offs and not has_own_limit

    def is_error(*, is_trade_off: bool) -> bool:
        return policy.is_error(mismatch) and not (is_trade_off and allows_trade_offs)

    # Look for a trade-off before isolating, because a warning needs no reproducer.
    setting = _repairing_setting(comparison, mismatch)
    is_trade_off, too_far = False, None
    if setting and setting.ends_trade_off:
        too_far = _goes_too_far(comparison, candidate.with_setting(setting), trade_offs.is_gross)
        is_trade_off = too_far is None

    fault = isolate(comparison, mismatch, highest, for_sharing=is_error(is_trade_off=is_trade_off), progress=progress)
    if fault is None:
        return None
    if not is_trade_off and _is_slight_loss(fault, candidate):
        too_far = _goes_too_far(comparison, candidate.without(fault.culprits), trade_offs.is_visible)
        is_trade_off = too_far is None

    fault = replace(fault, setting=setting, is_trade_off=is_trade_off, is_error=is_error(is_trade_off=is_trade_off))
    if too_far:  # report the sample on which the error is too large for a trade-off
        alike = filter(mismatch.resembles, compare(comparison.with_samples([too_far])).mismatches)
        fault = replace(fault, mismatch=next(alike, mismatch))
    return fault


def _repairing_setting(comparison: Comparison, mismatch: Mismatch) -> Setting | None:
    """Return the first inactive setting of the candidate that removes this wrong result, or None if none does."""
    candidate = comparison.candidate
    if mismatch.kind is not Kind.VALUES or mismatch.sample is None:
        return None
    for setting in candidate.offered_settings():
        if setting not in candidate.settings():
            judgement = compare(comparison.against(candidate.with_setting(setting)).with_samples([mismatch.sample]))
            if not any(map(mismatch.resembles, judgement.mismatches)):
                return setting
    return None


def _is_slight_loss(fault: Fault, candidate: Variant) -> bool:
    """Return True if all culprits give up accuracy on purpose, and the error on the mismatch's sample is small."""
    if fault.mismatch.kind is not Kind.VALUES or not fault.culprits:
        return False
    is_lossy = all(map(candidate.is_lossy, fault.culprits))
    return is_lossy and trade_offs.is_slight(fault.mismatch.effect)


def _goes_too_far(comparison: Comparison, precise: Variant, limit: trade_offs.Limit) -> Sample | None:
    """Return a sample on which a trade-off's error exceeds `limit`, or None if the trade-off is acceptable.

    `precise` is the candidate with the trade-off switched off.
    """
    trade_off = trade_offs.TradeOff(
        measure=LossMeasure(comparison.runtime, comparison.baseline.model),
        baseline=comparison.run_baseline(),
        lossy=comparison.run_candidate(),
        precise=comparison.against(precise).run_candidate(),
    )
    return trade_off.sample_beyond_limit(comparison.samples, limit)
