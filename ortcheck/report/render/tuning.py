"""The wording and figures of `ortcheck tune` that the terminal and the HTML page share."""

from statistics import median

from ortcheck.report.render import words
from ortcheck.tuning_results import Candidate, Tuning


def gain(tuned: Tuning) -> str:
    """State the result of tuning in one clause: the speed-up and the options that give it, or why there is none."""
    start = tuned.candidates[0]
    chosen = next(candidate for candidate in tuned.candidates if candidate.is_chosen)
    if chosen is not start:
        return f"{median(start.milliseconds) / median(chosen.milliseconds):.2f} times as fast with {chosen.name}"
    if not tuned.is_conclusive:
        return "the timings vary too much to tell what is faster; run it again when the machine is quiet"
    if tuned.rewrite and tuned.rewrite.is_faster:
        return "no option is measurably faster, but a rewritten model is"
    return "no other options are measurably faster"


def time(candidate: Candidate) -> str:
    """Format a candidate's median time in milliseconds. Empty if it gave wrong results, and so was not timed."""
    return f"{median(candidate.milliseconds):.3g}" if candidate.milliseconds else ""


def spread(candidate: Candidate) -> str:
    """Format the gap between a candidate's fastest and slowest round, as a percentage of its median."""
    times = candidate.milliseconds
    return f"{(max(times) - min(times)) / median(times):.0%}" if times else ""


def error(tuned: Tuning, candidate: Candidate) -> str:
    """Format a candidate's error: absolute if `--atol` was given, otherwise relative to the largest output value."""
    value = candidate.error if tuned.atol is None else candidate.absolute_error
    return "" if value is None else f"{value:.1g}"


def about_errors(tuned: Tuning) -> str:
    """Return the sentence that explains the error column of the table."""
    unit = "relative to the output's largest value" if tuned.atol is None else "absolute like --atol"
    if not tuned.given_samples:
        return f"The error is the largest on {words.count(tuned.invented_samples, 'generated sample')}, {unit}."
    given = words.count(tuned.given_samples, "given sample")
    others = words.count(tuned.invented_samples, "generated sample")
    return f"The error is the largest on {given}, {unit}. Each row was also checked on {others}."


def rewrite(tuned: Tuning) -> str:
    """State how fast the model runs when rewritten for more fusions. Empty if no rewrite was timed."""
    if tuned.rewrite is None:
        return ""
    times = tuned.rewrite.milliseconds
    if not (times["original"] and times["rewritten"]):
        return ""
    speed = median(times["original"]) / median(times["rewritten"])
    text = f"Rewritten to allow more fusions, the model runs at {speed:.0%} of this speed"
    return f"{text}." if tuned.rewrite.is_faster else f"{text}, which is no measurable gain."


def share(tuned: Tuning, milliseconds: float) -> float:
    """Return a time as a percentage of the total time of all nodes."""
    total = sum(operator.milliseconds for operator in tuned.operators)
    return round(100 * milliseconds / total, 1) if total else 0
