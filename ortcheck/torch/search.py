"""Tries each export strategy in turn, until one produces a file that matches PyTorch."""

import logging
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from ortcheck.api import Report
from ortcheck.results import Kind, Stage
from ortcheck.torch import child_process, divergence
from ortcheck.torch.attempts import ExportAttempt, Exporter, Strategy
from ortcheck.torch.targets import Targets
from ortcheck.torch.verify import Verifier, first_error, why_not
from ortcheck.torch.workarounds import Workaround

logger = logging.getLogger(__name__)


class ExportError(RuntimeError):
    """The error raised when the module cannot be exported to a file that matches PyTorch.

    If strategies were tried, the message has one line for each, with the reason why it failed.
    """


@dataclass(frozen=True)
class Exported:
    """An exported file that matches PyTorch, with the report of its check."""

    file: Path
    report: Report
    notes: list[str]
    """Notes for the user on which strategy and fixes produced the file, and which strategies failed."""


@dataclass(frozen=True)
class ExportSearch:
    """The search for an export strategy that gives a correct ONNX file for one module."""

    exporter: Exporter
    verifier: Verifier
    targets: Targets
    timeout: float

    def first_that_matches(self, strategies: Sequence[Strategy], name: str) -> Exported:
        """Export with each of `strategies` in turn, and return the first file that matches PyTorch.

        The file is called `name`, and is in a new temporary folder. Raises `ExportError` if every strategy fails.
        """
        needed: set[Workaround] = set()
        failures: dict[Strategy, str] = {}
        for planned in strategies:
            # Skip a strategy that differs from a failed one only in workarounds that do not affect this model.
            if planned.limited_to(needed) in failures:
                continue
            logger.info("trying %s", planned)
            start = time.perf_counter()
            file = Path(tempfile.mkdtemp(dir=self.verifier.folder)) / name
            attempt = self._attempt_in_child(planned, file)
            needed |= attempt.needed
            strategy = planned.limited_to(needed)

            failure = attempt.failure
            if failure is None:
                report, fix_notes = self.verifier.check_and_fix(file)
                if self.verifier.accepts(file, report):
                    logger.info("%s: matched in %.1f s", strategy, time.perf_counter() - start)
                    notes = [f"Exported by {strategy}.", *attempt.notes, *fix_notes, *_history(strategy, failures)]
                    return Exported(file, report, notes)
                failure = self._explain(report, planned)
            logger.info("%s: failed in %.1f s: %s", strategy, time.perf_counter() - start, failure)
            failures[strategy] = failure
            shutil.rmtree(file.parent, ignore_errors=True)
        raise self._nothing_works(failures)

    def _attempt_in_child(self, strategy: Strategy, file: Path) -> ExportAttempt:
        """Export to `file` in a child process, and return a failed attempt if the process crashes or times out."""
        try:
            return child_process.run(partial(self.exporter.attempt, strategy, file), self.timeout)
        except child_process.StoppedError as error:
            return ExportAttempt(needed=set(), failure=f"it {error}")

    def _explain(self, report: Report, strategy: Strategy) -> str:
        """Return a one-line reason why an exported file did not pass its check.

        For an output with wrong values or a wrong shape, the reason also names the first line of the user's model at
        which the file diverges from PyTorch, if that line can be found.
        """
        reason = why_not(report)
        result, finding = first_error(report)
        if finding is None or finding.stage is not Stage.MODEL or finding.kind not in (Kind.VALUES, Kind.SHAPE):
            return reason
        sample = next((sample for sample in self.verifier.samples if sample.name == finding.sample), None)
        if sample is None or result.runtime.version not in self.targets.by_version:
            return reason
        with self.targets.opened(result.runtime.version) as runtime:
            place = divergence.describe(self.exporter, strategy, sample, runtime, self.timeout)
        return f"{reason}. It first diverges from PyTorch {place}" if place else reason

    def _nothing_works(self, failures: dict[Strategy, str]) -> ExportError:
        """Build the `ExportError` that lists each strategy that was tried and why it failed."""
        module = self.exporter.call.module
        name = type(module).__name__
        advice = ""
        if isinstance(module, torch.jit.ScriptModule):
            name = module.original_name
            advice = " Most workarounds do not apply to a traced or scripted module; pass the original module."
        lines = "".join(f"\n  {failed}: {why}" for failed, why in failures.items())
        return ExportError(f"every attempt to export {name} failed, so nothing was written.{advice} Tried:{lines}")


def _history(passed: Strategy, failures: dict[Strategy, str]) -> list[str]:
    """Return a note for each strategy that failed before the strategy `passed` succeeded.

    If turning off the dynamo exporter's optimizer made the difference, a first note says so.
    """
    notes = [f"Tried {failed}: {why}." for failed, why in failures.items()]
    with_optimizer = replace(passed, workarounds=passed.workarounds - {Workaround.NO_OPTIMIZER})
    if with_optimizer in failures:
        notes.insert(
            0,
            "The dynamo exporter's own optimizer breaks this model. "
            "If you call torch.onnx.export yourself, pass optimize=False.",
        )
    return notes
