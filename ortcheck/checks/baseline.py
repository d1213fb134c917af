"""Checks that the baseline is right before an optimizer is blamed for a result that differs from it.

The baseline (the unoptimized run) can be the wrong side. A kernel may be wrong only when a constant input is computed
by other nodes instead of stored as an initializer, and a tensor may overflow only when it is not fused away. So each
fault's small reproducer model is also run with its constants folded, and in a higher precision. The evidence of
`--expected` and of the kernel checks is taken from the results of earlier checks.
"""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortcheck.checks.result import Results
from ortcheck.compare.expected import limit_of
from ortcheck.compare.metrics.difference import VISIBLE, difference_of, is_flat, worst_output
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.activations import in_float32
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.graph.save import with_weights
from ortcheck.graph.widen import widened
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.search import Search, without_faults
from ortcheck.repair import folding
from ortcheck.results import Finding, Kind, Level, Origin, Severity, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

# A third run supports one of two differing results only if it is clearly closer to that one. Its distance must be
# this many times smaller than the distance between the two results.
_MIN_CLOSENESS_RATIO = 4
# A run that is further than this from a result (as a fraction of the largest absolute value) never confirms it.
_MAX_DISTANCE = 0.05


@dataclass(frozen=True)
class CrossCheck:
    """A fault search after cross-checking, with findings and notes in place of the faults that were removed."""

    search: Search
    """The search, without the faults for which no optimizer is to blame."""
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    operators_to_fold: frozenset[str] = frozenset()
    """The operator types whose kernels are right only when their constant inputs are initializers."""
    has_uniform_baseline: bool = False
    """Whether the baseline gives a uniform tensor at some fault, and `onnx.reference` does not confirm that tensor."""
    is_baseline_unsound: bool = False
    """Whether the baseline is or may be wrong, precision loss aside. Nodes after the wrong one are not judged."""


@dataclass(frozen=True)
class _Disagreement:
    """The differing outputs that the baseline and the candidate give for a fault's reproducer model."""

    fault: Fault
    baseline: Values
    candidate: Values

    @property
    def sample(self) -> Sample:
        return self.fault.case.samples[0]

    @property
    def output(self) -> str:
        """The name of the output that differs most between the baseline and the candidate."""
        return worst_output(self.baseline, self.candidate)[0]

    @property
    def is_baseline_flat(self) -> bool:
        """Whether the baseline has the same value in every element of the output that differs most."""
        return is_flat(self.baseline[self.output])

    def supports(self, side: Values, third: Values | None) -> bool:
        """Return True if the outputs `third` are close to `side` and not to the opposite side.

        `side` is either `self.baseline` or `self.candidate`. A third run that failed (None) supports neither.
        """
        if third is None:
            return False
        other = self.baseline if side is self.candidate else self.candidate
        near = min(_distance(self.baseline, self.candidate) / _MIN_CLOSENESS_RATIO, _MAX_DISTANCE)
        return _distance(third, side) <= near < _distance(third, other)


def cross_check(search: Search, earlier: Results) -> CrossCheck:
    """Remove from the search each fault in which the baseline, not the optimizer, is or may be the wrong side."""
    checked = CrossCheck(search)
    for fault in search.faults:
        if not (fault.mismatch.failure or fault.is_trade_off or fault.provider):
            with contextlib.suppress(UncheckedError):  # without evidence, the optimizer keeps the blame
                checked = _cross_check_fault(checked, fault, _run_both_sides(search, fault), earlier)
    return checked


def _run_both_sides(search: Search, fault: Fault) -> _Disagreement | None:
    """Run the fault's reproducer model as the baseline and as the candidate, and return both results.

    Return None if there is no sample, if a run fails, or if the results are too close for a third run to decide.
    """
    if not fault.case.samples:
        return None
    before = search.faults[: search.faults.index(fault)]
    candidate = without_faults(search.candidate_at(fault.mismatch.level), before)
    oracle = Oracle(search.comparison.against(candidate), fault.mismatch)
    sample = fault.case.samples[0]
    want, got = oracle.run_baseline(fault.case).outputs(sample), oracle.run(fault.case).outputs(sample)
    if want is None or got is None or _distance(want, got) <= VISIBLE:
        return None
    return _Disagreement(fault, want, got)


