"""The findings of the comparison with `--reference`, its ranking of layers, and its remedies."""

import math
from collections.abc import Sequence
from dataclasses import replace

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

_MAX_NAMED = 3


def of_divergences(divergences: Sequence[Divergence], severity: Severity) -> list[Finding]:
    """Return the findings. Regions that are built alike in both files share one."""
    alike: dict[object, list[Divergence]] = {}
    for divergence in divergences:
        alike.setdefault((divergence.mismatch.kind, _operators(divergence)), []).append(divergence)
    return [_finding(severity, sites) for sites in alike.values()]


def of_loss(divergence: Divergence, severity: Severity, ranked: Sequence[LayerDamage]) -> Finding:
    """Return the finding for a lossy file that is beyond its limit."""
    finding = _finding(severity, [divergence])
    if divergence.mismatch.kind is not Kind.VALUES:
        return finding
    # A layer is known by its name in the reference. Where no few layers are to blame, the worst stand for the loss.
    theirs = finding.reference_nodes or [node for layer in ranked[:_MAX_NAMED] for node in layer.nodes]
    finding = replace(finding, reference_nodes=theirs)
    nodes = list(dict.fromkeys([*theirs, *finding.nodes]))
    return replace(finding, nodes=nodes, message=_loss(divergence), explanation=_ranking(ranked, severity))


def _operators(divergence: Divergence) -> object:
    return tuple(tuple(node.op_type for node in side) for side in divergence.nodes())


def _finding(severity: Severity, sites: Sequence[Divergence]) -> Finding:
    first = sites[0]
    mismatch = first.mismatch
    ours, theirs = ([label for site in sites for label in _labels(site, side)] for side in (0, 1))
    nodes, message, explanation = [*ours, *theirs], str(mismatch), None
    if theirs:
        here, there = (some(_labels(first, side), _MAX_NAMED) or "nothing" for side in (0, 1))
        explanation = f"Your file has {here} where the reference has {there}."
        if len(sites) > 1:
            explanation += f" That is the first of {len(sites)} alike sites."
    if first.is_only_in_batches:
        message += ", though each row alone is right"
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
    labels = map(walk.label, divergence.nodes()[side])
    return [label for label in labels if not quantizers.is_view(label)]


def _loss(divergence: Divergence) -> str:
    mismatch = divergence.mismatch
    if mismatch.effect.loss == math.inf and not mismatch.effect.structural:
        return f"{mismatch}, by NaN or infinity"
    return str(mismatch) if mismatch.description else f"{mismatch}, which is beyond your tolerance"


def _ranking(ranked: Sequence[LayerDamage], severity: Severity) -> str | None:
    worst = [f"{layer.name} {_damage(layer)}" for layer in ranked[:_MAX_NAMED]]
    sentences = [f"Damage by layer: {', '.join(worst)}."] if worst else []
    if severity is Severity.WARNING:
        sentences.append("Invented samples may overstate it; give real --inputs.")
    return " ".join(sentences) or None


def _damage(layer: LayerDamage) -> str:
    return "NaN" if layer.damage is None else f"{layer.damage:.2g}"


def layers(along_the_model: Sequence[Layer], divergence: Divergence) -> list[LayerDamage]:
    """Rank the layers, the worst first. `parting` holds those that must be put back."""
    ranked = []
    for place, layer in sorted(enumerate(along_the_model), key=lambda item: -item[1].damage):
        site = replace(divergence, ends=layer.ends)
        nodes = site.nodes()[1]
        weighty = [node for node in nodes if node.op_type in quantizers.WITH_WEIGHTS]
        name = next(map(walk.label, weighty or nodes), layer.ends[-1])
        damage = float(f"{layer.damage:.3g}") if math.isfinite(layer.damage) else None
        ranked.append(LayerDamage(name, _labels(site, 1), damage, layer.ends[0] in divergence.ends, place))
    return ranked


def replace_regions(model: Model, divergences: Sequence[Divergence]) -> Remedy:
    """Describe the model that has the reference's nodes in place of these regions."""
    sites = [_labels(divergence, 1) or list(divergence.ends) for divergence in divergences]
    edits = [f"put back the reference's {some(labels, 1)}" for labels in sites]
    return Remedy(model, description=Fix(edits=edits), changes_results=True)


def restored_layers(model: Model, ranked: Sequence[LayerDamage]) -> Remedy:
    """Describe the lossy model whose worst layers are as the reference has them."""
    restored = [layer.name for layer in ranked if layer.is_guilty]
    edit = f"put {len(restored)} of {count(len(ranked), 'layer')} back as in the reference: {some(restored, 2)}"
    return Remedy(model, description=Fix(edits=[edit]), changes_results=True)


def _drawings(pairing: Pairing, ends: Sequence[str]) -> list[Drawing]:
    their_shapes = {name: found.shape for name, found in pairing.reference.prints.items()}
    their_shapes |= {name: their_shapes[twin] for name, twin in pairing.pairs.items() if twin in their_shapes}
    our_shapes = {name: found.shape for name, found in pairing.converted.prints.items()}

    def draw(title: str, model: Model, role: str, real: dict[str, tuple[int, ...]]) -> Drawing:
        nodes = pairing.nodes(model, ends)
        sizes = {name: shapes.text(shape) for name, shape in real.items()}
        return sketch.draw(title, model, sketch.window(model, nodes), dict.fromkeys(nodes, role), sizes)

    theirs = draw("In the reference", pairing.aligned, "original", their_shapes)
    boxes = [
        box if box.operator else replace(box, name=names.unmarked(pairing.pairs.get(box.name, box.name)))
        for box in theirs.boxes
    ]
    return [replace(theirs, boxes=boxes), draw("In your file", pairing.converted.model, "guilty", our_shapes)]
