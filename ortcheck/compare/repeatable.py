"""Tests whether an unoptimized run can serve as a reference. One that does not repeat blames no optimizer.

Some kernels leave memory unwritten. What lies there is the same in each run, until an optimizer moves the buffers.
So the second run gets memory that is filled with other bytes.
"""

from collections.abc import Mapping, Sequence

from ortcheck.compare.metrics.difference import worst_output
from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values

_MAX_EXPOSED = 200  # tensors at one time


def unrepeated(first: Mapping[Sample, Values], again: Outcome) -> list[Sample]:
    """The samples on which `again` does not give what the first run gave."""
    tried = [sample for sample in first if again.failure or sample in again.runs]
    return [sample for sample in tried if worst_output(first[sample], again.outputs(sample) or {})[1]]


def repeats_inside(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> bool:
    """Whether a model computes the same in other memory: in its outputs and, unless it is large, in every tensor.

    A threshold or an ArgMax can give the same for two kinds of stray bytes, and something else for a third.
    """
    index = model.index
    names = list(index.outputs)
    if len(index.working) <= _MAX_EXPOSED:
        names += [name for i in index.working for name in index.nodes[i].output if index.consumers.get(name)]
    return _repeats(runtime, cut.exposing(model, list(dict.fromkeys(names))), samples)


def _repeats(runtime: Runtime, model: Model, samples: Sequence[Sample]) -> bool:
    first, again = runtime.map(
        lambda is_dirty: runtime.run_afresh(model, samples, dirty_memory=is_dirty), [False, True]
    )
    outputs = {sample: values for sample in samples if (values := first.outputs(sample)) is not None}
    return not unrepeated(outputs, again)


def why_not(runtime: Runtime, model: Model, sample: Sample) -> str:
    """For a model that does not repeat, return a clause that names the first node to differ."""
    where = "".join(f" from {label} on" for label in first_unrepeated(runtime, model, sample))
    return f"unoptimized runs do not repeat{where}, as when a kernel leaves memory unwritten or draws random numbers"


def first_unrepeated(runtime: Runtime, model: Model, sample: Sample) -> list[str]:
    """Return the name of the first node that does not repeat, in a list that is empty for a model without nodes."""
    nodes = model.index.nodes
    right, wrong = 0, len(nodes)  # how many of the first nodes are known to repeat, and not to
    while wrong - right > 1:
        middle = (right + wrong) // 2
        ends = [name for node in nodes[:middle] for name in node.output if model.index.consumers.get(name)]
        if len(ends) > _MAX_EXPOSED:
            _, ends = cut.boundary(model, range(middle))
        if not ends or _repeats(runtime, cut.exposing(model, ends), [sample]):
            right = middle
        else:
            wrong = middle
    return [walk.label(node) for node in nodes[wrong - 1 : wrong]]