def _cross_check_fault(
    checked: CrossCheck, fault: Fault, disagreement: _Disagreement | None, earlier: Results
) -> CrossCheck:
    """Look for evidence that the baseline is wrong in one fault, and return `checked` updated with the outcome."""
    search = checked.search
    runtime, model = search.comparison.runtime, fault.case.model
    is_as_expected = _is_expected_only_when_optimized(search, fault, earlier)

    # If the unoptimized model gives the candidate's result once its constants are folded, a kernel is inconsistent.
    folded = disagreement and folding.folded(runtime, model, disagreement.sample, model.operators)
    if disagreement and folded:
        folded_outputs = _run(runtime, folded, disagreement.sample)
        if disagreement.supports(disagreement.candidate, folded_outputs):
            is_wrong = is_as_expected or _ignores_its_input(runtime, disagreement, folded)
            return _with_inconsistent_kernel(checked, disagreement, is_wrong=is_wrong)

    labels = tags.labels(search.model.proto, fault.nodes)
    if is_as_expected or _has_wrong_kernel(labels, earlier):
        place = labels[0] if labels else fault.mismatch.output
        note = (
            f"Optimization changes the result at {place}. "
            "No optimizer is blamed, because it is the unoptimized model that is wrong."
        )
        return replace(
            checked, search=_without_fault(search, fault), notes=[*checked.notes, note], is_baseline_unsound=True
        )

    if disagreement is None:
        return checked
    place = fault.mismatch.tensor or fault.mismatch.output
    if model.without_activation_rounding is not model:
        unrounded = _run(runtime, in_float32(model), disagreement.sample)
        if disagreement.supports(disagreement.candidate, unrounded):
            problem = f"a MatMulNBits with an accuracy_level gives wrong values in {place}"
            return _with_imprecise_baseline(checked, fault, problem)
    wider = _run_wider(runtime, model, disagreement.sample) if _differs_in_float_values(disagreement) else None
    if disagreement.supports(disagreement.candidate, wider):
        return _with_imprecise_baseline(checked, fault, f"{place} overflows or loses precision")
    if disagreement.is_baseline_flat:
        # A uniform tensor, such as all zeros, is suspicious but proves nothing, so the fault is kept.
        independent = _run_independently(model, disagreement.sample)
        if not disagreement.supports(disagreement.baseline, independent):
            return replace(checked, has_uniform_baseline=True)
    return checked


def _is_expected_only_when_optimized(search: Search, fault: Fault, earlier: Results) -> bool:
    """Return True if `--expected` shows that the optimized run is the right side of this fault.

    The fault must occur on a sample that the user gave, and every output that it reaches must match `--expected` when
    optimized but not when unoptimized.
    """
    confirmed: set[str] = set()
    for result in earlier.all:
        confirmed.update(result.right_only_as_shipped)
    mismatches = _mismatches_of_fault(search, fault)
    on_given_samples = [found for found in mismatches if found.sample and found.sample.origin is Origin.GIVEN]
    if not (confirmed and on_given_samples):
        return False
    index = search.model.index
    positions = index.holding(fault.nodes | fault.mismatch.nodes)
    reached = {name for name in index.outputs if not positions.isdisjoint(index.ancestors([name]))}
    return (reached or {found.output for found in on_given_samples}) <= confirmed


def _ignores_its_input(runtime: Runtime, disagreement: _Disagreement, folded: Model) -> bool:
    """Return True if changing the float inputs leaves the baseline's output the same but changes that of `folded`.

    `folded` is the same reproducer model with its constants folded. A baseline that ignores its input must be wrong.
    """
    values = dict(disagreement.sample.values)
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            values[name] = (1 - value / 2).astype(value.dtype)
    other, name = Sample("", values), disagreement.output
    baseline = _run(runtime, disagreement.fault.case.model, other)
    stored = _run(runtime, folded, other)
    if baseline is None or stored is None:
        return False
    is_unchanged = not difference_of(disagreement.baseline[name], baseline[name])
    return is_unchanged and _distance({name: disagreement.candidate[name]}, stored) > VISIBLE


