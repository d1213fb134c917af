"""The wording and figures of `ortcheck tune` that the terminal and the HTML page share."""

from statistics import median

from ortcheck.report.render import words
from ortcheck.tuning_results import Candidate, Goal, Tuning

COLUMNS = ("p50 ms", "p95 ms", "runs/s", "load ms", "MB", "spread", "error")
_BETTER = {Goal.LATENCY: "faster", Goal.THROUGHPUT: "faster", Goal.MEMORY: "smaller", Goal.STARTUP: "quicker to start"}


def gain(tuned: Tuning) -> str:
    """State the result of tuning in one clause: the gain and the options that give it, or why there is none."""
    start = tuned.candidates[0]
    chosen = next(candidate for candidate in tuned.candidates if candidate.is_chosen)
    if chosen is not start:
        return f'"{chosen.name}" wins: {_improvement(tuned.goal, start, chosen)}'
    if tuned.was_busy:
        return "not conclusive, as other processes were using the CPU; run it again when the machine is idle"
    if not tuned.is_conclusive:
        return "not conclusive, as the measurements vary too much; run it again when the machine is idle"
    if tuned.rewrite and tuned.rewrite.is_faster:
        return "no option is measurably faster, but a rewritten model is"
    return f"no other options are measurably {_BETTER[tuned.goal]}"


def _improvement(goal: Goal, start: Candidate, chosen: Candidate) -> str:
    """Compare two candidates in the figure that is being tuned, and give any latency that is paid for it."""
    latency = median(start.milliseconds)
    if goal is Goal.LATENCY:
        return f"{latency / median(chosen.milliseconds):.2f} times as fast"
    if goal is Goal.THROUGHPUT:
        return f"{words.number(chosen.runs_per_second)} runs/s instead of {words.number(start.runs_per_second)}"
    if goal is Goal.MEMORY:
        text = f"{words.number(chosen.peak_megabytes)} MB instead of {words.number(start.peak_megabytes)}"
    else:
        text = f"the first answer after {words.number(startup(chosen))} ms instead of {words.number(startup(start))}"
    paid = words.number(median(chosen.milliseconds))
    return f"{text}, with a median latency of {paid} ms instead of {words.number(latency)}"


def startup(candidate: Candidate) -> float:
    """Return the milliseconds that a measured candidate takes to load and to answer its first request."""
    return (candidate.load_milliseconds or 0) + (candidate.first_run_milliseconds or 0)


def conditions(tuned: Tuning) -> str:
    """Describe what was measured, and on which machine."""
    samples = tuned.sample if tuned.timed_samples == 1 else f"{tuned.timed_samples} samples"
    machine = f"{tuned.cpu} ({words.count(tuned.cores or 1, 'core')})"
    requests = words.count(tuned.concurrency, "request")
    return f"onnxruntime {tuned.runtime.version} on {machine}, timed on {samples}, {requests} at a time"


def cells(tuned: Tuning, candidate: Candidate) -> list[str]:
    """Return a candidate's figures for the table's `COLUMNS`. Options that give wrong results are not measured."""
    figures = [
        median(candidate.milliseconds) if candidate.milliseconds else None,
        candidate.p95_milliseconds,
        candidate.runs_per_second,
        candidate.load_milliseconds,
        candidate.peak_megabytes,
    ]
    spread = "-" if candidate.spread is None else f"{candidate.spread:.0%}"
    return [*map(words.number, figures), spread, error(tuned, candidate)]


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
