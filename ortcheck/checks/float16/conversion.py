"""Holds what every part of the float16 check needs to know about one model, and measures each fact once.

A tensor lacks headroom if it fits into float16, but would overflow if it were `HEADROOM` times as large.
"""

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
from ortcheck.graph import float16_limits
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample
from ortcheck.variants.rounded import HEADROOM, Rounded
from ortcheck.variants.session import Outputs
from ortcheck.variants.unpadded import Padding, Unpadded


@dataclass(frozen=True)
class Float16Conversion:
    """A model, the set of its nodes that compute in float16, and the samples to test it on."""

    runtime: Runtime
    mixer: Mixer
    half: frozenset[NodeKey]
    """The nodes that compute in float16, or will once the model is converted."""
    wide: Model
    """The model with every node in float32, which is the baseline."""
    samples: Sequence[Sample]
    tolerance: Tolerance | None
    masks: Sequence[str] = ()
    """The names of the mask inputs. Outputs are not compared where a mask marks padding."""

    @classmethod
    def of_float32(
        cls,
        model: Model,
        runtime: Runtime,
        samples: Sequence[Sample],
        tolerance: Tolerance | None,
        blocked: Collection[str],
    ) -> "Float16Conversion":
        """Plan the conversion of a float32 model: all nodes become float16, except the `blocked` operator types."""
        mixer = Mixer(Network.of(model, runtime, samples[0]))
        nodes = mixer.network.nodes
        half = frozenset(key for key in nodes if mixer.can_change(key) and nodes[key].op_type not in blocked)
        return cls(runtime, mixer, half, mixer.network.model.without_activation_rounding, samples, tolerance)

    @classmethod
    def of_float16(
        cls, model: Model, runtime: Runtime, samples: Sequence[Sample], tolerance: Tolerance | None
    ) -> "Float16Conversion":
        """Describe a model that is float16 already, and build its float32 baseline.

        The baseline has the same weights, so their rounding to float16 does not count as an error.
        """
        mixer = Mixer(Network.of(model, runtime, samples[0]))
        half = frozenset(key for key in mixer.network.nodes if mixer.can_change(key) and mixer.is_half(key))
        return cls(runtime, mixer, half, mixer.with_half(()).without_activation_rounding, samples, tolerance)

    @property
    def network(self) -> Network:
        """The model's nodes and tensors."""
        return self.mixer.network

    @cached_property
    def judge(self) -> Float16Judge:
        """The object that compares a float16 model's outputs with those of the float32 run."""
        padding = Padding(self.wide, self.masks)
        baseline = Unpadded.of(Outputs(self.runtime, self.wide), padding)
        return Float16Judge(baseline, Ties(self.network, self.wide, self.runtime), self.tolerance)

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The largest and smallest magnitude of each float tensor in the float32 run, by tensor name."""
        return ranges.measure(self.network, self.wide, self.runtime, self.samples)

    @cached_property
    def near_the_limit(self) -> frozenset[str]:
        """The non-constant tensors that fit into float16, but would overflow if `HEADROOM` times as large."""
        fixed = self.network.model.index.constant | self.network.constants.keys()
        peaks = {name: measured.peak for name, measured in self.ranges.items() if name not in fixed}
        return frozenset(name for name, peak in peaks.items() if peak <= float16_limits.LARGEST < peak * HEADROOM)

    @cached_property
    def out_of_range(self) -> frozenset[NodeKey]:
        """The float16 nodes that read or write a tensor that overflows, nearly overflows, or underflows entirely."""
        nodes: set[NodeKey] = set()
        for name, measured in self.ranges.items():
            if (
                name in self.near_the_limit
                or not float16_limits.SMALLEST_NORMAL <= measured.peak <= float16_limits.LARGEST
            ):
                nodes.update(self.network.touching(name))
        return self.half.intersection(nodes)

    @cached_property
    def cheap_to_keep(self) -> frozenset[NodeKey]:
        """The float16 nodes that cost little speed or size to keep in float32, plus those that are out of range.

        The cheap nodes are all nodes except MatMul, Conv and similar nodes that have weights.
        """
        return self.out_of_range.union(key for key in self.half if not self.network.holds_weights(key))

    def keeping(self, nodes: Collection[NodeKey]) -> Model:
        """Build the mixed-precision model that keeps `nodes` in float32."""
        return self.mixer.with_half(self.half.difference(nodes))

    def under_stress(self, model: Model, only: str | None = None) -> Rounded:
        """Return `model` set up to run with rounding forced, and with its nearly overflowing tensors overflowing.

        Running it shows whether somewhat larger inputs would damage the outputs. If `only` names a tensor, no other
        tensor is made to overflow.
        """
        tight = frozenset([only]) if only else self.near_the_limit
        return Rounded(self.runtime, model, tight=tight.union(map(name_in_half, tight)))
