"""From a failure back to the node, its source and its cause."""

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping

from onnx import NodeProto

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
    """By the name in the message; a node without one is searched for."""
    names = [failure.node, *(match[1] or match[2] for match in _NODE_NAMES.finditer(failure.message))]
    for name in reversed(names):  # the innermost comes last
        for node in walk.all_nodes(model.proto):
            if node.name == name:
                return node

    nodes = model.index.nodes

    def head_fails(length: int) -> bool:
        head = cut.exposing(model, walk.outputs_of(nodes[:length]))
        outcome = evidence.runtime.run_afresh(head, [sample] if sample else [])
        return outcome.outputs(sample) is None if sample else outcome.failure is not None

    if not nodes or failure.kind is Kind.HANG or not head_fails(len(nodes)):
        return None
    return nodes[first(len(nodes), head_fails) - 1]


def source(node: NodeProto) -> str | None:
    """The PyTorch module and the line of the user's code, where the exporter recorded them."""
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
    """Dynamo records it, with the operator as the last entry. TorchScript puts it in the node's name."""
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError, SyntaxError):
        name = ast.literal_eval(recorded["name_scopes"])[-2]
        qualified_class = ast.literal_eval(recorded["class_hierarchy"])[-2]
        return f"{name} ({str(qualified_class).rpartition('.')[2]})".strip()
    if not node.name.startswith("/"):
        return ""
    return str(node.name.rpartition("/")[0].strip("/").replace("/", "."))


def shapes_and_cause(model: Model, evidence: Evidence, node: NodeProto, sample: Sample) -> list[str]:
    """Sentences on what the node is given, what it should be, and where the two part."""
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
        lines.append(f"{node.op_type} gets {_listed(failing, operands)}.")
    if working and _listed(working, operands) != _listed(failing, operands):
        lines.append(f"Where the model runs, it gets {_listed(working, operands)}.")
    if cause := _cause(model, upstream, failing, working):
        lines.append(cause)
    return lines


def _cause(model: Model, upstream: list[str], failing: Shapes, working: Shapes) -> str | None:
    """The first tensor whose shape cannot be what the exporter had in mind, or else the inputs."""
    index = model.index
    annotations = shapes.annotations(model.proto)
    for name in (name for name in upstream if name in failing):
        declared = shapes.dims(annotations.get(name))
        if not shapes.admits(declared, failing[name]):
            objection = f"the file says {shapes.text(declared or [])}"
        elif name in working and len(working[name]) != len(failing[name]):
            objection = f"it is {shapes.text(working[name])} where the model runs"
        else:
            continue
        maker = walk.label(index.nodes[index.producer[name]]) if name in index.producer else "the sample"
        return f"It starts at {maker}: {name} is {shapes.text(failing[name])}, but {objection}."
    changed = [name for name in index.inputs if name in working and working[name] != failing.get(name)]
    if not changed:
        return None
    return f"It starts at the inputs: {_listed(working, changed)} runs, and {_listed(failing, changed)} does not."


def _listed(known: Shapes, names: Iterable[str]) -> str:
    return ", ".join(f"{name} {shapes.text(known[name])}" for name in names if name in known)
