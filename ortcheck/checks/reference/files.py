"""Defines the pair of models under comparison, and a place at which they diverge."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from ortcheck.checks.reference import fingerprints
from ortcheck.checks.reference.pairing import FingerprintedModel, Pairing
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.tolerance import AllClose, MaxRelativeError
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten, Outputs


@dataclass(frozen=True)
class Files:
    """A converted model, its reference with the same inputs and outputs, and samples that the reference runs."""

    runtime: Runtime
    reference: Model
    converted: Model
    samples: Sequence[Sample]
    tolerance: AllClose | None
    """The user's `--atol` and `--rtol`, or None if neither was given."""

    def on(self, converted: Model) -> "Files":
        """Return a copy that compares another converted model, such as a partly repaired one, with the reference."""
        return replace(self, converted=converted)

    def with_samples(self, samples: Sequence[Sample]) -> "Files":
        """Return a copy that compares the same two models on `samples`."""
        return replace(self, samples=samples)

    def by_outputs(self) -> Judgement:
        """Compare the outputs of the two models on all samples, with optimization disabled.

        Unless the user gave a tolerance, the limit is so tight that rounding noise may still explain a mismatch.
        """
        reference, converted = Outputs(self.runtime, self.reference), AsWritten(self.runtime, self.converted)
        return compare(Comparison(reference, converted, self.samples, self.tolerance or MaxRelativeError(NEGLIGIBLE)))

    def sides(self, sample: Sample) -> list[FingerprintedModel]:
        """Run both models on `sample`, and return each with its tensors' fingerprints, the reference first."""

        def side(model: Model) -> FingerprintedModel:
            return FingerprintedModel(model, fingerprints.take(self.runtime, model, sample))

        return self.runtime.map(side, [self.reference, self.converted])


@dataclass(frozen=True)
class Divergence:
    """A mismatch between the two files, and the graph regions that they compute differently."""

    mismatch: Mismatch
    pairing: Pairing | None = None
    ends: Sequence[str] = ()
    """The paired tensors at which the regions end. Empty if the place was not found."""
    is_only_in_batches: bool = False
    """True if each row is correct when run alone, and wrong only as part of a batch."""

    def nodes(self) -> tuple[list[NodeProto], list[NodeProto]]:
        """Return the nodes of the differing regions: first the converted model's, then the reference's."""
        if self.pairing is None:
            return [], []
        ours, theirs = self.pairing.converted.model, self.pairing.aligned
        return self._nodes_in(ours, self.pairing), self._nodes_in(theirs, self.pairing)

    def _nodes_in(self, model: Model, pairing: Pairing) -> list[NodeProto]:
        """Return the regions' nodes in `model`, leaving out those that only compute shapes unless all of them do."""
        index = model.index
        positions = []
        for end in self.ends:
            positions += pairing.nodes(model, [end])
        nodes = [index.nodes[i] for i in dict.fromkeys(positions)]
        return [node for node in nodes if _works_on_values(model, node)] or nodes


def _works_on_values(model: Model, node: NodeProto) -> bool:
    """Return True if the node computes on input values or reads a table, such as a position embedding."""
    index = model.index
    reads_a_table = any(len(index.initializers[name].dims) > 1 for name in node.input if name in index.initializers)
    return reads_a_table or not index.value_dependent.isdisjoint(node.output)
