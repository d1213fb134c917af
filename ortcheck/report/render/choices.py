"""Build the table that compares several conversions of one model, to help choose which to ship."""

import os
from collections.abc import Sequence

from ortcheck.report.render import words
from ortcheck.results import Result


def table(results: Sequence[Result]) -> list[list[str]]:
    """Return the header and a row for each model that shares its reference with another. Empty if none does."""
    compared = [result for result in results if result.size_bytes is not None]
    if not compared:
        return []
    folder = os.path.commonprefix([result.model for result in compared]).rpartition(os.sep)[0]  # noqa: RUF071
    has_several_runtimes = len({result.runtime for result in compared}) > 1
    rows = [["Model", "Verdict", "MB", "ms", "Loss", "Top-1", "KL"]]
    for result in compared:
        name = result.model.removeprefix(folder + os.sep) if folder else result.model
        rows.append([f"{name} on {result.runtime.version}" if has_several_runtimes else name, *_cells(result)])
    has_scores = any(row[-2] != "-" for row in rows[1:])
    return rows if has_scores else [row[:-2] for row in rows]


def _cells(result: Result) -> list[str]:
    """Return the verdict, size, time, loss, top-1 agreement and KL divergence of one model, as text."""
    cells = [str(result.verdict), words.number((result.size_bytes or 0) / 1e6), words.number(result.milliseconds)]
    figure = next((found for found in result.differences if found.against == "reference"), None)
    if figure is None:
        return [*cells, "-", "-", "-"]
    # A file of the same precision, or one under the user's tolerance, has no loss that was measured as such.
    loss = figure.loss if figure.limit_on == "loss" else figure.relative_l2
    agreement = "-" if figure.top_class_agreement is None else f"{100 * figure.top_class_agreement:g}%"
    return [*cells, "n/a" if loss is None else f"{loss:.2g}", agreement, words.number(figure.kl_divergence)]
