"""Where no invented sample runs: the failure that they share, and whether any input could avoid it."""

from dataclasses import dataclass

from ortcheck.graph.model import Model
from ortcheck.inputs.demands import Relation
from ortcheck.inputs.forecast import Forecaster
from ortcheck.inputs.sampling import Sampling
from ortcheck.results import Kind, Origin
from ortcheck.runtime.trial import Failure, Sample

CERTAIN = "The model fixes every size, and they do not fit here whatever the inputs' values. Export it again."
UNCERTAIN = "Every invented sample fails here. If yours do too, the export is at fault."


@dataclass(frozen=True)
class SharedFailure:
    """The failure of every ordinary sample, as the first one met it."""

    sample: Sample
    failure: Failure

    def is_certain(self, model: Model) -> bool:
        """Whether the declared shapes alone, with no value of any input, lead to it."""
        shapes = model.fixed_input_shapes
        if shapes is None:
            return False
        forecast = Forecaster(model).run(shapes, {})
        clashing = {node.output[0] for node in forecast.refused}
        for (output, _), demand in forecast.demands.items():
            if not demand.is_met and demand.relation is not Relation.SLICE:
                clashing.add(output)
        # A clash in a subgraph does not count: other values may never enter it.
        for node in model.index.nodes:
            is_the_failing_one = node.name == (self.failure.node or "") and node.op_type in self.failure.message
            if is_the_failing_one and clashing.intersection(node.output):
                return True
        return False


def find(sampling: Sampling) -> SharedFailure | None:
    """None if the user gave samples, if any sample runs, or if they fail in different ways."""
    drawn = sampling.drawn
    if sampling.given.samples or any(sample.origin is Origin.ORDINARY for sample in drawn.accepted):
        return None
    failures = {sample: failure for sample, failure in drawn.rejected.items() if sample.origin is Origin.ORDINARY}
    ways = {(failure.node, failure.signature) for failure in failures.values()}
    if len(ways) != 1:
        return None
    sample, failure = next(iter(failures.items()))
    return SharedFailure(sample, failure) if failure.kind is Kind.RUN_ERROR else None
