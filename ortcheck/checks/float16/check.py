"""Checks that a model gives correct results when it really computes in float16.

ONNX Runtime's CPU provider computes most float16 nodes in float32, which hides overflow and rounding errors. This check
therefore forces every float16 tensor to be rounded, and compares the outputs with a float32 run. A float32 model is
converted first if `--tool float16` is given. A model that is float16 already is checked as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from ortcheck.checks import faults
from ortcheck.checks.base import Check
from ortcheck.checks.float16 import causes, findings, headroom, loss_limit, remedies, search
from ortcheck.checks.float16.causes import Cause, Trouble
from ortcheck.checks.float16.conversion import Float16Conversion
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.task import Task
from ortcheck.compare.comparison import Judgement
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import GROSS
from ortcheck.compare.metrics.tolerance import given_in
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph.float16_limits import LARGEST
from ortcheck.graph.model import Model
from ortcheck.results import FLOAT16_MODEL, Origin, Severity, Stage
from ortcheck.runtime import support
from ortcheck.variants.rounded import Rounded, require_rounding
from ortcheck.variants.session import Outputs
from ortcheck.variants.tool import Tool
from ortcheck.variants.tools.float16 import Float16, computes_in_half
from ortcheck.variants.variant import Variant

_MAX_BYTES_FOR_A_WARNING = 100_000_000  # with more weights, the search takes minutes, which a warning does not deserve


class Float16Check(Check):
    """The check that a model's outputs stay correct when every float16 tensor is rounded, as on a GPU."""

    converts = True

    def __init__(self, *, is_named: bool) -> None:
        self.is_requested = is_named
        self.name = "--tool float16" if is_named else "float16"
        self.column = "float16"

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        is_named = Float16.name() in task.settings.tool
        if task.settings.tool == ("none",):
            return []
        # A file that is float16 already is checked whichever tools are named, as it ships in float16.
        if computes_in_half(task.model):
            return [cls(is_named=is_named)]
        if not is_named:
            return []
        Float16.start(task.runtime)
        return [cls(is_named=True)]

    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        options = earlier.options_without_faults
        if options is None:
            return None
        task = earlier.corrected(task)
        task.progress("running it with every float16 tensor rounded")
        return _RoundedCheck.start(task, is_named=self.is_requested).result(replace(options, provider=Provider()))


