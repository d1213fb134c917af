"""Checks a file in ONNX Runtime's own `.ort` format by its outputs, as its graph cannot be cut or edited.

The task's model is the `--reference` file, or else a model that only declares the inputs and outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Self

from onnx import TensorProto

from ortcheck.checks import workload
from ortcheck.checks.base import Check
from ortcheck.checks.result import CheckResult, Results, SampleCoverage
from ortcheck.checks.saved import outline
from ortcheck.checks.saved.portability import not_portable
from ortcheck.checks.task import Task
from ortcheck.checks.undefined import why_not_a_fault
from ortcheck.compare import expected
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.largest import largest_difference
from ortcheck.compare.metrics.difference import worst_output
from ortcheck.compare.metrics.loss import QUANTIZED_LIMIT
from ortcheck.compare.metrics.tolerance import given_in
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.config.provider import Provider
from ortcheck.config.session_options import DEFAULTS, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.graph.portability import tied_nodes
from ortcheck.isolate.search import find_faults
from ortcheck.results import Coverage, Finding, Kind, Level, Severity, Stage
from ortcheck.variants.session import Session
from ortcheck.variants.variant import Recorded

_NO_BASELINE = (
    "an .ort file is already optimized, so it needs something to be compared with; "
    "give the .onnx file that it was made from as --reference, or its outputs as --expected."
)
_LOWER_PRECISION = (
    "the .ort file is quantized or in float16, which may explain its difference. "
    "Give the .onnx file that it was made from as --reference, and compare that file with the original."
)
_ONLY_OUTPUTS = (
    "Only the outputs of an .ort file are compared. Optimization levels and offline tools do not apply to it."
)
_CONVERT_AGAIN = "It has operators for one kind of CPU. Convert it again with --optimization_style Runtime."
_CHECK_THE_SOURCE = (
    "The file may be outdated. If it is not, check the .onnx file that it was made from to find the cause."
)
_LOSSY_TYPES = (TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4)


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
        content = outline.read(task.subject.path, task.runtime.folder)
        _require_comparable(task, content)
        task.progress(f"running the .ort file on {self._target or 'this machine'}")
        judgements = {against: compare(comparison) for against, comparison in self._comparisons(task)}
        if failure := next(filter(None, map(task.sampling.drawn.rejected.get, task.sampling.given.samples)), None):
            raise UncheckedError(f"one of your samples does not run on this machine ({failure.summary}).")
        findings = []
        for against, judgement in judgements.items():
            if mismatch := _first_fault(task, content, against, judgement):
                findings.append(self._finding(against, mismatch, is_tied=bool(tied_nodes(content))))

        first = next(iter(judgements.values()))
        coverage = SampleCoverage.of(first)
        if not findings:  # the differences turned out to be no faults
            coverage = replace(coverage, agreed=[*coverage.agreed, *coverage.differed], differed={})
        result = CheckResult(findings, judged=replace(coverage, is_for_expected_only=not task.settings.reference))
        if self._target:
            state = findings[0].kind.value if findings else "ok"
            return replace(
                result, target=task.runtime.machine(self._target).summary({self._options(task).level: state})
            )
        if nodes := tied_nodes(content):
            findings.append(not_portable(task, nodes))
        differences = (largest_difference(against, [judgement]) for against, judgement in judgements.items())
        return replace(
            result,
            findings=findings,
            differences=list(filter(None, differences)),
            coverage=Coverage([sample.described() for sample in coverage.judged]),
            notes=[_ONLY_OUTPUTS],
        )

    def _options(self, task: Task) -> SessionOptions:
        return replace(task.shipped or DEFAULTS, provider=Provider(self._target) if self._target else Provider())

    def _comparisons(self, task: Task) -> Iterator[tuple[str, Comparison]]:
        """Yield the comparison with each baseline that the user gave, and that baseline's name."""
        file, options = task.subject.path.absolute(), self._options(task)
        if task.settings.reference:
            samples = task.usual_samples
            if self._target:
                affordable = workload.samples_for(task, task.runtime.machine(self._target))
                samples = [sample for sample in samples if sample in affordable]
            outcome = task.runtime.run(file, samples, options)
            results = {sample: outcome.result(sample) for sample in samples}
            recorded = _SavedRun(task.runtime, task.model, options, results)
            yield "reference", replace(task.comparison(recorded, samples), tolerance=given_in(task.settings))
        if comparison := expected.comparison(task.sampling, options, file):
            yield "expected", comparison

    def _finding(self, against: str, mismatch: Mismatch, *, is_tied: bool) -> Finding:
        baseline = "the reference" if against == "reference" else "--expected"
        where = f" on {self._target}" if self._target else ""
        problem = "fails" if mismatch.failure else f"differs from {baseline}"
        return Finding(
            Stage.REFERENCE if against == "reference" else Stage.MODEL,
            Severity.ERROR,
            mismatch.kind,
            DEFAULTS.level,
            message=str(mismatch),
            sample=mismatch.sample.name if mismatch.sample else None,
            explanation=_CONVERT_AGAIN if is_tied else _CHECK_THE_SOURCE,
            provider=self._target,
            title=f"The .ort file {problem}{where}",
        )


