"""Cross-checks the unoptimized run before an optimizer is blamed for differing from it.

The baseline has faults of its own. A kernel may be wrong only if an operand is not a stored constant, and a tensor
may overflow only if it is not fused away. So each fault's small model is also run on folded constants, and in a
wider precision. `--expected` and the lowerings have had their say in earlier checks.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ortcheck.checks.result import Results
from ortcheck.compare.expected import limit_of
from ortcheck.compare.metrics.difference import VISIBLE, difference_of, is_flat, worst_output
from ortcheck.compare.mismatch import Mismatch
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

_MUCH_NEARER = 4  # times, for a third run to be on one side
_MAX_DISTANCE = 0.05  # of the peak; a run that is further away is on neither side


@dataclass(frozen=True)
class CrossCheck:
    """A search without the faults for which no optimizer is to blame, and what takes their place."""

    search: Search
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    operators_to_fold: frozenset[str] = frozenset()
    """The operators whose kernels are right only on stored constants."""
    has_blank_baseline: bool = False
    is_baseline_unsound: bool = False
    """Whether it is or may be wrong by more than a loss of precision. The nodes after that are then not judged."""


@dataclass(frozen=True)
class _Dispute:
    """What the baseline and the candidate give for a fault's small model."""

    fault: Fault
    baseline: Values
    candidate: Values

    @property
    def sample(self) -> Sample:
        return self.fault.case.samples[0]

    @property
    def output(self) -> str:
        """The one that differs most."""
        return worst_output(self.baseline, self.candidate)[0]

    @property
    def is_baseline_flat(self) -> bool:
        return is_flat(self.baseline[self.output])

    def is_with(self, side: Values, third: Values | None) -> bool:
        """Return True if a third run agrees with one side, and not with the other."""
        if third is None:
            return False
        other = self.baseline if side is self.candidate else self.candidate
        near = min(_distance(self.baseline, self.candidate) / _MUCH_NEARER, _MAX_DISTANCE)
        return _distance(third, side) <= near < _distance(third, other)


def cross_check(search: Search, earlier: Results) -> CrossCheck:
    """Remove the faults in which it is the baseline that is wrong, or in which that cannot be ruled out."""
    checked = CrossCheck(search)
    for fault in search.faults:
        if not (fault.mismatch.failure or fault.is_trade_off or fault.provider):
            with contextlib.suppress(UncheckedError):  # without evidence, the fault stands
                checked = _examined(checked, fault, _dispute(search, fault), earlier)
    return checked


def _dispute(search: Search, fault: Fault) -> _Dispute | None:
    """Run the small model on both sides. None if they differ by too little for a third run to tell."""
    if not fault.case.samples:
        return None
    before = search.faults[: search.faults.index(fault)]
    candidate = without_faults(search.candidate_at(fault.mismatch.level), before)
    oracle = Oracle(search.comparison.against(candidate), fault.mismatch)
    sample = fault.case.samples[0]
    want, got = oracle.run_baseline(fault.case).outputs(sample), oracle.run(fault.case).outputs(sample)
    if want is None or got is None or _distance(want, got) <= VISIBLE:
        return None
    return _Dispute(fault, want, got)


def _examined(checked: CrossCheck, fault: Fault, dispute: _Dispute | None, earlier: Results) -> CrossCheck:
    search = checked.search
    runtime, model = search.comparison.runtime, fault.case.model
    is_as_expected = _is_as_expected(search, fault, earlier)

    folded = dispute and folding.folded(runtime, model, dispute.sample, model.operators)
    if dispute and folded and dispute.is_with(dispute.candidate, _run(runtime, folded, dispute.sample)):
        return _with_inconsistent_kernel(
            checked, dispute, is_wrong=is_as_expected or _ignores_its_input(runtime, dispute, folded)
        )

    labels = tags.labels(search.model.proto, fault.nodes)
    if is_as_expected or _has_wrong_kernel(labels, earlier):
        place = labels[0] if labels else fault.mismatch.output
        note = f"Optimization changes the result at {place}. No optimizer is blamed, as the unoptimized run is wrong."
        return replace(checked, search=_without(search, fault), notes=[*checked.notes, note], is_baseline_unsound=True)

    if dispute is None:
        return checked
    wider = _run_wider(runtime, model, dispute.sample) if _is_matter_of_precision(dispute) else None
    if dispute.is_with(dispute.candidate, wider):
        return _with_imprecise_baseline(checked, fault)
    if dispute.is_baseline_flat and not dispute.is_with(dispute.baseline, _run_independently(model, dispute.sample)):
        return replace(checked, has_blank_baseline=True)
    return checked


