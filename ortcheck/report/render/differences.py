"""Sentences and bars for how far the outputs were from each thing that the model was compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortcheck.results import Kind, LayerDamage, OutputDifference, Result

UPGRADE_COLUMNS = ["change", "ms"]
_MAX_BARS = 20
_FAILURES = frozenset({Kind.LOAD_ERROR, Kind.RUN_ERROR, Kind.CRASH, Kind.HANG})
_TITLES = {"unoptimized": "the unoptimized model", "expected": "--expected", "reference": "the reference"}


def title(difference: OutputDifference) -> str:
    """What was compared with."""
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
    """For a table of releases: how far the outputs are from those of the one before, and the time of a run."""
    change = "-"
    for difference in filter(_is_of_a_release, result.differences):
        change = "other" if difference.error is None else f"{difference.error:.1g}"
    return [change, "-" if result.milliseconds is None else f"{result.milliseconds:.3g}"]


def sentence(difference: OutputDifference) -> str:
    """As `Against the reference: logits is off by 0.04 of its peak; the top class agrees in 98%.`"""
    if difference.error == 0:
        return f"Against {title(difference)}: no difference."
    size = "differs in shape or in exact values"
    if difference.error is not None:
        size = f"is off by {difference.error:.2g} of its peak"
    if difference.loss is not None and difference.error is None:  # labels or detections, which have no peak
        size = f"has a loss of {difference.loss:.2g}"
    elif difference.loss is not None:
        size += f", a loss of {difference.loss:.2g}"
    if difference.limit is not None:
        size += f" (limit {difference.limit:.2g})"
    if difference.top_class_agreement is not None:
        size += f"; the top class agrees in {100 * difference.top_class_agreement:g}%"
    return f"Against {title(difference)}: {difference.output} {size}."


def for_the_terminal(result: Result) -> list[str]:
    """A tool has a line of its own there. Where a level fails, the figure of the samples that ran would mislead."""
    shown = set(_TITLES)
    if not _FAILURES.isdisjoint(result.levels.values()):
        shown.remove("unoptimized")
    return [sentence(difference) for difference in result.differences if difference.against in shown]


@dataclass(frozen=True)
class DamageBar:
    """One layer's damage, as a percentage of the chart's width."""

    layer: LayerDamage
    width: float


def bars(layers: Sequence[LayerDamage]) -> list[DamageBar]:
    """For the worst layers, which come first. A damage without a size fills the width."""
    shown = layers[:_MAX_BARS]
    widest = max(layer.damage or 0 for layer in shown) or 1
    return [DamageBar(layer, 100 if layer.damage is None else round(100 * layer.damage / widest, 1)) for layer in shown]
