"""Build the figures of the HTML report: graph drawings for findings, and the plot of errors along the graph."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto

from ortcheck.compare.regions.measurement import Measurement
from ortcheck.graph import shapes, walk
from ortcheck.graph.diff import Diff
from ortcheck.graph.model import Model
from ortcheck.isolate.fault import Fault
from ortcheck.isolate.search import Search
from ortcheck.repair import fences
from ortcheck.report import sketch
from ortcheck.report.fault_runs import DrawnShapes, FaultRuns, Snapshot
from ortcheck.results import Drawing, Finding, Point, Profile, Stage

_MAX_POINTS = 200
_MAX_SITES = 2


def of_fault(fault: Fault, fault_runs: FaultRuns) -> list[Drawing]:
    """Draw a fault's reduced model before the optimizer, after it, and with the fix applied."""
    model = fault.case.model
    faulty = model.index.holding(fault.nodes)
    nodes = sketch.window(model, faulty)
    tensors = sketch.tensors(model, nodes)
    sizes = _sizes(model, tensors, fault_runs.shapes)
    input_sizes = {name: size for name, size in sizes.items() if name in model.index.inputs}

    def after(snapshot: Snapshot, role: str) -> Drawing:
        outcome = snapshot.outcome
        if outcome.graph is None:
            why = outcome.failure.summary if outcome.failure else "This runtime or provider does not save its graph."
            return Drawing(snapshot.title, [], [], why)
        graph = outcome.graph
        roles = _roles_of_changes(model, graph, role)
        near = {i for i, node in enumerate(graph.index.nodes) if not _edges(node).isdisjoint(tensors)}
        shown = sketch.window(graph, near & roles.keys() or near)
        known = _sizes(graph, sketch.tensors(graph, shown), snapshot.shapes) | input_sizes
        drawing = sketch.draw(snapshot.title, graph, shown, roles, known)
        if len(outcome.accepted(fault.case.samples)) < len(fault.case.samples):
            return replace(
                drawing, note=f"This graph does not run, so the shapes are the declared ones. {drawing.note}"
            )
        return drawing

    is_of_kernel = fault.provider is not None and not fault.culprits
    title = "What the provider gets wrong" if is_of_kernel else "Before the optimizer"
    drawings = [sketch.draw(title, model, nodes, dict.fromkeys(faulty, "faulty"), sizes)]
    if not is_of_kernel:
        drawings.append(after(fault_runs.faulty, "wrong"))
    if fault_runs.repaired:
        drawings.append(after(fault_runs.repaired, "repaired"))
    return drawings


def of_defect(finding: Finding, model: Model, repaired: Model | None) -> list[Drawing]:
    """Draw the faulty nodes of a model that is wrong without optimization, before and after the fix.

    The model may not run, so the shapes come from shape inference.
    """
    labels = set(finding.nodes[:_MAX_SITES])
    faulty = _holding_labels(model, labels)
    if not faulty:
        return []
    drawings = [_as_declared("As exported", model, dict.fromkeys(faulty, "faulty"))]
    if repaired:
        site = {name for i in faulty for name in _edges(model.index.nodes[i])}
        roles = dict.fromkeys(_holding_labels(repaired, labels), "plain")
        for i, role in _roles_of_changes(model, repaired, "repaired").items():
            if not site.isdisjoint(_edges(repaired.index.nodes[i])):
                roles[i] = role
        drawings.append(_as_declared("After the fix", repaired, roles))
    return drawings


def profile(search: Search) -> list[Profile]:
    """Return the plot data for the highest level or tool that was compared region by region. Empty if none was."""
    for judgement in reversed(search.judgements):
        candidate = judgement.comparison.candidate
        mismatches = [mismatch for mismatch in search.mismatches if mismatch.level is candidate.level]
        by_tensor = {measurement.tensor: measurement for measurement in judgement.measurements}
        for mismatch in mismatches:  # the measurements cover the first sample, but a fault may need another
            if mismatch.nodes and mismatch.tensor:
                by_tensor[mismatch.tensor] = Measurement(mismatch.tensor, mismatch.error, mismatch.noise, is_wrong=True)
        if not by_tensor:
            continue
        title = f"level {candidate.level}" if candidate.stage is Stage.SESSION else str(candidate.stage)
        if any(mismatch.failure for mismatch in mismatches):
            title += ", on a sample that it can run"
        points = [
            Point(place, str(found.tensor), found.error.size, found.noise, found.is_wrong)
            for place, found in enumerate(by_tensor.values())
        ]
        return [Profile(title, len(points), sum(point.is_wrong for point in points), _thinned(points))]
    return []


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Reduce the points to at most `_MAX_POINTS`, keeping the worst of each group of consecutive points."""
    step = math.ceil(len(points) / _MAX_POINTS)
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    return [max(stretch, key=lambda point: (point.is_wrong, point.error)) for stretch in stretches]


def _holding_labels(model: Model, labels: set[str]) -> list[int]:
    """Return the indices of the main graph's nodes that have one of these names, or contain such a node."""
    nodes = enumerate(model.index.nodes)
    return [i for i, node in nodes if not labels.isdisjoint(map(walk.label, walk.with_inner([node])))]


def _as_declared(title: str, model: Model, roles: Mapping[int, str]) -> Drawing:
    nodes = sketch.window(model, roles)
    return sketch.draw(title, model, nodes, roles, _sizes(model, sketch.tensors(model, nodes), {}))


def _edges(node: NodeProto) -> set[str]:
    return {*node.input, *node.output} - {""}


def _roles_of_changes(before: Model, after: Model, role: str) -> dict[int, str]:
    """Map each new or rewired node of `after` to `role`, and each fence node to `"fence"`, by node index."""
    diff = Diff(before, after)
    working = set(after.index.working)
    roles = {}
    for i, node in enumerate(after.index.nodes):
        earlier = diff.counterpart(node)
        if str(node.name).startswith(fences.PREFIX):
            roles[i] = "fence"
        elif (earlier is None or _is_rewired(before, earlier, node)) and (i in working or role == "repaired"):
            roles[i] = role
    return roles


def _is_rewired(before: Model, old: NodeProto, new: NodeProto) -> bool:
    """Return True if a node reads different inputs than before, ignoring renamed constants and fences."""
    if len(old.input) != len(new.input):
        return True
    changed = [(was, now) for was, now in zip(old.input, new.input, strict=True) if was != now]
    return any(was not in before.index.constant and fences.PREFIX not in str(now) for was, now in changed)


def _sizes(model: Model, names: Iterable[str], real: DrawnShapes) -> dict[str, str]:
    """Format the shape of each named tensor: from the run if `real` has any shapes, otherwise from shape inference."""
    sizes = {}
    for name in names:
        dims = real.get(name) if real else shapes.dims(model.type_of(name))
        if dims is not None:
            sizes[name] = shapes.text(dims)
    return sizes