def _is_as_expected(search: Search, fault: Fault, earlier: Results) -> bool:
    """Return True if the fault shows on the user's samples, in outputs that are as expected only when optimized."""
    confirmed = {name for result in earlier.all for name in result.right_only_as_shipped}
    showing = [found for found in _showing(search, fault) if found.sample and found.sample.origin is Origin.GIVEN]
    if not (confirmed and showing):
        return False
    index = search.model.index
    positions = index.holding(fault.nodes | fault.mismatch.nodes)
    reached = {name for name in index.outputs if not positions.isdisjoint(index.ancestors([name]))}
    return (reached or {found.output for found in showing}) <= confirmed


def _ignores_its_input(runtime: Runtime, dispute: _Dispute, folded: Model) -> bool:
    """Return True if other input values change the result on stored constants, and not the baseline's."""
    values = dict(dispute.sample.values)
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            values[name] = (1 - value / 2).astype(value.dtype)
    other, name = Sample("", values), dispute.output
    baseline, stored = (_run(runtime, model, other) for model in (dispute.fault.case.model, folded))
    if baseline is None or stored is None:
        return False
    is_unchanged = not difference_of(dispute.baseline[name], baseline[name])
    return is_unchanged and _distance({name: dispute.candidate[name]}, stored) > VISIBLE


def _has_wrong_kernel(labels: Sequence[str], earlier: Results) -> bool:
    """Return True if one of these nodes was found to be wrong unoptimized, and could not be rewritten."""
    wrong = [
        found for found in earlier.errors if found.stage is Stage.MODEL and found.kind in (Kind.VALUES, Kind.SHAPE)
    ]
    is_corrected = any(result.corrected for result in earlier.all)
    return not is_corrected and any(not set(labels).isdisjoint(found.nodes) for found in wrong)


def _with_inconsistent_kernel(checked: CrossCheck, dispute: _Dispute, *, is_wrong: bool) -> CrossCheck:
    """The kernel gives two results for the same operands, so the optimizer only chose between them.

    `is_wrong` says that the baseline's result is already known to be the wrong one.
    """
    fault, search = dispute.fault, checked.search
    nodes = folding.readers_of_computed_constants(fault.case.model, fault.case.model.operators)
    operators = frozenset(node.op_type for node in nodes)
    kernel = " or ".join(sorted(operators))
    seen = f"the {kernel} kernel gives another result when its constant operands are computed, and not stored"

    independent = _run_independently(fault.case.model, dispute.sample)
    if dispute.is_with(dispute.baseline, independent):
        return checked  # the optimizer leads to the wrong one, and switching it off is a true fix
    checked = replace(checked, is_baseline_unsound=True)
    if not (is_wrong or dispute.is_with(dispute.candidate, independent)):
        doubts = dict.fromkeys(_samples_showing(search, fault), f"{seen}, and nothing tells which is right")
        return replace(checked, search=_without(search, fault, doubts))

    mismatch = fault.mismatch
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR if fault.is_error else Severity.WARNING,
        mismatch.kind,
        Level.DISABLE,
        nodes=[walk.label(node) for node in folding.readers_of_computed_constants(search.model, operators) or nodes],
        message=f"With optimization off, {mismatch.output} is wrong: {seen}",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation="Where an optimizer folds those constants, this node is right.",
    )
    to_fold = checked.operators_to_fold | (operators if fault.is_error else frozenset())
    findings = [*checked.findings, finding]
    return replace(checked, search=_without(search, fault), findings=findings, operators_to_fold=to_fold)


