"""Runs a fix as the user will, before it is offered."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortcheck.graph import walk
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.judge.symptom import Symptom
from ortcheck.optimizers.interface import Choice
from ortcheck.optimizers.levels import Level, levels
from ortcheck.runtime.trial import Options, Outcome, Sample
from ortcheck.search.hunt import Bench

_TIMED_RUNS = 7


@dataclass(frozen=True)
class Proof:
    symptoms: list[Symptom]
    """Empty if the fix holds."""
    outcome: Outcome
    """Of the fix as it is to be run."""
    model: Model
    options: Options
    unoptimized: Model
    """Its graph before any fusion, with what the edits added."""


@dataclass(frozen=True)
class Prover:
    """Compares with the original, unoptimized."""

    bench: Bench
    original: Model
    samples: Sequence[Sample]
    harmless: Sequence[Symptom] = ()

    def options(self, level: Level, choice: Choice) -> Proof:
        return self._prove(self.original, [level], choice)

    def file(self, path: Path, choice: Choice) -> Proof:
        """The file is read back, and must be right at every level."""
        runtime = self.bench.runtime
        fixed = load(path, runtime.folder)
        return self._prove(fixed, list(dict.fromkeys([Level(runtime, "disable"), *levels(runtime)])), choice)

    def accepts(self, samples: Sequence[Sample]) -> int:
        """How many of these the original runs on, so that a proof can use them."""
        baseline = self.bench.judge(self.original, self.samples).baseline
        return sum(baseline.outputs(sample) is not None for sample in samples)

    def _prove(self, model: Model, ascending: Sequence[Level], choice: Choice) -> Proof:
        judge = self.bench.judge(self.original, self.samples)
        valid = [sample for sample in self.samples if judge.baseline.outputs(sample) is not None]
        outcomes = self.bench.runtime.map(lambda level: level.apply(model, valid, choice), ascending[::-1])[::-1]
        seen = (symptom for symptoms in judge.examine(outcomes) for symptom in symptoms)
        symptoms = [symptom for symptom in seen if not symptom.is_among(self.harmless)]
        unoptimized = (judge.baseline if model is self.original else outcomes[0]).graph or model
        return Proof(symptoms, outcomes[-1], model, ascending[-1].options(choice), unoptimized)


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


def milliseconds(bench: Bench, model: Model, options: Options, sample: Sample) -> float | None:
    """The best of a few runs on one thread; None if the model does not run."""
    repeats = [Sample(sample.name, sample.values) for _ in range(_TIMED_RUNS)]
    seconds = bench.runtime.run_afresh(model, repeats, options).seconds
    return round(1000 * min(seconds.values()), 3) if seconds else None
