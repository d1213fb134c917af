"""Tests whether the unoptimized model gives the same results on every run.

If it does not, it cannot be a baseline and no optimizer can be blamed. Some kernels leave part of their output
uninitialized. That memory holds the same bytes in each run until an optimizer moves the buffers, which makes the
optimizer look faulty. So the second run uses memory that was filled with different bytes.
"""

from collections.abc import Mapping, Sequence

from onnx import NodeProto

from ortcheck.compare.metrics.difference import worst_output
from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values

# The most intermediate tensors to expose as outputs in one run, since all of them must be kept in memory.
_MAX_EXPOSED = 200


def unrepeated(first: Mapping[Sample, Values], again: Outcome) -> list[Sample]:
    """Return the samples for which the second run, `again`, failed or gave different outputs than the `first`."""
    tried = [sample for sample in first if again.failure or sample in again.runs]
    return [sample for sample in tried if worst_output(first[sample], again.outputs(sample) or {})[1]]


def depends_on_earlier_runs(runtime: Runtime, model: Model, sample: Sample, after_others: Values) -> bool:
    """Return True if a sample has one repeatable result in a new session, and `after_others` is a different result."""
    alone, dirty = (runtime.run_uncached(model, [sample], dirty_memory=is_dirty) for is_dirty in (False, True))
    first = alone.outputs(sample)
    return first is not None and not unrepeated({sample: first}, dirty) and bool(worst_output(first, after_others)[1])


def repeats_inside(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> bool:
    """Return True if a model gives the same results when it runs again in memory filled with different bytes.

    Intermediate tensors are compared too, unless the model is large. A threshold or an ArgMax can give the same output
    for two kinds of uninitialized bytes, and a different output for a third.
    """
    index = model.index
    names = list(index.outputs)
    if len(index.working) <= _MAX_EXPOSED:
        names += _consumed_outputs(model, [index.nodes[i] for i in index.working])
    return _repeats(runtime, cut.exposing(model, list(dict.fromkeys(names))), samples)


def _consumed_outputs(model: Model, nodes: Sequence[NodeProto]) -> list[str]:
    """Return the outputs of the nodes that some node of the model reads."""
    names: list[str] = []
    for node in nodes:
        names.extend(name for name in node.output if model.index.consumers.get(name))
    return names


def _repeats(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> bool:
    """Return True if the model's outputs are the same in normal memory and in memory filled with different bytes."""
    first, again = runtime.map(
        lambda is_dirty: runtime.run_uncached(model, samples, dirty_memory=is_dirty), [False, True]
    )
    outputs = {sample: values for sample in samples if (values := first.outputs(sample)) is not None}
    return not unrepeated(outputs, again)


def why_not(runtime: Runtime, model: Model, sample: Sample) -> str:
    """Return a clause for the user that says the model's results vary between runs, and at which node that starts."""
    where = "".join(f" (starting at {label})" for label in first_unrepeated(runtime, model, sample))
    return (
        f"the results of the unoptimized model do not repeat from run to run{where}, "
        "which happens when a kernel leaves memory uninitialized or draws random numbers"
    )


def first_unrepeated(runtime: Runtime, model: Model, sample: Sample) -> list[str]:
    """Find by bisection the first node whose results vary between runs, and return its name in a one-item list.

    The list is empty for a model without nodes.
    """
    nodes = model.index.nodes
    # The first `right` nodes are known to be repeatable, and the first `wrong` nodes are known not to be.
    right, wrong = 0, len(nodes)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        ends = _consumed_outputs(model, nodes[:middle])
        if len(ends) > _MAX_EXPOSED:
            _, ends = cut.boundary(model, range(middle))
        if not ends or _repeats(runtime, cut.exposing(model, ends), [sample]):
            right = middle
        else:
            wrong = middle
    return [walk.label(node) for node in nodes[wrong - 1 : wrong]]
