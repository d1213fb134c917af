"""Judges each rewritten region on the reference's own values, so that no error is carried from one to the next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from ortcheck.graph import unfold
from ortcheck.graph.model import Model
from ortcheck.judge import batches, noise, quantized
from ortcheck.judge.difference import EPS, Difference, compare
from ortcheck.judge.regions import Regions, can_cut, feeds, result_name
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values

_ROUNDS = 6


@dataclass(frozen=True)
class Reading:
    """What was measured at the end of one region."""

    tensor: str
    error: Difference
    noise: float = EPS
    is_wrong: bool = False


@dataclass(frozen=True)
class Verdict:
    regions: Regions
    readings: list[Reading]

    @property
    def wrong(self) -> list[Reading]:
        return [reading for reading in self.readings if reading.is_wrong]


class LocalJudge:
    """Judges optimized forms of one graph on one sample. It holds inner tensors, so do not keep it."""

    def __init__(
        self,
        runtime: Runtime,
        reference: Model,
        sample: Sample,
        known: dict[bytes, Reading],
        *,
        all_halves: bool = False,
        seconds: float = 0,
    ) -> None:
        """`known` has what was found of each rewrite before, and gains what is found now. `seconds` are one run's."""
        self._runtime, self._reference, self._sample, self._known = runtime, reference, sample, known
        self._all_halves, self._seconds, self._sizes = all_halves, seconds, dict[str, int]()
        self._values, self._asked = dict(sample.values), set(sample.values)

    def prepare(self, splits: Iterable[Regions]) -> None:
        """Fetch in one load all that judging these will need, unless that is too much."""
        needed = {name for regions in splits for name in regions.needs(self._open(regions))}
        self._sizes = batches.measure(self._runtime, self._reference, self._sample, needed, self._seconds)
        if not self._sizes:
            self._fetch(needed)

    def _fetch(self, needed: set[str]) -> None:
        if missing := needed - self._asked:
            self._asked |= missing
            # With random operators, values of two runs may not belong together.
            names = sorted(self._asked if self._reference.is_random else missing)
            self._values |= self._runtime.probe(self._reference, [self._sample], names).get(self._sample, {})

    def judge(self, regions: Regions, *, reshaped: bool) -> Verdict | None:
        """None if the regions cannot be run apart. `reshaped` says that an output's shape or type is off."""
        outputs = set(self._reference.index.outputs)
        for _ in range(_ROUNDS):
            readings = self._read(regions)
            if isinstance(readings, set):
                if not readings - outputs:
                    return None
                regions = regions.without(readings)
                continue
            wrong = {reading.tensor: reading for reading in readings if reading.is_wrong}
            # An optimizer may give an inner name another meaning. Then the next region is wrong too, or has no shape.
            renamed = {name for name, reading in wrong.items() if reading.error.mismatch and not reshaped}
            renamed |= set(regions.sources(regions.optimized, wrong)) & set(wrong)
            if not renamed - outputs:
                return self._inside_branches(Verdict(regions, readings), reshaped=reshaped)
            regions = regions.without(renamed)
        return None

    def _open(self, regions: Regions) -> list[str]:
        return [name for name, digest in regions.changed.items() if digest not in self._known]

    def _read(self, regions: Regions) -> list[Reading] | set[str]:
        """A reading for each rewritten region, or else the cuts that stand in the way."""
        blocked = []
        for targets in batches.split(regions, self._open(regions), self._sizes):
            if (obstacles := self._read_batch(regions, targets)) is not None:
                blocked.append(obstacles)
            if self._sizes:
                self._values, self._asked = dict(self._sample.values), set(self._sample.values)
        return set[str]().union(*blocked) if blocked else [self._known[digest] for digest in regions.changed.values()]

    def _read_batch(self, regions: Regions, targets: list[str]) -> set[str] | None:
        index, needs = self._reference.index, regions.needs(targets)
        self._fetch(needs)
        values, inner = self._values, needs - {*index.inputs, *index.outputs}
        if unusable := {name for name in inner if not can_cut(values.get(name))}:
            return unusable
        if not all(name in values for name in needs & set(index.outputs)):
            return set()
        model = regions.apart(regions.optimized, targets, values)
        feed = Sample("", feeds(model, values))
        results = self._runtime.run_afresh(model, [feed]).outputs(feed)
        if results is None:
            theirs = self._runtime.probe(regions.optimized, [self._sample], sorted(inner)).get(self._sample, values)
            return {name for name in inner if compare(values[name], theirs.get(name)).mismatch}
        found = self._weigh(regions, values, {name: results.get(result_name(name)) for name in targets})
        self._known |= {regions.changed[name]: reading for name, reading in found.items()}
        return None

    def _weigh(self, regions: Regions, values: Values, results: Values) -> dict[str, Reading]:
        """Noise is measured only where the error is more than the least noise could explain."""
        errors = {name: compare(values[name], result) for name, result in results.items()}
        for name, error in errors.items():
            if error.peak > 1e20:  # the reference is all zero
                errors[name] = compare(values[name], results[name], _largest_input(regions, name, values))
        readings = {name: Reading(name, error, is_wrong=bool(error.mismatch)) for name, error in errors.items()}
        doubtful = [name for name, e in errors.items() if e.flips or max(e.l2, e.peak) > noise.MARGIN * EPS]
        if rounded := [name for name in doubtful if can_cut(results[name]) and quantized.quantizers(regions, name)]:
            wrong = quantized.judge(self._runtime, regions, values, {name: results[name] for name in rounded})
            for name in rounded:
                readings[name] = Reading(name, errors[name], wrong.get(name, errors[name].peak), name in wrong)
            doubtful = [name for name in doubtful if name not in rounded or name in wrong]
        if not doubtful:
            return readings
        measured = noise.weigh(
            self._runtime, regions, {name: errors[name] for name in doubtful}, values, all_halves=self._all_halves
        )
        for name, (explained, is_wrong) in measured.items():
            readings[name] = Reading(name, errors[name], max(readings[name].noise, explained), is_wrong)
        return readings

    def _inside_branches(self, verdict: Verdict, *, reshaped: bool) -> Verdict:
        """A whole network may sit in one If. Where such a region is wrong, judge the branch taken, region by region."""
        regions, index = verdict.regions, self._reference.index
        suspect = regions.nodes(self._reference, [reading.tensor for reading in verdict.wrong])
        if not any(index.nodes[i].op_type == "If" for i in suspect):
            return verdict
        reference = take_branches(self._runtime, self._reference, self._sample)
        optimized = take_branches(self._runtime, regions.optimized, self._sample)
        if reference is self._reference:
            return verdict
        inside = LocalJudge(
            self._runtime, reference, self._sample, {}, all_halves=self._all_halves, seconds=self._seconds
        )
        inside.prepare([inner := Regions(reference, optimized)])
        return inside.judge(inner, reshaped=reshaped) or verdict


def conditions(
    runtime: Runtime, model: Model, samples: Sequence[Sample], among: Sequence[NodeProto] = ()
) -> dict[Sample, dict[str, bool]]:
    """Which way each If of the main graph goes, by the name of its first output."""
    tests = {node.output[0]: node.input[0] for node in among or model.index.nodes if node.op_type == "If"}
    found = runtime.probe(model, samples, sorted(set(tests.values()))) if tests else {}
    return {
        sample: {output: bool(values[test].all()) for output, test in tests.items()} for sample, values in found.items()
    }


def take_branches(runtime: Runtime, model: Model, sample: Sample) -> Model:
    """`model` with each If of its main graph replaced by the branch that `sample` takes."""
    taken = conditions(runtime, model, [sample]).get(sample)
    return unfold.with_branches(model, taken) if taken else model


def _largest_input(regions: Regions, target: str, values: Values) -> float:
    sources = (values.get(name) for name in regions.sources(regions.reference, [target]))
    peaks = (
        np.abs(value[np.isfinite(value)]).max(initial=0)
        for value in sources
        if can_cut(value) and value.dtype.kind == "f"
    )
    return float(max(peaks, default=0)) or 1.0
