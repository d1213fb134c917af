"""Runs a check from start to finish: scratch space, workers, the report and its folder."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from ortcheck.errors import UsageError
from ortcheck.output import folder
from ortcheck.pipeline.check import Check
from ortcheck.results import Report
from ortcheck.runtime.runner import Runtime
from ortcheck.settings import Settings


def run(
    model: Path, python: str | None, settings: Settings, out: Path | None, progress: Callable[[str], None]
) -> tuple[Report, Path | None]:
    """The report, and the folder that it was written to."""
    named = [model, *settings.inputs, *settings.expected]
    target = out or Path(f"{model.stem}.ortcheck")
    try:
        with tempfile.TemporaryDirectory(prefix="ortcheck-", ignore_cleanup_errors=True) as scratch:
            staged = Path(scratch) / "results"
            staged.mkdir()
            with contextlib.closing(
                Runtime(python, Path(scratch), jobs=settings.jobs, timeout=settings.timeout)
            ) as runtime:
                report = Report([Check(model, runtime, settings, staged, progress).run()])
            if out is None and report.exit_status != 1:
                folder.withdraw_if_outdated(target, [result.sha256 for result in report.results], named)
                return report, None
            report = Report(report.results, folder.listing(staged))
            (staged / folder.REPORT).write_text(report.to_json(), "utf-8")
            folder.publish(staged, target, named)
            return report, target
    except OSError as error:
        raise UsageError(f"cannot use the temporary folder: {error}; free some space or set TMPDIR.") from None
