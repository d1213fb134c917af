"""Writes the mixed-precision model, and proves it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ortcheck.compare.comparison import Judgement, mismatches_of
from ortcheck.config.session_options import SessionOptions
from ortcheck.float16.conversion import Conversion
from ortcheck.float16.network import HALF, SINGLE, Key, key_of
from ortcheck.graph import walk
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import discard, save
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import Outputs
from ortcheck.variants.tool import Tool


@dataclass(frozen=True)
class Cure:
    """A file that was written, and how it compared with the float32 run."""

    model: Model
    judgements: list[Judgement]
    """With rounding forced, and then as it will be shipped."""
    nodes_kept: int
    node_block_list: list[str]
    recipe: str | None
    """None if ortcheck wrote the file, and not ONNX Runtime's converter."""

    @property
    def holds(self) -> bool:
        """Only then does the file stay."""
        return not mismatches_of(self.judgements) and not any(one.why_inconclusive for one in self.judgements)

    @property
    def failed_samples(self) -> list[Sample]:
        """With rounding forced."""
        return [mismatch.sample for mismatch in self.judgements[0].mismatches if mismatch.sample]

    @property
    def share_in_half(self) -> float:
        """Of the float weights, by their number."""
        counts = {SINGLE: 0, HALF: 0}
        for tensor in walk.all_tensors(self.model.proto):
            if tensor.data_type in counts:
                counts[tensor.data_type] += math.prod(tensor.dims)
        return counts[HALF] / max(sum(counts.values()), 1)


@dataclass(frozen=True)
class Curer:
    """Makes the cures of one conversion."""

    conversion: Conversion
    converter: Tool | None
    """None for a model that is float16 already."""
    shipped: SessionOptions
    path: Path

    def cure(self, kept: Collection[Key], samples: Sequence[Sample], limit: float) -> Cure:
        """By the converter, so that the user can do it again. Where that fails, as in subgraphs, by ortcheck."""
        names = self._block_list(kept)
        if self.converter:
            blocking = self.converter.without(names)
            if isinstance(product := blocking.product(), Model):
                cure = Cure(*self._prove(product, samples, limit), len(kept), names, blocking.recipe())
                if cure.holds:
                    return cure
        cure = Cure(*self._prove(self.conversion.keeping(kept), samples, limit), len(kept), names, None)
        if not cure.holds:
            discard(self.path)
        return cure

    def _prove(self, model: Model, samples: Sequence[Sample], limit: float) -> tuple[Model, list[Judgement]]:
        runtime, judge = self.conversion.runtime, self.conversion.judge
        discard(self.path)
        save(model.in_order(), self.path)
        written = load(self.path, runtime.folder)
        candidates = [self.conversion.under_stress(written), Outputs(runtime, written, self.shipped)]
        return written, [judge.judge(candidate, samples, limit) for candidate in candidates]

    def _block_list(self, kept: Collection[Key]) -> list[str]:
        """With the nodes that were never to be float16, and the Constant nodes that only float32 nodes read."""
        network = self.conversion.network
        blocked = set(kept)
        if self.converter:
            blocked.update(key for key in network.nodes if network.floats_at(key) and key not in self.conversion.half)
        names = []
        for node in walk.with_inner(network.model.index.nodes):
            key = key_of(node)
            is_their_constant = key in network.constants and blocked.issuperset(network.readers.get(key) or [key])
            if key in blocked or (is_their_constant and network.type_of(key) == SINGLE):
                names.append(walk.label(node))
        return names
