"""The two models that are compared, and a place at which they part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import NodeProto

from ortcheck.checks.reference import fingerprints
from ortcheck.checks.reference.pairing import FingerprintedModel, Pairing
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.tolerance import AllClose, ShareOfPeak
from ortcheck.compare.mismatch import Mismatch
from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import AsWritten, Outputs


@dataclass(frozen=True)
class Files:
    """A converted model, its reference behind the same interface, and samples that the reference accepts."""

    runtime: Runtime
    reference: Model
    converted: Model
    samples: Sequence[Sample]
    tolerance: AllClose | None
    """The user's."""

    def on(self, converted: Model) -> "Files":
        """With an edited copy of the converted model."""
        return replace(self, converted=converted)

    def with_samples(self, samples: Sequence[Sample]) -> "Files":
        """On other samples."""
        return replace(self, samples=samples)

    def by_outputs(self) -> Judgement:
        """Without the user's tolerance, its mismatches are only suspicions: rounding may explain them."""
        reference, converted = Outputs(self.runtime, self.reference), AsWritten(self.runtime, self.converted)
        return compare(Comparison(reference, converted, self.samples, self.tolerance or ShareOfPeak(NEGLIGIBLE)))

    def sides(self, sample: Sample) -> list[FingerprintedModel]:
        """The reference and the converted model, with their fingerprints on one sample."""

        def side(model: Model) -> FingerprintedModel:
            return FingerprintedModel(model, fingerprints.take(self.runtime, model, sample))

        return self.runtime.map(side, [self.reference, self.converted])


@dataclass(frozen=True)
class Divergence:
    """Regions that the two files compute in different ways, and how that shows."""

    mismatch: Mismatch
    pairing: Pairing | None = None
    ends: Sequence[str] = ()
    """The paired tensors at which the regions end. Empty if the place was not found."""
    is_only_in_batches: bool = False
    """Whether each row is right alone, and wrong in a batch."""

    def nodes(self) -> tuple[list[NodeProto], list[NodeProto]]:
        """In the converted file, and in the reference."""
        if self.pairing is None:
            return [], []
        ours, theirs = self.pairing.converted.model, self.pairing.aligned
        return self._nodes_in(ours, self.pairing), self._nodes_in(theirs, self.pairing)

    def _nodes_in(self, model: Model, pairing: Pairing) -> list[NodeProto]:
        """Region by region. Those that only work out shapes are left out, unless there are no others."""
        index = model.index
        positions = dict.fromkeys(i for end in self.ends for i in pairing.nodes(model, [end]))
        nodes = [index.nodes[i] for i in positions]
        return [node for node in nodes if _works_on_values(model, node)] or nodes


def _works_on_values(model: Model, node: NodeProto) -> bool:
    """Those of an input, or those of a table, such as one of positions."""
    index = model.index
    reads_a_table = any(len(index.initializers[name].dims) > 1 for name in node.input if name in index.initializers)
    return reads_a_table or not index.value_dependent.isdisjoint(node.output)
