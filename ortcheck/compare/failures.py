"""Finds the user's nodes behind the one that an error message names."""

from ortcheck.compare.regions.split import Regions
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure


def nodes_behind(failure: Failure, model: Model, baseline: Model | None, candidate: Model | None) -> frozenset[int]:
    """The tags of that node or, if an optimizer made it, of the region that it is in. The last two are saved graphs."""
    if not failure.node:
        return frozenset()
    own = tags.within(node for node in model.index.nodes if node.name == failure.node)
    if own or not (baseline and candidate):
        return own
    regions = Regions(baseline, candidate)
    index = candidate.index
    pending = [i for i, node in enumerate(index.nodes) if node.name == failure.node][:1]
    while pending:  # downstream, to the first tensor that both graphs have
        results = index.nodes[pending.pop()].output
        found = frozenset[int]().union(*(regions.tags(name, model) for name in results if name in regions.cuts))
        if found:
            return found
        pending += [i for name in results for i in index.consumers.get(name, ())]
    return frozenset()