@dataclass(frozen=True)
class _RoundedCheck:
    """The comparison of one model, run with float16 rounding forced, with the same model in float32."""

    task: Task
    is_named: bool
    """True if the user passed `--tool float16`."""
    conversion: Float16Conversion
    converter: Tool | None
    """ONNX Runtime's float16 converter, or None for a model that is float16 already."""
    limit: float
    """The largest loss (output error relative to the output's spread) that this model may have."""
    judgement: Judgement

    @classmethod
    def start(cls, task: Task, *, is_named: bool) -> "_RoundedCheck":
        """Convert the model if it is float32, choose its loss limit, and compare it with the float32 run.

        Raise `UncheckedError` if the comparison cannot be made on this runtime or with these samples.
        """
        runtime, model, tolerance = task.runtime, task.model, given_in(task.settings)
        # Edge-case samples are far too large or too small on purpose, so any float16 model is wrong on them.
        samples = task.usual_samples
        if not samples:
            raise UncheckedError(
                "the model ran none of the ordinary samples, and edge-case samples cannot test float16."
            )
        require_rounding(runtime)

        converter = None if computes_in_half(model) else Float16.for_model(runtime, model, samples, task.settings)
        if converter:
            conversion = Float16Conversion.of_float32(model, runtime, samples, tolerance, blocked=converter.steps())
            candidate = _converted(converter)
        else:
            conversion = Float16Conversion.of_float16(model, runtime, samples, tolerance)
            candidate = _rounded(Rounded(runtime, model))
        conversion = replace(conversion, masks=task.sampling.masks)
        if conversion.judge.baseline.run(samples).accepted(samples) != samples:
            raise UncheckedError("the model does not run with every node in float32, so there is no baseline.")

        limit = loss_limit.limit_for(conversion, conversion.judge.judge(candidate, samples))
        return cls(task, is_named, conversion, converter, limit, conversion.judge.judge(candidate, samples, limit))

    def result(self, shipped: SessionOptions) -> CheckResult:
        """Turn the comparison into the check's result. `shipped` holds the session options that users will run."""
        judgement = self.judgement
        difference = largest_difference(Stage.FLOAT16.value, [judgement])
        result = CheckResult(
            judged=self._coverage(), differences=[difference] if difference else [], is_optional=not self.is_named
        )
        if not judgement.mismatches:
            return self._passed(result, self.limit, shipped)
        if not self.task.settings.strict and loss_limit.is_trade_off(self.conversion, judgement):
            return self._passed(replace(result, findings=[findings.of_trade_off(judgement.mismatches)]), GROSS, shipped)
        return self._failed(result)

    def _coverage(self, *more: Judgement) -> SampleCoverage:
        """Return which samples agreed, differed or were inconclusive, in this comparison and in `more`."""
        return replace(SampleCoverage.of(self.judgement, *more), source=self.task.model)

    def _passed(self, result: CheckResult, limit: float, shipped: SessionOptions) -> CheckResult:
        """Complete the result of a model that is within `limit`: add its error, headroom and converted file."""
        summary = findings.summary(
            headroom.along_the_model(self.conversion),
            was_converted=self.converter is not None,
            is_named=self.is_named,
            error=self.conversion.judge.worst_error(self.judgement),
            tightest=headroom.tightest(self.conversion, limit),
        )
        result = replace(result, tool=summary)
        product = self.converter.product() if self.converter else None
        if not isinstance(product, Model):  # the levels check has run an existing float16 file with optimization
            return result
        all_in_half = search.Kept([], is_minimal=True)
        result = replace(
            result,
            files={FLOAT16_MODEL: product},
            remedies=partial(remedies.mixed_precision, self.conversion, self.converter, all_in_half, limit),
        )
        return self._also_as_shipped(result, product, limit, shipped)

    def _also_as_shipped(
        self, result: CheckResult, product: Model, limit: float, shipped: SessionOptions
    ) -> CheckResult:
        """Run the converted model with optimization enabled, as users will, and add any errors to `result`."""
        candidate = Outputs(self.task.runtime, product, shipped)
        judgement = self.conversion.judge.judge(candidate, self.conversion.samples, limit)
        result = replace(result, judged=self._coverage(judgement))
        if not judgement.mismatches:
            return result
        blamed = faults.result_as_shipped(
            self.task, faults.search_as_shipped(self.task, product, shipped), Stage.FLOAT16
        )
        errors = blamed.findings or [findings.of_shipped_run(judgement.mismatches[0])]
        return replace(result, findings=[*errors, *result.findings], reproducers=blamed.reproducers)

    def _failed(self, result: CheckResult) -> CheckResult:
        """Complete the result of a model that is wrong in float16: add the causes and a mixed-precision fix.

        The mismatches are reported even if the search for their causes cannot finish.
        """
        conversion, mismatches = self.conversion, self.judgement.mismatches
        ranges = []
        found: list[Cause] = []
        overflowing: list[Mismatch] = []
        try:
            if self.is_named or self.task.settings.strict:
                self.task.announce(findings.of_mismatches(mismatches, [], Severity.ERROR))
            self.task.progress("measuring the range of each tensor")
            ranges = headroom.along_the_model(conversion)
            overflowing = self._overflowing_on_given()
            is_asked_for = self.is_named or self.task.settings.strict or bool(overflowing)
            if not is_asked_for and conversion.wide.weight_bytes > _MAX_BYTES_FOR_A_WARNING:
                result = replace(result, notes=["--tool float16 finds the nodes that cause the float16 error."])
            elif kept := search.fewest_in_float32(conversion, self.limit, self.task.progress):
                found = causes.explain(conversion, kept.nodes)
                remedy = partial(remedies.mixed_precision, conversion, self.converter, kept, self.limit)
                result = replace(result, remedies=remedy)
            else:
                note = "No fix was found: keeping nodes in float32 did not remove the float16 error."
                result = replace(result, notes=[note])
        except UncheckedError as error:
            result = replace(result, notes=[f"The search for nodes to keep in float32 stopped early: {error}"])

        if found and not any(cause.trouble is Trouble.OVERFLOW for cause in found):
            overflowing = []  # a tensor overflows, but another cause changes the outputs
        # Without --tool float16 or --strict, only an overflow on the user's own samples is an error.
        is_error = self.is_named or self.task.settings.strict or bool(overflowing)
        severity = Severity.ERROR if is_error else Severity.WARNING
        summary = findings.summary(
            ranges, was_converted=self.converter is not None, is_named=self.is_named, causes=found
        )
        return replace(
            result, findings=findings.of_mismatches(overflowing or mismatches, found, severity), tool=summary
        )

    def _overflowing_on_given(self) -> list[Mismatch]:
        """Return the mismatches on the user's samples if a float16 tensor overflows on one of them, or else []."""
        wrong = [found for found in self.judgement.mismatches if found.sample and found.sample.origin is Origin.GIVEN]
        if not wrong or self.is_named:  # with --tool float16, every fault is an error anyway
            return []
        on_given = replace(self.conversion, samples=[found.sample for found in wrong if found.sample])
        return wrong if any(found.peak > LARGEST for found in headroom.along_the_model(on_given)) else []


def _converted(converter: Tool) -> Variant:
    """Return the converted model, set up to run with float16 rounding forced.

    If conversion fails, or its result does not load, return a variant that reproduces the failure. Raise
    `UncheckedError` if the result only needs a feature that this runtime lacks.
    """
    product = converter.product()
    if not isinstance(product, Model):
        return converter
    unrounded = Outputs(converter.runtime, product)
    failure = unrounded.run(()).failure
    if failure and (lack := support.lack(failure)):
        raise UncheckedError(f"this runtime lacks {lack}, which the float16 model needs ({failure.summary}).")
    return unrounded if failure else _rounded(Rounded(converter.runtime, product))


def _rounded(candidate: Rounded) -> Rounded:
    """Return `candidate`, or raise `UncheckedError` if it does not load with the added rounding nodes.

    The model loads without those nodes, so the failure is not the model's fault.
    """
    if failure := candidate.run(()).failure:
        raise UncheckedError(f"the model does not load with the nodes that force float16 rounding ({failure.summary}).")
    return candidate
