"""One model's conversion to float16, with all that the steps of its check share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ortcheck.checks.float16 import ranges
from ortcheck.checks.float16.judge import Float16Judge
from ortcheck.checks.float16.mixing import Mixer, name_in_half
from ortcheck.checks.float16.network import Network, NodeKey
from ortcheck.checks.float16.ranges import Range
from ortcheck.checks.float16.ties import Ties
from ortcheck.compare.metrics.tolerance import Tolerance
from ortcheck.graph import half_limits
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import HEADROOM, Rounded
from ortcheck.variants.session import Outputs


@dataclass(frozen=True)
class Float16Conversion:
    """A model, and the nodes of it that are float16, or are to be."""

    runtime: Runtime
    mixer: Mixer
    half: frozenset[NodeKey]
    wide: Model
    """With every node in float32."""
    samples: Sequence[Sample]
    tolerance: Tolerance | None

    @classmethod
    def of_float32(
        cls,
        model: Model,
        runtime: Runtime,
        samples: Sequence[Sample],
        tolerance: Tolerance | None,
        blocked: Collection[str],
    ) -> "Float16Conversion":
        """Every node is to be float16, but for the `blocked` operators."""
        mixer = Mixer(Network.of(model, runtime, samples[0]))
        nodes = mixer.network.nodes
        half = frozenset(key for key in nodes if mixer.can_change(key) and nodes[key].op_type not in blocked)
        return cls(runtime, mixer, half, mixer.network.model, samples, tolerance)

    @classmethod
    def of_float16(
        cls, model: Model, runtime: Runtime, samples: Sequence[Sample], tolerance: Tolerance | None
    ) -> "Float16Conversion":
        """For a model that was converted before. Its float32 form has the rounded weights."""
        mixer = Mixer(Network.of(model, runtime, samples[0]))
        half = frozenset(key for key in mixer.network.nodes if mixer.can_change(key) and mixer.is_half(key))
        return cls(runtime, mixer, half, mixer.with_half(()), samples, tolerance)

    @property
    def network(self) -> Network:
        """The model's nodes and tensors."""
        return self.mixer.network

    @cached_property
    def judge(self) -> Float16Judge:
        """Its reference is the float32 run."""
        return Float16Judge(
            Outputs(self.runtime, self.wide), Ties(self.network, self.wide, self.runtime), self.tolerance
        )

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """In the float32 run."""
        return ranges.measure(self.network, self.wide, self.runtime, self.samples)

    @cached_property
    def near_the_limit(self) -> frozenset[str]:
        """The computed tensors that fit into float16, but without headroom."""
        fixed = self.network.model.index.constant | self.network.constants.keys()
        peaks = {name: found.peak for name, found in self.ranges.items() if name not in fixed}
        return frozenset(name for name, peak in peaks.items() if peak <= half_limits.LARGEST < peak * HEADROOM)

    @cached_property
    def out_of_range(self) -> frozenset[NodeKey]:
        """The float16 nodes at a tensor that has no headroom, or whose every value has lost digits."""
        nodes: set[NodeKey] = set()
        for name, found in self.ranges.items():
            if name in self.near_the_limit or not half_limits.SMALLEST_NORMAL <= found.peak <= half_limits.LARGEST:
                nodes.update(self.network.touching(name))
        return self.half.intersection(nodes)

    @cached_property
    def cheap_to_keep(self) -> frozenset[NodeKey]:
        """All but the products with weights, and those too where they are out of range."""
        return self.out_of_range.union(key for key in self.half if not self.network.holds_weights(key))

    def keeping(self, nodes: Collection[NodeKey]) -> Model:
        """The mixed-precision model that keeps these nodes in float32."""
        return self.mixer.with_half(self.half.difference(nodes))

    def under_stress(self, model: Model, only: str | None = None) -> Rounded:
        """Rounded, and so that the tensors without headroom overflow. Then it shows whether that would do harm."""
        tight = frozenset([only]) if only else self.near_the_limit
        return Rounded(self.runtime, model, tight=tight.union(map(name_in_half, tight)))
