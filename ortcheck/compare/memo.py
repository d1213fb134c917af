"""What has been measured, so that related comparisons do not measure it again."""

from dataclasses import dataclass, field

from ortcheck.compare.by_output import OutputJudge
from ortcheck.compare.regions.judge import RegionResults
from ortcheck.compare.regions.measurement import Measurement
from ortcheck.compare.regions.on_provider import ProviderJudge
from ortcheck.compare.regions.split import Regions
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Sample


@dataclass
class Memo:
    """The keys are saved graphs, the reference's first. A runtime makes equal ones the same object."""

    regions: dict[tuple[Model, Model], Regions] = field(default_factory=dict)
    results: dict[tuple[Model, Model, Sample], RegionResults | None] = field(default_factory=dict)
    """None where the regions cannot be run apart."""
    measurements: dict[tuple[Model, Sample], dict[bytes, Measurement]] = field(default_factory=dict)
    """By the digest of a rewrite, which several levels may share."""
    output_judges: dict[tuple[Model, Sample], OutputJudge] = field(default_factory=dict)
    provider_judges: dict[tuple[Model, Sample], ProviderJudge] = field(default_factory=dict)
    """By the reference's own model, as a provider's regions are cut from that."""

    def regions_of(self, baseline: Model, candidate: Model) -> Regions:
        """Splitting a large graph takes a while."""
        if (baseline, candidate) not in self.regions:
            self.regions[baseline, candidate] = Regions(baseline, candidate)
        return self.regions[baseline, candidate]
