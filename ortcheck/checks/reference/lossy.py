"""Measures the loss of a quantized or float16 model against its reference, and ranks the layers that cause it.

The loss is an output's error relative to the output's spread. A layer is a graph region that the conversion changed.
Its damage is the loss of a model in which only that layer is converted, and all others are the reference's.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise

from ortcheck.checks.reference import quantizers
from ortcheck.checks.reference.files import Files
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.checks.reference.replacement import with_reference_nodes
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import EPS_16
from ortcheck.compare.metrics.loss import NEGLIGIBLE_LOSS, LossMeasure, WithinLoss, worst_loss
from ortcheck.compare.rounding import jitter
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph import diff
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import first
from ortcheck.progress import Progress, counting
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.variants.rounded import Rounded
from ortcheck.variants.session import AsWritten
from ortcheck.variants.tools.float16 import computes_in_half
from ortcheck.variants.unpadded import Padding, Unpadded
from ortcheck.variants.variant import Variant

logger = logging.getLogger(__name__)

# Measuring a layer takes one run of the model, so more layers than this are measured in groups first.
_MAX_LAYERS, _MAX_LAYERS_IF_LARGE = 100, 28
_LARGE_WEIGHT_BYTES = 250_000_000
# A fix must stay within this fraction of the limit. One that is just within it would exceed it on the next sample.
_FIX_SHARE_OF_LIMIT = 0.8
# The float16 limit is this many times the loss of the reference with noise added. Correct files lose up to twice that.
_MARGIN_ON_ROUNDING = 8


@dataclass(frozen=True)
class Lossy:
    """Two files that differ in precision, with the metric and the limit for the converted model's loss."""

    files: Files
    padding: Padding
    measure: LossMeasure
    limit: float

    @classmethod
    def of(cls, files: Files, padding: Padding, rows: Sequence[Sample] = ()) -> "Lossy":
        """Choose the loss metric and its limit for two files. `rows` are further samples that the reference runs."""
        is_half = not (quantizers.is_quantized(files.converted) or quantizers.is_quantized(files.reference))
        lossy = cls(files, padding, LossMeasure(files.runtime, files.reference, is_half), 0)
        samples = [*files.samples, *rows]
        exact = lossy._variant(files.reference, UNOPTIMIZED).run(samples)
        context = {}  # the reference's outputs on all samples set the scale of the loss
        for sample in samples:
            if outputs := exact.outputs(sample):
                context[sample] = outputs
        lossy = replace(lossy, measure=replace(lossy.measure, context=context))
        return replace(lossy, limit=lossy._limit_for_float16() if is_half else lossy.measure.limit)

    def _limit_for_float16(self) -> float:
        """Return a loss limit based on how far float16-sized noise in weights and inputs moves the reference.

        A model that is insensitive to rounding gets a tighter limit, so that a small fault cannot pass as rounding.
        """
        runtime, exact = self.files.runtime, self.measure.context
        model = jitter.with_jittered_constants(self.files.reference, jitter.is_weight, EPS_16)
        noisy_samples = {sample: jitter.jittered_samples(model, sample.values, EPS_16, 1)[0] for sample in exact}
        outcome = runtime.run_uncached(model, list(noisy_samples.values()))
        runs = {}
        for sample, noisy_sample in noisy_samples.items():
            if got := outcome.outputs(noisy_sample):
                runs[sample] = exact[sample], self.padding.hidden(sample, got)
        _, noise = worst_loss(self.measure.of(runs))
        if not noise.size:  # the noise had no effect, so it cannot set a limit
            return self.measure.limit
        return min(max(_MARGIN_ON_ROUNDING * noise.size, NEGLIGIBLE_LOSS), self.measure.limit)

    def comparison(self, model: Model, options: SessionOptions = UNOPTIMIZED, share: float = 1) -> Comparison:
        """Build the comparison of `model`, the converted model or an edited copy, with the unoptimized reference.

        The allowed loss is `share` times the limit. The user's tolerance, if any, is used instead.
        """
        reference, candidate = self._variant(self.files.reference, UNOPTIMIZED), self._variant(model, options)
        tolerance = self.files.tolerance or WithinLoss(self.measure, share * self.limit)
        return Comparison(reference, candidate, self.files.samples, tolerance)

    def loss(self, model: Model, sample: Sample) -> float:
        """Run `model` on `sample`, and return the largest loss of any output.

        The run is not cached, because there is one for each layer. Raise `UncheckedError` if it fails.
        """
        want = self._variant(self.files.reference, UNOPTIMIZED).run([sample]).outputs(sample) or {}
        product = self._with_forced_rounding(model, UNOPTIMIZED).product()
        assert isinstance(product, Model)
        got = self.files.runtime.run_uncached(product, [sample]).result(sample)
        if isinstance(got, Failure):
            raise UncheckedError(f"a model that combines layers of both files does not run ({got.summary}).")
        return worst_loss(self.measure.of({sample: (want, self.padding.hidden(sample, got))}))[1].size

    def _variant(self, model: Model, options: SessionOptions) -> Variant:
        """Return `model` set up to run under `options`, with the padded positions of its outputs ignored."""
        return Unpadded.of(self._with_forced_rounding(model, options), self.padding)

    def _with_forced_rounding(self, model: Model, options: SessionOptions) -> Variant:
        """Return `model` set up to run under `options`, with float16 rounding forced if it runs unoptimized.

        Without that, the CPU provider computes most float16 nodes in float32.
        """
        if options == UNOPTIMIZED and computes_in_half(model):
            return Rounded(self.files.runtime, model)
        return AsWritten(self.files.runtime, model, options)


