"""Judges a quantized or float16 file by how far its outputs move, and ranks its layers by their part in that."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ortcheck.checks.reference import quantizers
from ortcheck.checks.reference.files import Files
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.checks.reference.replacement import with_reference_nodes
from ortcheck.compare.comparison import Comparison, Judgement
from ortcheck.compare.judge import compare
from ortcheck.compare.metrics.difference import EPS_16
from ortcheck.compare.metrics.loss import FAINT_LOSS, LossMeasure, WithinLoss, worst_loss
from ortcheck.compare.rounding import jitter
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.errors import UncheckedError
from ortcheck.graph import diff
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import first
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.variants.rounded import Rounded
from ortcheck.variants.session import AsWritten
from ortcheck.variants.tools.float16 import computes_in_half
from ortcheck.variants.unpadded import Padding, Unpadded
from ortcheck.variants.variant import Variant

logger = logging.getLogger(__name__)

_MAX_LAYERS = 100  # each takes a trial; of more, neighbours are measured together first
_AIM = 0.8  # of the limit; a fix that is just within it would miss it on the next sample
_MARGIN_ON_ROUNDING = 8  # healthy float16 files lose up to twice what the disturbed reference does


@dataclass(frozen=True)
class Lossy:
    """Two files that differ in precision."""

    files: Files
    padding: Padding
    measure: LossMeasure
    limit: float

    @classmethod
    def of(cls, files: Files, padding: Padding, rows: Sequence[Sample] = ()) -> "Lossy":
        """Find the measure and its limit. `rows` are further samples that the reference runs."""
        is_half = not (quantizers.is_quantized(files.converted) or quantizers.is_quantized(files.reference))
        lossy = cls(files, padding, LossMeasure(files.runtime, files.reference, is_half), 0)
        samples = [*files.samples, *rows]
        exact = lossy._variant(files.reference, UNOPTIMIZED).run(samples)
        context = {sample: outputs for sample in samples if (outputs := exact.outputs(sample))}
        lossy = replace(lossy, measure=replace(lossy.measure, context=context))
        return replace(lossy, limit=lossy._limit_for_float16() if is_half else lossy.measure.limit)

    def _limit_for_float16(self) -> float:
        """Return a multiple of what rounding does to the reference, so that a small fault cannot pass as rounding."""
        runtime, exact = self.files.runtime, self.measure.context
        model = jitter.with_jittered_constants(self.files.reference, jitter.is_weight, EPS_16)
        disturbed = {sample: jitter.jittered_samples(model, sample.values, EPS_16, 1)[0] for sample in exact}
        outcome = runtime.run_afresh(model, list(disturbed.values()))
        runs = {}
        for sample, twin in disturbed.items():
            if got := outcome.outputs(twin):
                runs[sample] = exact[sample], self.padding.hidden(sample, got)
        _, noise = worst_loss(self.measure.of(runs))
        if not noise.size:  # there was nothing to disturb
            return self.measure.limit
        return min(max(_MARGIN_ON_ROUNDING * noise.size, FAINT_LOSS), self.measure.limit)

    def comparison(self, model: Model, options: SessionOptions = UNOPTIMIZED, share: float = 1) -> Comparison:
        """Compare the converted model, or an edited copy, within a share of the limit or else the user's tolerance."""
        reference, candidate = self._variant(self.files.reference, UNOPTIMIZED), self._variant(model, options)
        tolerance = self.files.tolerance or WithinLoss(self.measure, share * self.limit)
        return Comparison(reference, candidate, self.files.samples, tolerance)

    def loss(self, model: Model, sample: Sample) -> float:
        """Return the loss of the worst output. This run is not remembered, as there is one for each layer."""
        want = self._variant(self.files.reference, UNOPTIMIZED).run([sample]).outputs(sample) or {}
        product = self._on_a_device(model, UNOPTIMIZED).product()
        assert isinstance(product, Model)
        got = self.files.runtime.run_afresh(product, [sample]).result(sample)
        if isinstance(got, Failure):
            raise UncheckedError(f"a mix of the two files does not run ({got.summary}).")
        return worst_loss(self.measure.of({sample: (want, self.padding.hidden(sample, got))}))[1].size

    def _variant(self, model: Model, options: SessionOptions) -> Variant:
        return Unpadded.of(self._on_a_device(model, options), self.padding)

    def _on_a_device(self, model: Model, options: SessionOptions) -> Variant:
        """The CPU provider hides float16 unless it is forced to round."""
        if options == UNOPTIMIZED and computes_in_half(model):
            return Rounded(self.files.runtime, model)
        return AsWritten(self.files.runtime, model, options)


@dataclass(frozen=True)
class Layer:
    """One or a few neighbouring regions that the conversion changed."""

    ends: tuple[str, ...]
    damage: float
    """The loss at the outputs, if nothing else is converted."""


