"""Announces a failing verdict as soon as an error is certain, and keeps what a report needs if the user then stops."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import CheckedFile
from ortcheck.pipeline import verdict
from ortcheck.progress import Announcement, Progress
from ortcheck.report.render import words
from ortcheck.results import Finding, Severity


@dataclass
class EarlyVerdict:
    """The results of the checks that have finished, and the errors that the running check has announced."""

    subject: CheckedFile
    progress: Progress
    finished: dict[object, CheckResult] = field(default_factory=dict)
    _latest: list[Finding] = field(default_factory=list)
    _finished_before_latest: int = 0
    _announced: str | None = None

    def announce(self, findings: Sequence[Finding]) -> None:
        """Record a check's findings so far, and tell the user if they settle or change the verdict."""
        marked = map(self.subject.accepted.marked, findings)
        self._latest = [finding for finding in marked if finding.severity is Severity.ERROR]
        self._finished_before_latest = len(self.finished)
        decided = verdict.decide(self.results.errors, None)
        if self._latest and decided != self._announced:
            self._announced = decided
            text = f"{decided.upper()}  {self.subject.path}: {words.titled(self._latest[0])}."
            self.progress(Announcement(f"{text} Still working on the details; Ctrl-C writes the report now."))

    @property
    def results(self) -> Results:
        """The results so far. A check that is still running counts with the errors that it has announced."""
        is_running = self._finished_before_latest == len(self.finished)
        return Results({**self.finished, None: CheckResult(findings=self._latest if is_running else ())})
