"""The sentences and figures about a tuning that the terminal and the page share."""

from statistics import median

from ortcheck.report.render import words
from ortcheck.tuning_results import Candidate, Tuning


def gain(tuned: Tuning) -> str:
    """The answer."""
    start = tuned.candidates[0]
    chosen = next(candidate for candidate in tuned.candidates if candidate.is_chosen)
    if chosen is not start:
        return f"{median(start.milliseconds) / median(chosen.milliseconds):.2f} times as fast with {chosen.name}"
    if not tuned.is_conclusive:
        return "the timings vary too much to tell what is faster; run it again when the machine is quiet"
    if tuned.rewrite and tuned.rewrite.is_faster:
        return "no option is faster beyond the noise, but a rewritten model is"
    return "no change is faster beyond the noise"


def time(candidate: Candidate) -> str:
    """In milliseconds. Wrong options are not timed."""
    return f"{median(candidate.milliseconds):.3g}" if candidate.milliseconds else ""


def spread(candidate: Candidate) -> str:
    """From the quickest round to the slowest."""
    times = candidate.milliseconds
    return f"{(max(times) - min(times)) / median(times):.0%}" if times else ""


def error(tuned: Tuning, candidate: Candidate) -> str:
    """In the unit of the user's tolerance, so that the two can be compared."""
    value = candidate.error if tuned.atol is None else candidate.absolute_error
    return "" if value is None else f"{value:.1g}"


def about_errors(tuned: Tuning) -> str:
    """What the column of errors holds."""
    unit = "as a share of the output's peak" if tuned.atol is None else "absolute like --atol"
    if not tuned.given_samples:
        return f"The error is the largest on {words.count(tuned.invented_samples, 'generated sample')}, {unit}."
    given = words.count(tuned.given_samples, "given sample")
    others = words.count(tuned.invented_samples, "invented one")
    return f"The error is the largest on {given}, {unit}. Each row is also judged on {others}."


def rewrite(tuned: Tuning) -> str:
    """What came of the model in which more sites fuse. Empty if there is none."""
    if tuned.rewrite is None:
        return ""
    times = tuned.rewrite.milliseconds
    if not (times["original"] and times["rewritten"]):
        return ""
    speed = median(times["original"]) / median(times["rewritten"])
    text = f"Rewritten so that more sites fuse, the model runs at {speed:.0%} of this speed"
    return f"{text}." if tuned.rewrite.is_faster else f"{text}: no gain beyond the noise."


def share(tuned: Tuning, milliseconds: float) -> float:
    """Of the time of all nodes, in percent."""
    total = sum(operator.milliseconds for operator in tuned.operators)
    return round(100 * milliseconds / total, 1) if total else 0
