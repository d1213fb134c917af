"""Tries each strategy of exporting in turn, until a file matches PyTorch."""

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
from ortcheck.torch import child_process, departure
from ortcheck.torch.attempts import ExportAttempt, Exporter, Strategy
from ortcheck.torch.targets import Targets
from ortcheck.torch.verify import Verifier, first_error, why_not
from ortcheck.torch.workarounds import Workaround

logger = logging.getLogger(__name__)


class ExportError(RuntimeError):
    """No strategy gave a file that passes. The message has a line for each."""


@dataclass(frozen=True)
class Exported:
    """A file that matches PyTorch."""

    file: Path
    report: Report
    notes: list[str]
    """How it was made."""


@dataclass(frozen=True)
class ExportSearch:
    """The search for a right export of one module."""

    exporter: Exporter
    verifier: Verifier
    targets: Targets
    timeout: float

    def first_that_passes(self, strategies: Sequence[Strategy], name: str) -> Exported:
        """Write a file of this name into a new folder. Raises `ExportError` if no strategy gives one that passes."""
        needed: set[Workaround] = set()
        failures: dict[Strategy, str] = {}
        for planned in strategies:
            if planned.limited_to(needed) in failures:  # it differs from a failed one only in what is of no use here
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
                if not report.exit_status:
                    logger.info("%s: passed in %.1f s", strategy, time.perf_counter() - start)
                    notes = [f"Exported by {strategy}.", *attempt.notes, *fix_notes, *_history(strategy, failures)]
                    return Exported(file, report, notes)
                failure = self._explain(report, planned)
            logger.info("%s: failed in %.1f s: %s", strategy, time.perf_counter() - start, failure)
            failures[strategy] = failure
            shutil.rmtree(file.parent, ignore_errors=True)
        raise self._nothing_works(failures)

    def _attempt_in_child(self, strategy: Strategy, file: Path) -> ExportAttempt:
        try:
            return child_process.run(partial(self.exporter.attempt, strategy, file), self.timeout)
        except child_process.StoppedError as error:
            return ExportAttempt(needed=set(), failure=f"it {error}")

    def _explain(self, report: Report, strategy: Strategy) -> str:
        """Why a file did not pass. For a wrong output, that includes where the file starts to go wrong."""
        reason = why_not(report)
        result, finding = first_error(report)
        if finding is None or finding.stage is not Stage.MODEL or finding.kind not in (Kind.VALUES, Kind.SHAPE):
            return reason
        sample = next((sample for sample in self.verifier.samples if sample.name == finding.sample), None)
        if sample is None or result.runtime.version not in self.targets.by_version:
            return reason
        with self.targets.opened(result.runtime.version) as runtime:
            place = departure.describe(self.exporter, strategy, sample, runtime, self.timeout)
        return f"{reason}. It first departs from PyTorch {place}" if place else reason

    def _nothing_works(self, failures: dict[Strategy, str]) -> ExportError:
        module = self.exporter.call.module
        name = type(module).__name__
        advice = ""
        if isinstance(module, torch.jit.ScriptModule):
            name = module.original_name
            advice = " It is already traced or scripted, which hides it from most remedies: pass the original module."
        lines = "".join(f"\n  {failed}: {why}" for failed, why in failures.items())
        return ExportError(f"no export of {name} works, so nothing was written.{advice} Tried:{lines}")


def _history(passed: Strategy, failures: dict[Strategy, str]) -> list[str]:
    """Notes on what failed before."""
    notes = [f"Tried {failed}: {why}." for failed, why in failures.items()]
    with_optimizer = replace(passed, workarounds=passed.workarounds - {Workaround.NO_OPTIMIZER})
    if with_optimizer in failures:
        notes.insert(0, "The dynamo exporter's own optimizer was the cause; torch.onnx.export needs optimize=False.")
    return notes