def _with_imprecise_baseline(checked: CrossCheck, fault: Fault) -> CrossCheck:
    """Judge the affected samples against the whole model in a wider precision, as the baseline cannot."""
    search = checked.search
    runtime, shipped = search.comparison.runtime, search.judgements[-1]
    doubts = {}
    for sample in _samples_showing(search, fault):
        want, got = _run_wider(runtime, search.model, sample), shipped.candidate.outputs(sample)
        if not (want and got and _are_close(search.model, want, got)):
            doubts[sample] = "the unoptimized model loses its precision, and a wider run does not confirm the outputs"
    mismatch = fault.mismatch
    finding = Finding(
        Stage.MODEL,
        Severity.ERROR if search.policy.strict else Severity.WARNING,
        Kind.VALUES,
        Level.DISABLE,
        nodes=list(tags.labels(search.model.proto, fault.nodes)),
        message=f"With optimization off, {mismatch.tensor or mismatch.output} overflows or loses its precision",
        sample=mismatch.sample.name if mismatch.sample else None,
        explanation="A run in a wider precision agrees with the optimized result, so no optimizer is to blame.",
    )
    return replace(checked, search=_without(search, fault, doubts), findings=[*checked.findings, finding])


def _showing(search: Search, fault: Fault) -> list[Mismatch]:
    """List the mismatches that are this fault, at any of its sites."""
    at_all_sites = replace(fault.mismatch, nodes=fault.mismatch.nodes and fault.mismatch.nodes | fault.nodes)
    return [mismatch for mismatch in search.mismatches if at_all_sites.resembles(mismatch)]


def _samples_showing(search: Search, fault: Fault) -> list[Sample]:
    """Include those that the first comparison skipped: they were judged only with the culprits switched off."""
    shown = [mismatch.sample for mismatch in (fault.mismatch, *_showing(search, fault)) if mismatch.sample]
    return list(dict.fromkeys([*shown, *search.judgements[-1].skipped]))


def _without(search: Search, fault: Fault, doubts: dict[Sample, str] | None = None) -> Search:
    gone = _showing(search, fault)
    return replace(
        search,
        faults=[other for other in search.faults if other is not fault],
        mismatches=[mismatch for mismatch in search.mismatches if mismatch not in gone],
        doubts=search.doubts | (doubts or {}),
        excused=[*search.excused, fault],
    )


def _is_matter_of_precision(dispute: _Dispute) -> bool:
    """A wider precision says nothing about shapes, types or integers."""
    name, difference = worst_output(dispute.baseline, dispute.candidate)
    value = dispute.baseline[name]
    return not difference.structural and isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _run(runtime: Runtime, model: Model, sample: Sample) -> Values | None:
    return runtime.run(model, [sample]).outputs(sample)


def _run_wider(runtime: Runtime, model: Model, sample: Sample) -> Values | None:
    """Run a model with float32 for float16 or, if it has none, with float64 for float32."""
    wide, values = widened(model, sample.values)
    return _run(runtime, wide, Sample(sample.name, values, Origin.ORDINARY))


def _run_independently(model: Model, sample: Sample) -> Values | None:
    """Run a small model in onnx's numpy implementation. None if that lacks one of its operators."""
    from onnx.reference import ReferenceEvaluator  # only now, as the import takes a while

    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(with_weights(model)).run(None, dict(sample.values))
    except Exception:  # it raises all kinds of errors for what it does not implement
        return None
    return dict(zip(model.index.outputs, results, strict=True))


def _are_close(model: Model, want: Values, got: Values) -> bool:
    return all(_distance({name: want[name]}, got) <= min(limit_of(model, name), _MAX_DISTANCE) for name in want)


def _distance(want: Values, got: Values) -> float:
    """Return the worst error as a share of the peak. Floats of different widths are compared by value."""
    return worst_output(_in_float64(want, want), _in_float64(got, want))[1].size


def _in_float64(values: Values, names: Collection[str]) -> Values:
    converted = {name: values.get(name) for name in names}
    for name, value in converted.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            converted[name] = value.astype(np.float64)
    return converted