def _has_wrong_kernel(labels: Sequence[str], earlier: Results) -> bool:
    """Return True if an earlier check found one of the named nodes wrong unoptimized, and could not rewrite it."""
    wrong = [
        found for found in earlier.errors if found.stage is Stage.MODEL and found.kind in (Kind.VALUES, Kind.SHAPE)
    ]
    is_corrected = any(result.corrected for result in earlier.all)
    return not is_corrected and any(not set(labels).isdisjoint(found.nodes) for found in wrong)


def _with_inconsistent_kernel(checked: CrossCheck, disagreement: _Disagreement, *, is_wrong: bool) -> CrossCheck:
    """Return `checked` updated for a kernel whose result depends on whether its constant inputs are folded.

    The optimizer only selected one of the kernel's two results. If the baseline's result is the right one, the fault is
    kept. If the optimized result is right, a finding against the kernel replaces the fault. If nothing decides, the
    affected samples become inconclusive. `is_wrong` says that the baseline is already known to be wrong.
    """
    fault, search = disagreement.fault, checked.search
    nodes = folding.readers_of_computed_constants(fault.case.model, fault.case.model.operators)
    operators = frozenset(node.op_type for node in nodes)
    kernel = " or ".join(sorted(operators))
    seen = (
        f"the {kernel} kernel gives a different result when its constant inputs are computed by other nodes "
        "than when they are initializers"
    )

    independent = _run_independently(fault.case.model, disagreement.sample)
    if disagreement.supports(disagreement.baseline, independent):
        return checked  # the optimizer selects the wrong result, so disabling it is a real fix
    checked = replace(checked, is_baseline_unsound=True)
    if not (is_wrong or disagreement.supports(disagreement.candidate, independent)):
        inconclusive = dict.fromkeys(
            _samples_showing(search, fault), f"{seen}, and it is unknown which result is right"
        )
        return replace(checked, search=_without_fault(search, fault, inconclusive))

    mismatch = fault.mismatch
    affected_nodes = folding.readers_of_computed_constants(search.model, operators) or nodes
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR if fault.is_error else Severity.WARNING,
        mismatch.kind,
        Level.DISABLE,
        nodes=[walk.label(node) for node in affected_nodes],
        message=f"With optimization disabled, {mismatch.output} is wrong: {seen}",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation="The node gives the right result once an optimizer has folded those constants.",
    )
    to_fold = checked.operators_to_fold | (operators if fault.is_error else frozenset())
    findings = [*checked.findings, finding]
    return replace(checked, search=_without_fault(search, fault), findings=findings, operators_to_fold=to_fold)


def _with_imprecise_baseline(checked: CrossCheck, fault: Fault, problem: str) -> CrossCheck:
    """Return `checked` with the fault replaced by a finding on the baseline's `problem`, such as an overflow.

    The baseline cannot judge the affected samples, so they are compared with a run of the whole model in a higher
    precision. A sample that this run does not confirm becomes inconclusive.
    """
    search = checked.search
    runtime, shipped = search.comparison.runtime, search.judgements[-1]
    inconclusive = {}
    for sample in _samples_showing(search, fault):
        got = shipped.candidate.outputs(sample)
        references = filter(None, _runs_in_higher_precision(runtime, search.model, sample))
        if not (got and any(_are_close(search.model, want, got) for want in references)):
            inconclusive[sample] = (
                "the unoptimized model loses precision, "
                "and a run in a higher precision does not confirm the optimized outputs"
            )
    mismatch = fault.mismatch
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR if search.policy.strict else Severity.WARNING,
        Kind.VALUES,
        Level.DISABLE,
        nodes=list(tags.labels(search.model.proto, fault.nodes)),
        message=f"With optimization disabled, {problem}",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation="A run in a higher precision agrees with the optimized result, so no optimizer is to blame.",
    )
    return replace(checked, search=_without_fault(search, fault, inconclusive), findings=[*checked.findings, finding])


