"""Maps the node that an ONNX Runtime error message names to nodes of the user's model."""

from ortcheck.compare.regions.split import Regions
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Failure


def failing_nodes(failure: Failure, model: Model, baseline: Model | None, candidate: Model | None) -> frozenset[int]:
    """Return the tags of the user's nodes at which a failure happened, or an empty set if they are not known.

    If an optimizer created the failing node, the result is the nodes that the optimizer replaced. Finding those needs
    `baseline` and `candidate`, the unoptimized and optimized graphs that ONNX Runtime saved.
    """
    if not failure.node:
        return frozenset()
    own = tags.within(node for node in model.index.nodes if node.name == failure.node)
    if own or not (baseline and candidate):
        return own
    regions = Regions(baseline, candidate)
    index = candidate.index
    pending = [i for i, node in enumerate(index.nodes) if node.name == failure.node][:1]
    while pending:  # walk downstream to the first tensor that both graphs compute
        results = index.nodes[pending.pop()].output
        shared = [name for name in results if name in regions.cuts]
        found = frozenset[int]().union(*(regions.tags(name, model) for name in shared))
        if found:
            return found
        for name in results:
            pending.extend(index.consumers.get(name, ()))
    return frozenset()
