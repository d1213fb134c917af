"""Tests whether an unoptimized run can serve as a reference. One that does not repeat blames no optimizer.

Some kernels leave memory unwritten. What lies there is the same in each run, until an optimizer moves the buffers.
So the second run gets memory that is filled with other bytes.
"""

from collections.abc import Mapping, Sequence

from ortcheck.compare.difference import worst_output
from ortcheck.graph import cut, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample, Values


def unrepeated(first: Mapping[Sample, Values], again: Outcome) -> list[Sample]:
    """The samples on which `again` does not give what the first run gave."""
    tried = [sample for sample in first if again.failure or sample in again.runs]
    return [sample for sample in tried if worst_output(first[sample], again.outputs(sample) or {})[1]]


def repeats(runtime: Runtime, model: Model, samples: Sequence[Sample], first: Outcome) -> bool:
    """Whether a model gives the outputs of `first` in other memory too."""
    outputs = {sample: values for sample in samples if (values := first.outputs(sample)) is not None}
    return not outputs or not unrepeated(outputs, runtime.run_afresh(model, list(outputs), dirty_memory=True))


def why_not(runtime: Runtime, model: Model, sample: Sample) -> str:
    """For a model that does not repeat: a clause that names the first node to differ."""
    nodes = model.index.nodes
    right, wrong = 0, len(nodes)  # how many of the first nodes are known to repeat, and not to
    while wrong - right > 1:
        middle = (right + wrong) // 2
        _, ends = cut.boundary(model, range(middle))
        head = cut.exposing(model, ends)
        if not ends or repeats(runtime, head, [sample], runtime.run_afresh(head, [sample])):
            right = middle
        else:
            wrong = middle
    where = f" from {walk.label(nodes[wrong - 1])} on" if nodes else ""
    return f"unoptimized runs do not repeat{where}, as when a kernel leaves memory unwritten or draws random numbers"