def _mismatches_of_fault(search: Search, fault: Fault) -> list[Mismatch]:
    """List the search's mismatches that belong to this fault, at any of the places where it occurs."""
    at_all_sites = replace(fault.mismatch, nodes=fault.mismatch.nodes and fault.mismatch.nodes | fault.nodes)
    return [mismatch for mismatch in search.mismatches if at_all_sites.resembles(mismatch)]


def _samples_showing(search: Search, fault: Fault) -> list[Sample]:
    """List the samples on which the fault occurs or may occur.

    The samples that the first comparison skipped are included, as they were judged only with the culprits disabled.
    """
    shown = [mismatch.sample for mismatch in (fault.mismatch, *_mismatches_of_fault(search, fault)) if mismatch.sample]
    return list(dict.fromkeys([*shown, *search.judgements[-1].skipped]))


def _without_fault(search: Search, fault: Fault, inconclusive: dict[Sample, str] | None = None) -> Search:
    """Return the search without the fault and its mismatches, and with the given samples marked inconclusive."""
    gone = _mismatches_of_fault(search, fault)
    return replace(
        search,
        faults=[other for other in search.faults if other is not fault],
        mismatches=[mismatch for mismatch in search.mismatches if mismatch not in gone],
        inconclusive=search.inconclusive | (inconclusive or {}),
        excused=[*search.excused, fault],
    )


def _differs_in_float_values(disagreement: _Disagreement) -> bool:
    """Return True if the worst output differs in floating-point values, rather than in shape, type or integers.

    A run in a higher precision can only decide differences in floating-point values.
    """
    name, difference = worst_output(disagreement.baseline, disagreement.candidate)
    value = disagreement.baseline[name]
    return not difference.structural and isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _run(runtime: Runtime, model: Model, sample: Sample) -> Values | None:
    return runtime.run(model, [sample]).outputs(sample)


def _run_wider(runtime: Runtime, model: Model, sample: Sample) -> Values | None:
    """Run the model in a higher precision and return its outputs, or None if the run fails.

    float16 becomes float32. In a model without float16, float32 becomes float64.
    """
    wide, values = widened(model, sample.values)
    return _run(runtime, wide, Sample(sample.name, values, Origin.ORDINARY))


def _runs_in_higher_precision(runtime: Runtime, model: Model, sample: Sample) -> Iterator[Values | None]:
    """Yield the model's outputs with wider float types, and then those without the 8-bit rounding of MatMulNBits."""
    yield _run_wider(runtime, model, sample)
    if model.without_activation_rounding is not model:
        yield _run(runtime, in_float32(model), sample)


def _run_independently(model: Model, sample: Sample) -> Values | None:
    """Run a small model with `onnx.reference` and return its outputs, or None if that implementation cannot run it."""
    from onnx.reference import ReferenceEvaluator  # imported here because the import is slow

    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(with_weights(model)).run(None, dict(sample.values))
    except Exception:  # it raises all kinds of errors for what it does not implement
        return None
    return dict(zip(model.index.outputs, results, strict=True))


def _are_close(model: Model, want: Values, got: Values) -> bool:
    """Return True if every output in `got` is close enough to the same output in `want` to count as confirmed."""
    return all(_distance({name: want[name]}, got) <= min(limit_of(model, name), _MAX_DISTANCE) for name in want)


def _distance(want: Values, got: Values) -> float:
    """Return the max error over all outputs, relative to each one's largest absolute value. Ignore float widths."""
    return worst_output(_in_float64(want, want), _in_float64(got, want))[1].size


def _in_float64(values: Values, names: Collection[str]) -> Values:
    """Return the named values, with floating-point arrays converted to float64. A missing value becomes None."""
    converted = {name: values.get(name) for name in names}
    for name, value in converted.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            converted[name] = value.astype(np.float64)
    return converted
