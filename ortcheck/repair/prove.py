"""Runs a fix as the user will, before it is offered."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ortcheck.compare import evidence, trade_offs
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.session_options import SessionOptions
from ortcheck.graph import tags, walk
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.isolate.hunt import Bench
from ortcheck.results import Kind
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import QUANTIZED_OPERATORS, Level, levels

_TIMED_RUNS = 7


@dataclass(frozen=True)
class Proof:
    mismatches: list[Mismatch]
    doubt: str | None
    outcome: Outcome
    """Of the fix as it is to be run."""
    model: Model
    options: SessionOptions
    unoptimized: Model
    """Its graph before any fusion, with what the edits added."""

    @property
    def holds(self) -> bool:
        return not self.mismatches and not self.doubt


@dataclass(frozen=True)
class Prover:
    """Compares with the original, unoptimized."""

    bench: Bench
    original: Model
    samples: Sequence[Sample]
    harmless: Sequence[Mismatch] = ()

    def options(self, level: Level, choice: Choice) -> Proof:
        return self._prove(self.original, [level], choice)

    def file(self, path: Path, choice: Choice) -> Proof:
        """The file is read back, and must be right at every level once `choice` has removed the trade-offs."""
        runtime = self.bench.runtime
        fixed = load(path, runtime.folder)
        ascending = list(dict.fromkeys([Level(runtime, "disable"), *levels(runtime)]))
        proof = self._prove(fixed, ascending, choice)
        return self._as_shipped(proof, ascending[-1]) if proof.holds and choice != Choice() else proof

    def _as_shipped(self, precise: Proof, highest: Level) -> Proof:
        """Users load a file with default options. There it must run, and the trade-offs must stay trade-offs."""
        shipped = self._prove(precise.model, [highest], Choice())
        mismatches = [mismatch for mismatch in shipped.mismatches if not _may_be_traded(mismatch, self.original)]
        if not mismatches:
            baseline = self.bench.judge(self.original, self.samples).baseline
            trade_off = trade_offs.TradeOff(baseline, shipped.outcome, precise.outcome)
            too_far = trade_off.goes_too_far(list(shipped.outcome.runs), trade_offs.is_gross)
            mismatches = shipped.mismatches if too_far else []
        return replace(shipped, mismatches=mismatches, unoptimized=precise.unoptimized)

    def accepts(self, samples: Sequence[Sample]) -> int:
        """How many of these the original runs on, so that a proof can use them."""
        baseline = self.bench.judge(self.original, self.samples).baseline
        return sum(baseline.outputs(sample) is not None for sample in samples)

    def _prove(self, model: Model, ascending: Sequence[Level], choice: Choice) -> Proof:
        judge = self.bench.judge(self.original, self.samples)
        valid = [sample for sample in self.samples if judge.baseline.outputs(sample) is not None]
        outcomes = self.bench.runtime.map(lambda level: level.apply(model, valid, choice), ascending[::-1])[::-1]
        seen = (mismatch for mismatches in judge.examine(outcomes) for mismatch in mismatches)
        mismatches = [mismatch for mismatch in seen if not mismatch.is_among(self.harmless)]
        unoptimized = (judge.baseline if model is self.original else outcomes[0]).graph or model
        doubts = {sample: doubt for outcome in outcomes for sample, doubt in judge.doubts(outcome).items()}
        return Proof(
            mismatches,
            evidence.decisive_doubt(doubts, valid),
            outcomes[-1],
            model,
            ascending[-1].options(choice),
            unoptimized,
        )


def _may_be_traded(mismatch: Mismatch, model: Model) -> bool:
    """Every trade-off is in the values of quantized arithmetic."""
    operators = {node.op_type for node in walk.all_nodes(model.proto) if tags.of(node) in mismatch.nodes}
    return mismatch.kind == Kind.VALUES and (not operators or not operators.isdisjoint(QUANTIZED_OPERATORS))


def same_interface(original: Model, fixed: Model) -> bool:
    """Inputs and outputs with their types and dynamic axes, and the metadata."""
    a, b = original.proto, fixed.proto
    return (a.graph.input, a.graph.output, a.metadata_props) == (b.graph.input, b.graph.output, b.metadata_props)


def fused(original: Model, optimized: Model | None) -> dict[str, int]:
    """How many nodes of each operator the optimizer added. Those that only move data are left out."""
    if optimized is None:
        return {}
    before, after = (Counter(node.op_type for node in walk.all_nodes(m.proto)) for m in (original, optimized))
    plumbing = {"Cast", "Identity", "ReorderInput", "ReorderOutput", "Reshape", "Shape", "Squeeze", "Transpose"}
    plumbing |= {"SequenceAt", "SequenceConstruct", "Unsqueeze", "QuantizeLinear", "DequantizeLinear"}
    return {op: count for op, count in sorted((after - before).items()) if op not in plumbing}


def milliseconds(bench: Bench, model: Model, options: SessionOptions, sample: Sample) -> float | None:
    """The best of a few runs on one thread; None if the model does not run."""
    repeats = [Sample(sample.name, sample.values) for _ in range(_TIMED_RUNS)]
    seconds = bench.runtime.run_afresh(model, repeats, options).seconds
    return round(1000 * min(seconds.values()), 3) if seconds else None
