"""What `ortcheck tune` prints."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from ortcheck.report.render.terminal.screen import BLANK, Line, wrap
from ortcheck.results import SESSION, Candidate, Tuning


def tuning(tuned: Tuning, folder: Path) -> Iterator[Line]:
    """The gain, then a table of all that was tried. `folder` is where the results were written."""
    yield from wrap(f"TUNED  {tuned.model}: {_gain(tuned)}", style="bold green")
    yield from wrap(f"onnxruntime {tuned.runtime.version}, timed on {tuned.sample}", indent=2)
    if tuned.culprits:
        culprits = ", ".join(tuned.culprits)
        yield from wrap(f"Default options are wrong, so all of these avoid {culprits}.", indent=2, style="red")
    yield BLANK
    yield Line(f"  {'ms':>7} {'spread':>6}  {'error':>7}  options", "dim")
    for candidate in tuned.candidates:
        yield _row(candidate)
    yield BLANK
    yield from wrap(f"Wrote {folder / SESSION}; {folder / 'tuning.json'} has it as code in five languages.")


def _gain(tuned: Tuning) -> str:
    start = tuned.candidates[0]
    chosen = next(candidate for candidate in tuned.candidates if candidate.is_chosen)
    if chosen is start:
        return "no change is faster beyond the noise"
    speedup = median(start.milliseconds) / median(chosen.milliseconds)
    return f"{speedup:.2f} times as fast with {chosen.name}"


def _row(candidate: Candidate) -> Line:
    timing = ""
    if times := candidate.milliseconds:  # wrong options are not timed
        spread = (max(times) - min(times)) / median(times)
        timing = f"{median(times):7.3g} {spread:6.0%}"
    error = "" if candidate.error is None else f"{candidate.error:.1g}"
    text = f"{timing:14}  {error:>7}  {candidate.name}"
    if candidate.state != "right":
        text += f" ({candidate.state})"
    if candidate.is_chosen:
        return Line(f"> {text}", "bold")
    return Line(f"  {text}")
