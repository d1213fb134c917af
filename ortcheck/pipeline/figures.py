"""What the HTML report draws: the nodes of each finding, and each region's error."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto

from ortcheck.compare.measurement import Measurement
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.investigate import Investigation
from ortcheck.pipeline import sketch
from ortcheck.repair import fences
from ortcheck.results import Drawing, Finding, Kind, Point, Profile
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample

_MOST_POINTS = 200
_MOST_SITES = 2


def of_fault(runtime: Runtime, fault: Fault, stages: Mapping[str, Outcome]) -> list[Drawing]:
    """The small case, then what became of it in each of `stages`: first under the optimizer, then with the cure."""
    model = fault.case.model
    # A warning's drawings are seldom written, so they cost no trial.
    samples = fault.case.samples if fault.is_error and fault.mismatch.kind != Kind.HANG else ()
    guilty = model.index.holding(fault.nodes)
    nodes = sketch.window(model, guilty)
    names = sketch.tensors(model, nodes)
    sizes = _sizes(runtime, model, samples, names)
    drawings = [sketch.draw("Before the optimizer", model, nodes, dict.fromkeys(guilty, "guilty"), sizes)]
    for place, (title, outcome) in enumerate(stages.items()):
        if (graph := outcome.graph) is None:
            why = outcome.failure.summary if outcome.failure else "This runtime or provider does not save its graph."
            drawings.append(Drawing(title, [], [], why))
            continue
        roles = _changes(model, graph, "cured" if place else "wrong")
        near = {i for i, node in enumerate(graph.index.nodes) if not _edges(node).isdisjoint(names)}
        shown = sketch.window(graph, near & roles.keys() or near)
        fed = {name: size for name, size in sizes.items() if name in model.index.inputs}
        known = _sizes(runtime, graph, samples, sketch.tensors(graph, shown)) | fed
        drawing = sketch.draw(title, graph, shown, roles, known)
        if any(outcome.outputs(sample) is None for sample in fault.case.samples):
            drawing = replace(drawing, note=f"It does not run, so shapes are as declared. {drawing.note}")
        drawings.append(drawing)
    return drawings


def of_defect(finding: Finding, model: Model, repaired: Model | None) -> list[Drawing]:
    """No optimizer has a part in this, and the model may not run: the shapes are those that the file implies."""
    labels = set(finding.nodes[:_MOST_SITES])

    def named(graph: Model) -> list[int]:
        nodes = enumerate(graph.index.nodes)
        return [i for i, node in nodes if not labels.isdisjoint(map(walk.label, walk.with_inner([node])))]

    def drawn(title: str, graph: Model, roles: Mapping[int, str]) -> Drawing:
        nodes = sketch.window(graph, roles)
        return sketch.draw(title, graph, nodes, roles, _inferred(graph, sketch.tensors(graph, nodes)))

    drawings = [drawn("As exported", model, dict.fromkeys(named(model), "guilty"))] if named(model) else []
    if drawings and repaired:
        site = {name for i in named(model) for name in _edges(model.index.nodes[i])}
        changed = _changes(model, repaired, "cured")
        near = {i: changed[i] for i in changed if not site.isdisjoint(_edges(repaired.index.nodes[i]))}
        drawings.append(drawn("After the fix", repaired, dict.fromkeys(named(repaired), "plain") | near))
    return drawings


def _edges(node: NodeProto) -> set[str]:
    return {*node.input, *node.output} - {""}


def _changes(before: Model, after: Model, role: str) -> dict[int, str]:
    """The role of each node of `after` that is new, or has other operands."""
    old = {(node.op_type, len(node.input), *node.output): node for node in before.index.nodes}
    roles, working = {}, set(after.index.working)
    for i, node in enumerate(after.index.nodes):
        twin = old.get((node.op_type, len(node.input), *node.output))
        pairs = zip(twin.input if twin else (), node.input, strict=False)
        # A constant may only have got another name.
        is_rewired = any(a != b and a not in before.index.constant and fences.PREFIX not in str(b) for a, b in pairs)
        if str(node.name).startswith(fences.PREFIX):
            roles[i] = "fence"
        elif (twin is None or is_rewired) and (i in working or role == "cured"):
            roles[i] = role
    return roles


def _inferred(model: Model, names: Iterable[str]) -> dict[str, str]:
    found = ((name, shapes.dims(model.type_of(name))) for name in names)
    return {name: shapes.text(dims) for name, dims in found if dims is not None}


def _sizes(runtime: Runtime, model: Model, samples: Sequence[Sample], names: Collection[str]) -> dict[str, str]:
    """Real shapes where the model runs."""
    lists = {name for node in model.index.nodes if node.op_type == "SequenceConstruct" for name in node.output}
    asked = [name for name in names if name not in lists]
    seen = runtime.probe_shapes(model, samples, asked).get(samples[0]) if samples and asked else None
    return {name: shapes.text(shape) for name, shape in seen.items()} if seen else _inferred(model, names)


def profile(found: Investigation) -> list[Profile]:
    """Of the highest optimizer whose regions were judged. It runs nothing."""
    measured = found.bench.judge(found.model, found.samples).measurements
    for optimizer, outcome in list(zip(found.optimizers, found.outcomes, strict=False))[::-1]:
        measurements = {r.tensor: r for r in (measured.get(outcome.graph, ()) if outcome.graph else ())}
        # Readings are of the first sample, and a fault may need another.
        for where, seen in found.first_look:
            if where is optimizer and seen.nodes and seen.tensor:
                measurements[seen.tensor] = Measurement(seen.tensor, seen.error, seen.noise, is_wrong=True)
        if measurements:
            points = [
                Point(place, str(r.tensor), r.error.size, r.noise, r.is_wrong)
                for place, r in enumerate(measurements.values())
            ]
            title = f"level {optimizer.level}" if optimizer.stage == "session" else optimizer.stage
            fails = any(where is optimizer and seen.failure for where, seen in found.first_look)
            title += ", on a sample that it can run" * fails
            return [Profile(title, len(points), sum(point.is_wrong for point in points), _thinned(points))]
    return []


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The worst of each stretch."""
    step = math.ceil(len(points) / _MOST_POINTS)
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    return [max(stretch, key=lambda point: (point.is_wrong, point.error)) for stretch in stretches]
