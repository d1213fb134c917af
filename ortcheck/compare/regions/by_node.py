"""Compares two ONNX Runtime releases node by node, feeding each node the values that the older release computed.

Comparing outputs is not enough, because rounding alone moves those of a correct speech model by half their norm.
"""

from collections.abc import Iterator
from dataclasses import replace

from ortcheck.compare.comparison import Comparison
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import VISIBLE, difference_of
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.regions import batches
from ortcheck.compare.regions.branches import take_all_branches
from ortcheck.compare.regions.split import Regions, can_cut, feeds, result_name
from ortcheck.errors import UncheckedError
from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample, Values
from ortcheck.variants.session import Outputs

MIN_RELEASE_DIFFERENCE = VISIBLE / 10
"""The smallest max error, relative to a tensor's largest value, that counts as a difference between releases.

Releases approximate functions differently, and in a long transform that adds up to 1e-5.
"""


def differing_nodes(older: Runtime, newer: Runtime, model: Model, seen: Mismatch) -> list[Mismatch]:
    """Return a mismatch for each node whose result differs between the releases by more than its rounding noise.

    The nodes run on the sample of the mismatch `seen`, and the result is in execution order. Raises `UncheckedError` if
    the nodes cannot be compared separately.
    """
    sample = seen.sample
    assert sample
    seconds = older.run(model.source or model, [sample]).seconds.get(sample, 0)
    flat = take_all_branches(older, model.inlined, sample)
    # Splitting a graph against itself makes each node a region.
    regions = Regions(flat, flat)
    regions = regions.without(name for name in regions.cuts if _is_no_tensor(flat, name))
    targets = [name for name in walk.outputs_of(flat.index.nodes) if name in regions.cuts]
    sizes = batches.sizes_if_too_large(older, flat, sample, targets, seconds)

    found = []
    for batch in batches.split(regions, targets, sizes):
        values = older.probe(flat, [sample], regions.needs(batch)).get(sample)
        if values is None:
            raise UncheckedError("the model's intermediate tensors could not be read.")
        for mismatch in _in_batch(older, newer, regions, batch, values):
            found.append(replace(seen, nodes=mismatch.nodes, tensor=mismatch.tensor, error=mismatch.error))
    return found


def _is_no_tensor(model: Model, name: str) -> bool:
    """Return True if a value is known to be something other than a tensor, such as a sequence or a map."""
    known = model.types.get(name)
    return known is not None and known.WhichOneof("value") not in (None, "tensor_type")


def _in_batch(older: Runtime, newer: Runtime, regions: Regions, batch: list[str], values: Values) -> Iterator[Mismatch]:
    """Yield the mismatches between the releases for the nodes that compute the tensors in `batch`.

    All nodes first run together in one trial. Only those that differ are then compared alone with their noise.
    """
    model = regions.baseline
    inner = regions.needs(batch).difference(model.index.inputs, model.index.outputs)
    if unusable := {name for name in inner if not can_cut(values.get(name))}:
        regions, batch = regions.without(unusable), [name for name in batch if name not in unusable]
    side_by_side = regions.apart(model, batch, values)
    feed = Sample("", feeds(side_by_side, values))
    results = newer.run_uncached(side_by_side, [feed]).outputs(feed)
    if results is None:
        raise UncheckedError("the model's nodes could not be run separately.")

    working = set(model.index.working)
    for name in batch:
        nodes = [model.index.nodes[i] for i in regions.nodes(model, [name]) if i in working]
        error = difference_of(values[name], results.get(result_name(name)))
        if error.size <= MIN_RELEASE_DIFFERENCE or any(map(tags.is_random, nodes)):
            continue
        alone = regions.apart(model, [name], values)
        comparison = Comparison(Outputs(older, alone), Outputs(newer, alone), [Sample("", feeds(alone, values))])
        judgement = compare(comparison)
        if doubt := next(iter(judgement.inconclusive.values()), None):
            raise UncheckedError(f"{doubt.replace(result_name(name), name)}.")
        for mismatch in judgement.mismatches:
            if mismatch.failure or mismatch.effect.size > MIN_RELEASE_DIFFERENCE:
                yield replace(mismatch, nodes=tags.within(nodes), tensor=name, error=error)