@dataclass(frozen=True)
class Layers:
    """The layers of a lossy file, measured on one sample."""

    lossy: Lossy
    sample: Sample

    @cached_property
    def pairing(self) -> Pairing:
        """A tensor that is quantized at once has the fingerprint of what comes back out."""
        files = self.lossy.files
        reference, converted = files.on(self._opened).sides(self.sample)
        index, prints = self._opened.index, dict(converted.prints)
        for name, results in self._dequantized.items():
            taken = [prints.pop(result) for result in results if result in prints and result not in index.outputs]
            prints.pop(name, None)
            if taken and name not in index.inputs and len(taken) == len(results):
                prints[name] = taken[0]
        in_order = {name: prints[name] for name in converted.prints if name in prints}
        equals = Pairing.of_equals(reference, replace(converted, prints=in_order), same_type_only=False)
        return equals.with_guesses([name for name in equals.pairs if name not in index.inputs])

    @cached_property
    def along_the_model(self) -> list[Layer]:
        """In running order."""
        size = math.ceil(len(self._ends) / _MAX_LAYERS) or 1
        layers = self._measured([self._ends[start : start + size] for start in range(0, len(self._ends), size)])
        worst = _worst_first(layers)[: _MAX_LAYERS // (2 * size)] if size > 1 else []
        parts = self._measured([[end] for layer in worst for end in layer.ends])
        layers = [*(layer for layer in layers if layer not in worst), *parts]
        return self._without_wrong_guesses(sorted(layers, key=lambda layer: self._ends.index(layer.ends[0])))

    def to_restore(self, shipped: SessionOptions) -> list[Layer]:
        """Return the worst layers, as many as it takes to bring every sample within the limit.

        Empty if half of the layers do not, as the result would no longer be the lossy model that the user wants.
        """
        ranked = _worst_first(self.along_the_model)[: math.ceil(len(self.along_the_model) / 2)]

        def holds(count: int) -> bool:
            model = self.restored(ranked[:count])
            comparisons = [self.lossy.comparison(model, options, _AIM) for options in (UNOPTIMIZED, shipped)]
            return not any(map(_has_wrong_values, self.lossy.files.runtime.map(compare, comparisons)))

        too_few, enough = 0, 1  # mostly a few do, and a model with few restored layers is quick to run
        while not holds(enough):
            if enough >= len(ranked):
                return []
            too_few, enough = enough, min(2 * enough, len(ranked))
        return ranked[: too_few + first(enough - too_few, lambda more: holds(too_few + more))]

    def restored(self, layers: Collection[Layer]) -> Model:
        """The converted model, with these layers as the reference has them."""
        return quantizers.without_float_views(
            self._with_reference_nodes([end for layer in layers for end in layer.ends])
        )

    @cached_property
    def _opened(self) -> Model:
        return quantizers.with_float_views(self.lossy.files.converted)

    @cached_property
    def _dequantized(self) -> dict[str, list[str]]:
        return quantizers.dequantized_forms(self._opened)

    @cached_property
    def _ends(self) -> list[str]:
        """Of the regions that were rewritten, or compute in another type."""
        pairing = self.pairing
        rewritten = diff.rewritten(pairing.aligned, self._opened, pairing.pairs.keys())
        index = self._opened.index
        live = sorted(index.ancestors(index.outputs))
        computed = [name for i in live for name in index.nodes[i].output if name in pairing.pairs]
        return [name for name in computed if name in rewritten or pairing.types_if_unequal(name)]

    def _with_reference_nodes(self, ends: Collection[str]) -> Model:
        """A layer that stays quantized rounds its result, as it does when the quantizer is told to skip the next."""
        staying = set(self._ends).difference(ends, self._opened.index.outputs)
        stand_ins = {name: results[0] for name, results in self._dequantized.items() if name in staying}
        return with_reference_nodes(self.pairing, ends, stand_ins)

    def _measured(self, groups: Sequence[Sequence[str]]) -> list[Layer]:
        def measure(ends: Sequence[str]) -> Layer:
            alone = self._with_reference_nodes([end for end in self._ends if end not in ends])
            layer = Layer(tuple(ends), self.lossy.loss(alone, self.sample))
            logger.debug("the layer that ends at %s does a damage of %.2g", ends[-1], layer.damage)
            return layer

        return self.lossy.files.runtime.map(measure, groups)

    def _without_wrong_guesses(self, layers: list[Layer]) -> list[Layer]:
        """If two layers do harm alone but not together, the tensor between them was no true pair."""
        harmful = [layer for layer in layers if layer.damage > self.lossy.limit]
        for earlier, later in pairwise(harmful):
            if earlier in layers and self._feeds(earlier, later):
                (both,) = self._measured([earlier.ends + later.ends])
                if 2 * both.damage < min(earlier.damage, later.damage):
                    layers = [both if layer is later else layer for layer in layers if layer is not earlier]
        return layers

    def _feeds(self, earlier: Layer, later: Layer) -> bool:
        reads = self._opened.index.reads
        return any(name in earlier.ends for i in self.pairing.nodes(self._opened, later.ends) for name in reads[i])


def _worst_first(layers: Collection[Layer]) -> list[Layer]:
    return sorted(layers, key=lambda layer: -layer.damage)


def _has_wrong_values(judgement: Judgement) -> bool:
    """If an optimizer makes the model fail, that is for the check of the levels to mend."""
    is_optimized = judgement.comparison.candidate.options != UNOPTIMIZED
    return any(not (mismatch.failure and is_optimized) for mismatch in judgement.mismatches)
