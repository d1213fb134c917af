"""Checks a file in ONNX Runtime's own `.ort` format by its outputs, as its graph cannot be read or edited.

The task's model is the `--reference` file, or else a model that only declares the inputs and outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from ortcheck.checks import workload
from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare import expected
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import DEFAULTS
from ortcheck.errors import UncheckedError
from ortcheck.results import Coverage, Finding, Severity, Stage
from ortcheck.variants.variant import Recorded

_NO_BASELINE = (
    "an .ort file is already optimized, so it needs something to be compared with; "
    "give the .onnx file that it was made from as --reference, or its outputs as --expected."
)


class OrtFormatCheck(Check):
    """The check that an `.ort` file gives the outputs of `--reference` and `--expected`, on the host or one target."""

    def __init__(self, target: str | None) -> None:
        self._target = target
        self.name = f"--target {target}" if target else ""
        self.column = target or "outputs"

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        return [cls(target) for target in (None, *task.settings.target)]

    def run(self, task: Task, earlier: Results) -> CheckResult:
        if not (task.settings.reference or task.sampling.given.expected):
            raise UncheckedError(_NO_BASELINE)
        task.progress(f"running the .ort file on {self._target or 'this machine'}")
        judgements = {against: compare(comparison) for against, comparison in self._comparisons(task)}
        if failure := next(filter(None, map(task.sampling.drawn.rejected.get, task.sampling.given.samples)), None):
            raise UncheckedError(f"one of your samples does not run on this machine ({failure.summary}).")
        coverage = SampleCoverage.of(next(iter(judgements.values())))
        differences = (largest_difference(against, [judgement]) for against, judgement in judgements.items())
        return CheckResult(
            findings=[self._finding(against, one) for against, one in judgements.items() if one.mismatches],
            judged=replace(coverage, is_for_expected_only=not task.settings.reference),
            differences=[] if self._target else list(filter(None, differences)),
            coverage=Coverage([sample.described() for sample in coverage.judged]),
        )

    def _comparisons(self, task: Task) -> Iterator[tuple[str, Comparison]]:
        """Yield the comparison with each baseline that the user gave, and that baseline's name."""
        file = task.subject.path.absolute()
        provider = Provider(self._target) if self._target else task.runtime.provider
        options = replace(task.shipped or DEFAULTS, provider=provider)
        if task.settings.reference:
            samples = task.usual_samples
            if self._target:
                affordable = workload.samples_for(task, task.runtime.machine(self._target))
                samples = [sample for sample in samples if sample in affordable]
            outcome = task.runtime.run(file, samples, options)
            results = {sample: outcome.result(sample) for sample in samples}
            yield "reference", task.comparison(Recorded(task.runtime, task.model, outputs=results), samples)
        if comparison := expected.comparison(task.sampling, options, file):
            yield "expected", comparison

    def _finding(self, against: str, judgement: Judgement) -> Finding:
        mismatch = judgement.mismatches[0]
        baseline = "the reference" if against == "reference" else "--expected"
        where = f" on {self._target}" if self._target else ""
        return Finding(
            Stage.REFERENCE if against == "reference" else Stage.MODEL,
            Severity.ERROR,
            mismatch.kind,
            DEFAULTS.level,
            message=str(mismatch),
            sample=mismatch.sample.name if mismatch.sample else None,
            explanation=(
                "An .ort file can be tied to the kind of CPU that converted it. Check the .onnx file, and convert it "
                "again with --optimization_style Runtime."
            ),
            provider=self._target,
            title=f"The .ort file fails{where}"
            if mismatch.failure
            else f"The .ort file differs from {baseline}{where}",
        )
