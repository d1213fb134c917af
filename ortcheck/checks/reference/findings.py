"""Builds the findings, the ranking of layers and the proposed fixes for the comparison with `--reference`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ortcheck.checks.reference import names, quantizers
from ortcheck.checks.reference.files import Divergence
from ortcheck.checks.reference.lossy import Layer
from ortcheck.checks.reference.pairing import Pairing
from ortcheck.checks.result import Remedy
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.report import sketch
from ortcheck.report.render.words import count, some
from ortcheck.results import Drawing, Finding, Fix, Kind, LayerDamage, Level, Severity, Stage

_MAX_NAMED = 3  # the number of nodes or layers that a message lists


def of_divergences(divergences: Sequence[Divergence], severity: Severity) -> list[Finding]:
    """Return the findings for `divergences`. Regions with the same operators and kind of mismatch share one."""
    groups: dict[object, list[Divergence]] = {}
    for divergence in divergences:
        groups.setdefault((divergence.mismatch.kind, _operators(divergence)), []).append(divergence)
    return [_finding(severity, sites) for sites in groups.values()]


def of_loss(divergence: Divergence, severity: Severity, ranked: Sequence[LayerDamage]) -> Finding:
    """Return the finding for a quantized or float16 model whose loss exceeds its limit, naming the worst layers."""
    finding = _finding(severity, [divergence])
    if divergence.mismatch.kind is not Kind.VALUES:
        return finding
    # Users know a layer by its name in the reference. If no small set of layers is at fault, name the worst ones.
    theirs = finding.reference_nodes or list(chain.from_iterable(layer.nodes for layer in ranked[:_MAX_NAMED]))
    finding = replace(finding, reference_nodes=theirs)
    nodes = list(dict.fromkeys([*theirs, *finding.nodes]))
    return replace(finding, nodes=nodes, message=_loss(divergence), explanation=_ranking(ranked, severity))


def _operators(divergence: Divergence) -> object:
    """Return the operator types in a divergence's regions, for both files, as a key for grouping."""
    ours, theirs = divergence.nodes()
    return tuple(node.op_type for node in ours), tuple(node.op_type for node in theirs)


def _finding(severity: Severity, sites: Sequence[Divergence]) -> Finding:
    """Build one finding for several similar divergences. The message and drawings describe the first."""
    first = sites[0]
    mismatch = first.mismatch
    ours, theirs = [], []
    for site in sites:
        ours += _labels(site, 0)
        theirs += _labels(site, 1)
    nodes = [*ours, *theirs]
    explanation = None
    if theirs:
        in_model = some(_labels(first, 0), _MAX_NAMED) or "nothing"
        in_reference = some(_labels(first, 1), _MAX_NAMED) or "nothing"
        explanation = f"Your file has {in_model} where the reference has {in_reference}."
        if in_model == in_reference:
            explanation = (
                f"Both files have {in_model} here, with different results. Compare the attributes and constants."
            )
        if len(sites) > 1:
            explanation += f" This is the first of {len(sites)} similar places."
    message = str(mismatch)
    if first.is_only_in_batches:
        message += ", although each row of the batch is correct when run alone"
    return Finding(
        Stage.REFERENCE,
        severity,
        mismatch.kind,
        Level.DISABLE,
        nodes=list(dict.fromkeys(nodes)),
        reference_nodes=list(dict.fromkeys(theirs)),
        message=message,
        sample=mismatch.sample.name if mismatch.sample and not mismatch.is_before_run else None,
        explanation=explanation,
        drawings=_drawings(first.pairing, first.ends[:1]) if first.pairing and first.ends else [],
    )


def _labels(divergence: Divergence, side: int) -> list[str]:
    """Return the node names of a divergence in the converted model (`side` 0) or in the reference (`side` 1)."""
    # The nodes that `quantizers.with_float_views` added are not in the user's file.
    labels = map(walk.label, divergence.nodes()[side])
    return [label for label in labels if not quantizers.is_view(label)]


