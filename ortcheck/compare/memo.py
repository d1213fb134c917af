"""Caches measurements, so that related comparisons do not repeat them."""

from dataclasses import dataclass, field

from ortcheck.compare.by_output import OutputJudge
from ortcheck.compare.regions.judge import RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.on_provider import ProviderJudge
from ortcheck.compare.regions.split import Regions
from ortcheck.compare.rounding import activations
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample


@dataclass
class Memo:
    """The cache that related comparisons share.

    The models in the keys are graphs that ONNX Runtime saved, with the baseline's first. They can be keys because a
    `Runtime` returns the same object for equal graphs.
    """

    regions: dict[tuple[Model, Model], Regions] = field(default_factory=dict)
    results: dict[tuple[Model, Model, Sample], RegionResults | None] = field(default_factory=dict)
    """The region measurements of a pair of graphs on a sample. None if the regions cannot be run separately."""
    measurements: dict[tuple[Model, Sample], dict[bytes, Measurement]] = field(default_factory=dict)
    """The measurement of each rewritten region by its hash, since several levels often make the same rewrite."""
    output_judges: dict[tuple[Model, Sample], OutputJudge] = field(default_factory=dict)
    provider_judges: dict[tuple[Model, Sample], ProviderJudge] = field(default_factory=dict)
    """The judges for other execution providers, keyed by the original model because their regions are cut from it."""
    unrounded: dict[Model, Model] = field(default_factory=dict)

    def in_float32(self, model: Model) -> Model:
        """Return `activations.in_float32(model)`, as the same object each time, so that it can be a key."""
        if model not in self.unrounded:
            self.unrounded.setdefault(model, activations.in_float32(model))
        return self.unrounded[model]

    def regions_of(self, baseline: Model, candidate: Model) -> Regions:
        """Return the two graphs split into matching regions. The split is cached, as it is slow for a large graph."""
        if (baseline, candidate) not in self.regions:
            self.regions[baseline, candidate] = Regions(baseline, candidate)
        return self.regions[baseline, candidate]