class _SavedRun(Recorded):
    """The recorded outputs of the `.ort` file. They are judged as outputs alone, on whichever machine they ran."""

    @property
    def is_on_cpu(self) -> bool:
        return True


def _require_comparable(task: Task, content: Model) -> None:
    """Raise `UncheckedError` if the file has no baseline, or if the user asked for more than its outputs can show."""
    settings = task.settings
    if not (settings.reference or task.sampling.given.expected):
        raise UncheckedError(_NO_BASELINE)
    if content.is_random:
        raise UncheckedError("its random operators cannot be seeded; check the .onnx file instead.")
    for option, is_given in {
        "--provider": task.runtime.provider.is_device,
        "--require-fusion": settings.require_fusion,
    }.items():
        if is_given:
            raise UncheckedError(f"{option} cannot be checked on an .ort file; check the .onnx file instead.")


def _first_fault(task: Task, content: Model, against: str, judgement: Judgement) -> Mismatch | None:
    """Return the first mismatch that is a fault of the file, or None if there is none.

    Raise `UncheckedError` if the difference may just be the loss of the file's lower precision.
    """
    for mismatch in judgement.mismatches:
        if mismatch.kind is not Kind.VALUES or given_in(task.settings):
            return mismatch
        if against == "reference" and _is_right_like_reference(task, judgement, mismatch):
            continue
        if _is_lossy(content) and not _is_lossy(task.model) and mismatch.effect.loss < QUANTIZED_LIMIT:
            raise UncheckedError(_LOWER_PRECISION)
        return mismatch
    return None


def _is_lossy(model: Model) -> bool:
    """Return True if the model has float16 or quantized weights."""
    return any(tensor.data_type in _LOSSY_TYPES for tensor in walk.all_tensors(model.proto))


def _is_right_like_reference(task: Task, judgement: Judgement, mismatch: Mismatch) -> bool:
    """Return True if the optimized reference gives the file's outputs on the same machine, and has no fault there.

    The reference has a graph, so rounding, trade-offs and undefined results can be told from faults in it.
    """
    sample = mismatch.sample
    assert sample
    got = judgement.candidate.outputs(sample) or {}
    for level in (Level.ALL, Level.EXTENDED, Level.BASIC, Level.DISABLE):
        session = Session(task.runtime, task.model, judgement.comparison.candidate.options).at(level)
        outputs = session.run([sample]).outputs(sample)
        if outputs and worst_output(outputs, got)[1].size <= NEGLIGIBLE:
            search = find_faults([task.comparison(session, [sample])], replace(task.policy, may_accept=True))
            are_excused = all(why_not_a_fault(search.comparison, fault) for fault in search.errors)
            return are_excused and not (search.inconclusive or search.interruption)
    return False