def _loss(divergence: Divergence) -> str:
    """Return the message for a quantized or float16 output that exceeds its limit."""
    mismatch = divergence.mismatch
    if mismatch.effect.loss == math.inf and not mismatch.effect.structural:
        return f"{mismatch}, because of NaN or infinite values"
    return str(mismatch) if mismatch.description else f"{mismatch}, which exceeds your tolerance"


def _ranking(ranked: Sequence[LayerDamage], severity: Severity) -> str | None:
    """Return the explanation that names the worst layers and, for a warning, asks for real inputs; or None."""
    worst = [f"{layer.name} ({_damage(layer)})" for layer in ranked[:_MAX_NAMED]]
    sentences = [f"The loss if only one layer is converted: {', '.join(worst)}."] if worst else []
    if severity is Severity.WARNING:
        sentences.append("Generated inputs may overstate the error; give real --inputs.")
    return " ".join(sentences) or None


def _damage(layer: LayerDamage) -> str:
    return "NaN" if layer.damage is None else f"{layer.damage:.2g}"


def layers(along_the_model: Sequence[Layer], divergence: Divergence) -> list[LayerDamage]:
    """Return the report's ranking of layers, sorted by the loss that each causes, worst first.

    A layer is marked as restored by the fix if its output tensors are among those that `divergence` replaces.
    """
    ranked = []
    for place, layer in sorted(enumerate(along_the_model), key=lambda item: -item[1].damage):
        site = replace(divergence, ends=layer.ends)
        nodes = site.nodes()[1]
        # Name the layer after its MatMul, Conv or similar node, if it has one.
        with_weights = [node for node in nodes if node.op_type in quantizers.WITH_WEIGHTS]
        name = next(map(walk.label, with_weights or nodes), layer.ends[-1])
        damage = float(f"{layer.damage:.3g}") if math.isfinite(layer.damage) else None
        ranked.append(LayerDamage(name, _labels(site, 1), damage, layer.ends[0] in divergence.ends, place))
    return ranked


def replace_regions(model: Model, divergences: Sequence[Divergence]) -> Remedy:
    """Return the proposed fix for `model`, in which the reference's nodes have replaced the diverging regions."""
    edits = []
    for divergence in divergences:
        labels = _labels(divergence, 1) or list(divergence.ends)
        # No "and 5 more" here: a list of edits may itself be shortened.
        if len(labels) > 1:
            edits.append(f"restored {len(labels)} nodes from the reference (starting at {labels[0]})")
        else:
            edits.append(f"restored {some(labels, 1)} from the reference")
    return Remedy(model, description=Fix(edits=edits), changes_results=True)


def restored_layers(model: Model, ranked: Sequence[LayerDamage]) -> Remedy:
    """Return the proposed fix for `model`, in which the worst layers have been restored from the reference."""
    restored = [layer.name for layer in ranked if layer.is_guilty]
    edit = f"restored {len(restored)} of {count(len(ranked), 'layer')} from the reference ({some(restored, 2)})"
    return Remedy(model, description=Fix(edits=[edit]), changes_results=True)


def _drawings(pairing: Pairing, ends: Sequence[str]) -> list[Drawing]:
    """Draw the regions that end at `ends` twice: as the reference has them, and as the converted model has them."""
    their_shapes = {name: found.shape for name, found in pairing.reference.prints.items()}
    their_shapes |= {name: their_shapes[partner] for name, partner in pairing.pairs.items() if partner in their_shapes}
    our_shapes = {name: found.shape for name, found in pairing.converted.prints.items()}

    def draw(title: str, model: Model, role: str, real: dict[str, tuple[int, ...]]) -> Drawing:
        nodes = pairing.nodes(model, ends)
        sizes = {name: shapes.text(shape) for name, shape in real.items()}
        return sketch.draw(title, model, sketch.window(model, nodes), dict.fromkeys(nodes, role), sizes)

    theirs = draw("In the reference", pairing.aligned, "original", their_shapes)
    boxes = []
    for box in theirs.boxes:
        if box.operator:
            boxes.append(box)
        else:  # a tensor, which is shown under its name in the reference file
            boxes.append(replace(box, name=names.unmarked(pairing.pairs.get(box.name, box.name))))
    return [replace(theirs, boxes=boxes), draw("In your file", pairing.converted.model, "faulty", our_shapes)]
