"""Locates the faulty region in a converted model that does not load, or that fails on a sample."""

from ortcheck.checks.reference import fingerprints
from ortcheck.checks.reference.files import Divergence, Files
from ortcheck.checks.reference.pairing import FingerprintedModel, Pairing
from ortcheck.compare.mismatch import Mismatch
from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import first
from ortcheck.results import Origin


def locate(files: Files, mismatch: Mismatch) -> Divergence:
    """Return the region of the converted model that causes the failure in `mismatch`.

    The region runs from the last tensors that match the reference, through the first node that fails, to the next
    tensors that can be paired. If it cannot be found, the returned divergence has no location.
    """
    runtime, model, sample = files.runtime, files.converted, mismatch.sample
    index = model.index
    if sample is None or not index.working:
        return Divergence(mismatch)

    def fails(length: int) -> bool:
        return runtime.run(_head(model, length), [sample]).outputs(sample) is None

    length = first(len(index.working), fails)
    position = index.working[length - 1]
    equals = _equals(files, mismatch, _head(model, length - 1) if length > 1 else None)

    # The node that fails often comes after the one that is wrong. Guess no pairs before it, so that both are in one
    # region.
    before = walk.outputs_of(index.nodes[i] for i in index.ancestors(index.reads[position]))
    pairing = equals.with_guesses(index.outputs, never=set(before))
    ends = next_pairs(pairing, position)
    return Divergence(mismatch, pairing, ends) if ends else Divergence(mismatch)


def _equals(files: Files, mismatch: Mismatch, head: Model | None) -> Pairing:
    """Pair the tensors that have equal values in the reference and in `head`, the part of the model that runs.

    If the failure is on an edge-case sample, whose tensors may be empty, the whole models are paired on an ordinary
    sample instead.
    """
    runtime, sample = files.runtime, mismatch.sample
    assert sample
    usual = [other for other in files.by_outputs().candidate.accepted(files.samples) if other.origin is not Origin.EDGE]
    if mismatch.is_on_edge_sample and usual:
        return Pairing.of_equals(*files.sides(usual[0]))
    reference = FingerprintedModel(files.reference, fingerprints.take(runtime, files.reference, sample))
    reached = fingerprints.take(runtime, head, sample) if head else {}
    return Pairing.of_equals(reference, FingerprintedModel(files.converted, reached, runs=False))


def _head(model: Model, length: int) -> Model:
    """Return the model cut down to its first `length` non-constant nodes. It runs on the original inputs."""
    nodes = model.index.working[:length]
    read: set[str] = set()
    for i in nodes:
        read.update(model.index.reads[i])
    results = walk.outputs_of(model.index.nodes[i] for i in nodes)
    return cut.exposing(model, [name for name in results if name not in read])


def next_pairs(pairing: Pairing, position: int) -> list[str]:
    """Return the first paired tensors downstream of the converted model's node at index `position`.

    They are the ends of the regions that contain the node.
    """
    index = pairing.converted.model.index
    ends: list[str] = []
    inside = {position}
    for i in range(position, len(index.nodes)):
        if i in inside:
            for name in index.nodes[i].output:
                if name in pairing.pairs:
                    ends.append(name)
                else:
                    inside.update(index.consumers.get(name, ()))
    return ends
