"""Describe how far the model's outputs were from each baseline, in sentences, table cells and chart bars."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.report.render import words
from ortcheck.results import Kind, LayerDamage, OutputDifference, Result, Stage, Verdict, percent

UPGRADE_COLUMNS = ["change", "ms", "load ms", "MB"]
_MAX_BARS = 20
_FAILURES = frozenset({Kind.LOAD_ERROR, Kind.RUN_ERROR, Kind.CRASH, Kind.HANG})
_TITLES = {"unoptimized": "the unoptimized model", "expected": "--expected", "reference": "the reference"}


def title(difference: OutputDifference) -> str:
    """Name the baseline that a difference was measured against."""
    if _is_of_a_release(difference):
        return f"onnxruntime {difference.against}"
    return _TITLES.get(difference.against) or f"the {difference.against} result"


def _is_of_a_release(difference: OutputDifference) -> bool:
    return difference.against[:1].isdigit()


def compares_releases(results: Sequence[Result]) -> bool:
    """Return True if some result has a time or a figure from the comparison with another release."""
    is_timed = any(result.milliseconds and result.size_bytes is None for result in results)
    return is_timed or any(_is_of_a_release(difference) for result in results for difference in result.differences)


def upgrade_cells(result: Result) -> list[str]:
    """Return the cells of `UPGRADE_COLUMNS`: the output change since the previous release, the times and the memory."""
    change = "-"
    for difference in filter(_is_of_a_release, result.differences):
        change = "other" if difference.error is None else f"{difference.error:.1g}"
    costs = (result.cost.load_milliseconds, result.cost.peak_megabytes) if result.cost else (None, None)
    return [change, *map(words.number, (result.milliseconds, *costs))]


def sentence(difference: OutputDifference, *, is_rounding: bool = False) -> str:
    """Describe a difference, as `Compared with the reference: max error in logits is 4% of its largest value.`"""
    start = (
        "Optimized, compared with unoptimized:"
        if difference.against == "unoptimized"
        else f"Compared with {title(difference)}:"
    )
    if difference.error == 0:
        return f"{start} the outputs are identical."
    limit = difference.limit
    figures = []
    is_judged_by_loss = difference.limit_on == "loss" and difference.loss is not None
    if difference.error is not None and not is_judged_by_loss:
        figure = f"max error in {difference.output} is {percent(difference.error)} of its largest value"
        if limit is not None and difference.limit_on == "error":
            figure += f" (limit {percent(limit)})"
        elif is_rounding:
            figure += ", which rounding explains"
        figures.append(figure)
    if difference.loss is not None:
        measure = "" if difference.error is None else " (RMS error / standard deviation)"  # labels have neither
        figure = f"the loss{measure} in {difference.output} is {difference.loss:.2g}"
        if limit is not None and difference.limit_on == "loss":
            figure += f" (limit {limit:.2g})"
        figures.append(figure)
    if not figures:
        figures.append(f"{difference.output} differs in its shape, its labels or its NaNs")
    if difference.top_class_agreement is not None:
        figures.append(f"the top class agrees in {100 * difference.top_class_agreement:g}% of rows")
    return f"{start} {'; '.join(figures)}."


def for_the_terminal(result: Result) -> list[str]:
    """Return the sentences about differences that the terminal shows.

    Offline tools have their own lines. The difference from the unoptimized model is left out if a level has an error,
    as the finding gives it.
    """
    shown = set(_TITLES)
    if not _FAILURES.isdisjoint(result.levels.values()) or any(
        error.stage == Stage.SESSION for error in words.errors(result)
    ):
        shown.remove("unoptimized")
    has_other_cause = any(
        found.stage == Stage.SESSION or (found.stage, found.kind) == (Stage.MODEL, Kind.VALUES)
        for found in result.findings
    )
    is_rounding = result.verdict == Verdict.PASS and not has_other_cause
    differences = [difference for difference in result.differences if difference.against in shown]
    return [
        sentence(one, is_rounding=is_rounding and one.against == "unoptimized" and one.limit is None)
        for one in differences
    ]


@dataclass(frozen=True)
class DamageBar:
    """One layer's bar in the chart of errors by layer. `width` is a percentage."""

    layer: LayerDamage
    width: float


def bars(layers: Sequence[LayerDamage]) -> list[DamageBar]:
    """Return the chart bars for the worst layers, which come first in `layers`. A NaN fills the whole width."""
    shown = layers[:_MAX_BARS]
    widest = max(layer.damage or 0 for layer in shown) or 1
    return [DamageBar(layer, 100 if layer.damage is None else round(100 * layer.damage / widest, 1)) for layer in shown]
