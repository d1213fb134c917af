"""Finds the node and the session option behind results that change between runs of one session."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx import ValueInfoProto, helper

from ortcheck.checks.serving.replay import Replay
from ortcheck.compare.mismatch import Mismatch
from ortcheck.config.session_options import NO_PREPACKING, SessionOptions
from ortcheck.graph import cut, shapes, tags, walk
from ortcheck.isolate.minimal import first, minimal
from ortcheck.results import Level
from ortcheck.runtime.trial import Sample
from ortcheck.variants import optimizers
from ortcheck.variants.session import Session

_OTHER_SAMPLES = 2  # kept beside the faulty sample, as a change of size may be what triggers the fault
_MAX_NODES = 12  # a longer list of nodes would not help the reader
_ROUNDS_FOR_A_RACE = 10  # a race does not show in every run, so the search repeats the samples more often


@dataclass(frozen=True)
class Variation:
    """A result that changes between runs, with its location and the options that stop it."""

    mismatch: Mismatch
    nodes: frozenset[int]
    """The tags of the fewest consecutive nodes that show the change."""
    needs_threads: bool
    """True for a race, and False if a single-threaded session is affected too."""
    options: SessionOptions | None = None
    """Session options with which the results repeat. None if there are none."""
    setting: str | None = None
    """The option that differs, as `session.json` names it."""
    culprits: tuple[str, ...] = ()


def of_race(replay: Replay, mismatch: Mismatch, nodes: frozenset[int]) -> Variation:
    """Return the variation for a race between a session's own threads, whose remedy is to use one thread."""
    return Variation(mismatch, nodes, True, replay.options.on_one_thread(), "intra_op_threads=1")


def explain(replay: Replay, mismatch: Mismatch) -> Variation:
    """Find the node behind a mismatch of the served session, and the cheapest session option that removes it."""
    others = [sample for sample in replay.samples if sample is not mismatch.sample]
    few = replace(replay, samples=[*filter(None, [mismatch.sample]), *others[:_OTHER_SAMPLES]], extras=())
    for sequence in (few.on_one_thread(), replay.on_one_thread()):
        if sequence.varies():
            return _with_options(Variation(mismatch, _locate(sequence), needs_threads=False), sequence, replay.options)

    repeated = replace(few, rounds=_ROUNDS_FOR_A_RACE)
    nodes = _locate(repeated) if repeated.varies() else frozenset()
    if replay.concurrency > 1 and repeated.with_options(replay.options.on_one_thread()).varies():
        return Variation(mismatch, nodes, needs_threads=True)  # the requests race, which no option prevents
    return of_race(replay, mismatch, nodes)


def _locate(replay: Replay) -> frozenset[int]:
    """Bisect for the shortest run of consecutive nodes whose results vary, and return their tags.

    One node may not be enough, as when two nodes wrongly share a buffer. If it takes many, only the last is returned.
    """
    index = replay.model.index
    if not index.working:
        return frozenset()
    end = first(len(index.working), lambda length: _varies_alone(replay, index.working[:length]))
    length = first(end, lambda length: _varies_alone(replay, index.working[end - length : end]))
    needed = index.working[end - length : end] if length <= _MAX_NODES else index.working[end - 1 : end]
    return tags.within(index.nodes[position] for position in needed)


def _varies_alone(replay: Replay, nodes: Sequence[int]) -> bool:
    """Return True if the nodes at these positions vary between runs when they run alone, on their real inputs."""
    model, index = replay.model, replay.model.index
    inputs, _ = cut.boundary(model, nodes)
    ends = []
    for name in walk.outputs_of(index.nodes[position] for position in nodes):
        if name in index.outputs or max(index.consumers.get(name, ()), default=-1) > nodes[-1]:
            ends.append(ValueInfoProto(name=name))
    samples = []
    for sample, values in replay.runtime.probe(model, replay.samples, inputs).items():
        if all(name in values for name in inputs):
            samples.append(Sample(sample.name, {name: values[name] for name in inputs}, sample.origin))
    if not (ends and samples):
        return False
    declared = []
    for name in inputs:  # inferred shapes are kept, as ONNX Runtime plans its buffers by them
        known = model.type_of(name)
        declared.append(helper.make_value_info(name, known) if known else shapes.declare(name, samples[0].values[name]))
    piece = model.derive(cut.extract(model, nodes, declared, ends))
    return replace(replay, model=piece, samples=samples, tolerance=None).varies()


def _with_options(variation: Variation, sequence: Replay, deployed: SessionOptions) -> Variation:
    """Add the first change to the `deployed` options with which the single-threaded `sequence` repeats its results."""

    def repeats(options: SessionOptions) -> bool:
        return not sequence.with_options(options).on_one_thread().varies()

    for setting, options in _memory_settings(sequence, deployed):
        if options != deployed and repeats(options):
            return replace(variation, options=options, setting=setting)

    session = Session(sequence.runtime, sequence.model, deployed, is_exact=True)
    for steps in session.suspects(session.run(())):
        if repeats(deployed.without(steps)):
            culprits = minimal(steps, lambda some: repeats(deployed.without(some)))
            return replace(variation, options=deployed.without(culprits), culprits=tuple(culprits))
    unoptimized = replace(deployed, level=Level.DISABLE)
    return replace(variation, options=unoptimized, setting="level=disable") if repeats(unoptimized) else variation


def _memory_settings(replay: Replay, options: SessionOptions) -> Iterator[tuple[str, SessionOptions]]:
    """Yield the options that keep a session from carrying memory from run to run, the cheapest first."""
    yield "enable_mem_pattern=false", replace(options, has_mem_pattern=False)
    yield "enable_cpu_mem_arena=false", replace(options, has_arena=False)
    if optimizers.can_switch_off(replay.runtime):
        yield f"{NO_PREPACKING}=1", options.with_entry(NO_PREPACKING, "1")
    neither = replace(options, has_mem_pattern=False, has_arena=False)
    yield "enable_mem_pattern=false and enable_cpu_mem_arena=false", neither
