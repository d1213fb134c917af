"""Traces a load or run failure to its node, the PyTorch code behind that node, and the shape that caused it."""

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping

from onnx import NodeProto, TensorProto, helper

from ortcheck.graph import cut, shapes, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import first
from ortcheck.results import Kind
from ortcheck.rules import Evidence
from ortcheck.runtime.probes import Shapes
from ortcheck.runtime.trial import Failure, Sample

_INSIDE_PYTORCH = re.compile(r"[/\\]torch[/\\]")
_NODE_NAMES = re.compile(r"Name:'(.+?)' Status|[Nn]ode \((.+?)\)")


def failing_node(model: Model, evidence: Evidence, failure: Failure, sample: Sample | None) -> NodeProto | None:
    """Return the node at which the model fails, or None if it cannot be found.

    The node is looked up by the names in the error message. Failing that, a bisection finds the shortest prefix of the
    graph that fails. `sample` is None for a failure to load.
    """
    names = [failure.node, *(match[1] or match[2] for match in _NODE_NAMES.finditer(failure.message))]
    for name in reversed(names):  # with nested subgraphs, the message names the innermost node last
        for node in walk.all_nodes(model.proto):
            if node.name == name:
                return node

    nodes = model.index.nodes

    def prefix_fails(length: int) -> bool:
        prefix = cut.exposing(model, walk.outputs_of(nodes[:length]))
        outcome = evidence.runtime.run_uncached(prefix, [sample] if sample else [])
        return outcome.outputs(sample) is None if sample else outcome.failure is not None

    if not nodes or failure.kind is Kind.HANG or not prefix_fails(len(nodes)):
        return None
    if sample is None and _fails_without_nodes(model, evidence):
        return None
    return nodes[first(len(nodes), prefix_fails) - 1]


def _fails_without_nodes(model: Model, evidence: Evidence) -> bool:
    """Return True if a model that only returns the inputs does not load either, as with an unknown opset."""
    # ONNX Runtime loads no graph that is entirely empty.
    inputs = list(model.index.inputs.values()) or [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])]
    empty = model.derive(cut.extract(model, [], inputs, inputs))
    return evidence.runtime.run_uncached(empty, []).failure is not None


def source(node: NodeProto) -> str | None:
    """Describe the PyTorch module and line of user code behind a node. Return None if the exporter recorded neither."""
    recorded = {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in node.metadata_props}
    parts = []
    if module := _module(node, recorded):
        parts.append(f"module {module}")
    # Dynamo lists frames from the outside in, TorchScript from the inside out.
    frames = re.findall(r'File "(.+?)", line (\d+)', recorded.get("stack_trace", ""))[::-1]
    frames += re.findall(r"([^\s#]+\.py)\((\d+)\)", node.doc_string)
    users_frames = [f"{file}:{line}" for file, line in frames if not _INSIDE_PYTORCH.search(file)]
    return ", ".join(parts + users_frames[:1]) or None


def _module(node: NodeProto, recorded: Mapping[str, str]) -> str:
    """Return the name of the PyTorch module that a node was exported from, or an empty string if it is unknown.

    The dynamo exporter records the module path in the node's metadata, with the operator as the last entry. The
    TorchScript exporter puts the path in the node's name.
    """
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError, SyntaxError):
        name = ast.literal_eval(recorded["name_scopes"])[-2]
        qualified_class = ast.literal_eval(recorded["class_hierarchy"])[-2]
        return f"{name} ({str(qualified_class).rpartition('.')[2]})".strip()
    if not node.name.startswith("/"):
        return ""
    return str(node.name.rpartition("/")[0].strip("/").replace("/", "."))


def shapes_and_cause(model: Model, evidence: Evidence, node: NodeProto, sample: Sample) -> list[str]:
    """Return sentences that give the failing node's input shapes, the shapes that work, and where they first diverge.

    The list is empty for a node in a subgraph or a function.
    """
    index = model.index
    if not any(name in index.producer for name in node.output):  # it is not in the main graph
        return []
    operands = [name for name in node.input if name and name not in index.constant]
    computed = walk.outputs_of(index.nodes[i] for i in sorted(index.ancestors(operands)))
    upstream = [name for name in dict.fromkeys([*index.inputs, *computed]) if name not in index.constant]
    seen = evidence.runtime.probe_shapes(model, [sample, *evidence.samples[:1]], upstream)
    failing = seen.pop(sample, {})
    working = next(iter(seen.values()), {})

    lines = []
    if _listed(failing, operands):
        lines.append(f"{node.op_type} receives {_listed(failing, operands)}.")
    if working and _listed(working, operands) != _listed(failing, operands):
        lines.append(f"On a different input that ortcheck found to work, it receives {_listed(working, operands)}.")
    if cause := _cause(model, upstream, failing, working):
        lines.append(cause)
    return lines


def _cause(model: Model, upstream: list[str], failing: Shapes, working: Shapes) -> str | None:
    """Return a sentence that says where the wrong shape first appears, or None if nothing stands out.

    It names the first upstream tensor whose shape contradicts its annotation, or whose rank is different on a working
    sample. If there is no such tensor, it names the inputs whose shapes differ between the two samples.
    """
    index = model.index
    annotations = shapes.annotations(model.proto)
    for name in upstream:
        if name not in failing:
            continue
        declared = shapes.dims(annotations.get(name))
        if not shapes.admits(declared, failing[name]):
            conflict = f"the model declares {shapes.text(declared or [])}"
        elif name in working and len(working[name]) != len(failing[name]):
            conflict = f"it is {shapes.text(working[name])} on the input that works"
        else:
            continue
        origin = walk.label(index.nodes[index.producer[name]]) if name in index.producer else "the sample"
        return f"The problem starts at {origin}: {name} is {shapes.text(failing[name])}, but {conflict}."
    changed = [name for name in index.inputs if name in working and working[name] != failing.get(name)]
    if not changed:
        return None
    return (
        f"The problem starts at the inputs: {_listed(working, changed)} runs, and {_listed(failing, changed)} does not."
    )


def _listed(known: Shapes, names: Iterable[str]) -> str:
    """Format each name whose shape is known as `name shape`, separated by commas."""
    return ", ".join(f"{name} {shapes.text(known[name])}" for name in names if name in known)