@dataclass(frozen=True)
class Layer:
    """One or a few neighbouring graph regions that the conversion changed, identified by their end tensors."""

    ends: tuple[str, ...]
    damage: float
    """The loss at the model's outputs if only this layer is converted."""


def ends_of(layers: Iterable[Layer]) -> list[str]:
    """Return the end tensors of all the layers, in order."""
    return list(chain.from_iterable(layer.ends for layer in layers))


@dataclass(frozen=True)
class Layers:
    """The layers of a quantized or float16 model, with the loss that each causes on one sample."""

    lossy: Lossy
    sample: Sample
    progress: Progress

    @cached_property
    def pairing(self) -> Pairing:
        """The pairs of corresponding tensors in the two files, which mark the boundaries between layers.

        A tensor that is only read by QuantizeLinear is matched by its dequantized values, because only those resemble
        the reference's tensor.
        """
        files = self.lossy.files
        reference, converted = files.on(self._with_float_views).sides(self.sample)
        index, prints = self._with_float_views.index, dict(converted.prints)
        for name, results in self._dequantized.items():
            taken = []
            for result in results:
                if result in prints and result not in index.outputs:
                    taken.append(prints.pop(result))
            prints.pop(name, None)
            if taken and name not in index.inputs and len(taken) == len(results):
                prints[name] = taken[0]
        in_order = {name: prints[name] for name in converted.prints if name in prints}
        equals = Pairing.of_equals(reference, replace(converted, prints=in_order), same_type_only=False)
        return equals.with_guesses([name for name in equals.pairs if name not in index.inputs])

    @cached_property
    def along_the_model(self) -> list[Layer]:
        """All layers with the loss that each causes, in execution order.

        If there are too many, neighbours are measured in groups, and the worst groups then one by one.
        """
        is_large = self.lossy.files.reference.weight_bytes > _LARGE_WEIGHT_BYTES
        limit = _MAX_LAYERS_IF_LARGE if is_large else _MAX_LAYERS
        size = math.ceil(len(self._ends) / limit) or 1
        groups = [self._ends[start : start + size] for start in range(0, len(self._ends), size)]
        to_split = max(limit // (2 * size), 2) if size > 1 else 0
        show = counting(self.progress, "ranking the layers by their error", len(groups) + to_split * size)
        layers = self._measured(groups, show)
        worst = _worst_first(layers)[:to_split]
        parts = self._measured([[end] for end in ends_of(worst)], show)
        layers = [*(layer for layer in layers if layer not in worst), *parts]
        return self._without_wrong_guesses(sorted(layers, key=lambda layer: self._ends.index(layer.ends[0])))

    def to_restore(self, shipped: SessionOptions) -> list[Layer]:
        """Return the fewest of the worst layers that must be restored to bring every sample within the loss limit.

        The limit must hold, with a margin, both unoptimized and under the `shipped` options. The list is empty if
        restoring half of the layers is not enough, because the result would no longer be the model that the user wants.
        """
        ranked = _worst_first(self.along_the_model)[: math.ceil(len(self.along_the_model) / 2)]
        show = counting(self.progress, "restoring the worst layers", 2 * len(ranked).bit_length() + 1)

        def is_enough(count: int) -> bool:
            show()
            model = self.restored(ranked[:count])
            comparisons = [
                self.lossy.comparison(model, options, _FIX_SHARE_OF_LIMIT) for options in (UNOPTIMIZED, shipped)
            ]
            return not any(map(_has_wrong_values, self.lossy.files.runtime.map(compare, comparisons)))

        # Double the count, then bisect. A few layers are usually enough, and such a model is quick to run.
        too_few, enough = 0, 1
        while not is_enough(enough):
            if enough >= len(ranked):
                return []
            too_few, enough = enough, min(2 * enough, len(ranked))
        return ranked[: too_few + first(enough - too_few, lambda more: is_enough(too_few + more))]

    def restored(self, layers: Collection[Layer]) -> Model:
        """Build the converted model with `layers` replaced by the reference's nodes."""
        return quantizers.without_float_views(self._with_reference_nodes(ends_of(layers)))

    @cached_property
    def _with_float_views(self) -> Model:
        """The converted model with a float tensor between each two integer operators, so that layers can be paired."""
        return quantizers.with_float_views(self.lossy.files.converted)

    @cached_property
    def _dequantized(self) -> dict[str, list[str]]:
        """The DequantizeLinear outputs that belong to each tensor that is only read to be quantized."""
        return quantizers.dequantized_forms(self._with_float_views)

    @cached_property
    def _ends(self) -> list[str]:
        """The end tensors of the regions that the conversion rewrote or gave another type, in execution order."""
        pairing = self.pairing
        rewritten = diff.rewritten(pairing.aligned, self._with_float_views, pairing.pairs.keys())
        index = self._with_float_views.index
        live = sorted(index.ancestors(index.outputs))
        computed: list[str] = []
        for i in live:
            computed.extend(name for name in index.nodes[i].output if name in pairing.pairs)
        return [name for name in computed if name in rewritten or pairing.types_if_unequal(name)]

    def _with_reference_nodes(self, ends: Collection[str]) -> Model:
        """Build the converted model with the regions that end at `ends` replaced by the reference's nodes.

        A layer that stays quantized still quantizes its result, as it would if the quantizer were told to skip the next
        layer.
        """
        staying = set(self._ends).difference(ends, self._with_float_views.index.outputs)
        stand_ins = {name: results[0] for name, results in self._dequantized.items() if name in staying}
        return with_reference_nodes(self.pairing, ends, stand_ins)

    def _measured(self, groups: Sequence[Sequence[str]], show: Callable[[], None] = lambda: None) -> list[Layer]:
        """Return a `Layer` for each group of end tensors, with the loss measured when only that group is converted."""

        def measure(ends: Sequence[str]) -> Layer:
            show()
            alone = self._with_reference_nodes([end for end in self._ends if end not in ends])
            layer = Layer(tuple(ends), self.lossy.loss(alone, self.sample))
            logger.debug("converting only the layer that ends at %s gives a loss of %.2g", ends[-1], layer.damage)
            return layer

        return self.lossy.files.runtime.map(measure, groups)

    def _without_wrong_guesses(self, layers: list[Layer]) -> list[Layer]:
        """Merge adjacent layers that each cause a large loss alone, but a much smaller one together.

        That means that the tensor between them was matched with the wrong tensor of the reference.
        """
        harmful = [layer for layer in layers if layer.damage > self.lossy.limit]
        for earlier, later in pairwise(harmful):
            if earlier in layers and self._feeds(earlier, later):
                (both,) = self._measured([earlier.ends + later.ends])
                if 2 * both.damage < min(earlier.damage, later.damage):
                    layers = [both if layer is later else layer for layer in layers if layer is not earlier]
        return layers

    def _feeds(self, earlier: Layer, later: Layer) -> bool:
        """Return True if a node of the `later` layer reads an end tensor of the `earlier` layer."""
        reads = self._with_float_views.index.reads
        earlier_ends = set(earlier.ends)
        return any(
            not earlier_ends.isdisjoint(reads[i]) for i in self.pairing.nodes(self._with_float_views, later.ends)
        )


def _worst_first(layers: Collection[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: -layer.damage)


def _has_wrong_values(judgement: Judgement) -> bool:
    """Return True if the comparison has any mismatch, other than a failure with optimization enabled.

    A failure that an optimizer causes is left for the check of the optimization levels to fix.
    """
    is_optimized = judgement.comparison.candidate.options != UNOPTIMIZED
    return any(not (mismatch.failure and is_optimized) for mismatch in judgement.mismatches)
