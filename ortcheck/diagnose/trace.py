"""From a failure back to the node, its source and its cause."""

import ast
import contextlib
import re

from onnx import NodeProto

from ortcheck.graph import cut, shapes, walk
from ortcheck.graph.model import Model
from ortcheck.isolate.minimal import first
from ortcheck.results import Kind
from ortcheck.rules import Evidence
from ortcheck.runtime.trial import Failure, Sample

_LIBRARY = re.compile(r"[/\\]torch[/\\]")


def failing_node(model: Model, evidence: Evidence, failure: Failure, sample: Sample | None) -> NodeProto | None:
    """By the name in the message; a node without one is searched for."""
    names = re.findall(r"Name:'(.+?)' Status|[Nn]ode \((.+?)\)", failure.message)
    for name in reversed([*filter(None, [failure.node]), *(a or b for a, b in names)]):  # the innermost comes last
        if node := next((node for node in walk.all_nodes(model.proto) if node.name == name), None):
            return node
    nodes, samples = model.index.nodes, [sample] if sample else []

    def fails(count: int) -> bool:
        head = cut.exposing(model, [name for node in nodes[:count] for name in node.output if name])
        outcome = evidence.runtime.run_afresh(head, samples)
        return bool(outcome.failure or (sample and outcome.outputs(sample) is None))

    return nodes[first(len(nodes), fails) - 1] if nodes and failure.kind != Kind.HANG and fails(len(nodes)) else None


def source(node: NodeProto) -> str | None:
    """The PyTorch module and the line of the user's code, where the exporter recorded them."""
    recorded = {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in node.metadata_props}
    module = node.name.rpartition("/")[0].strip("/").replace("/", ".") if node.name.startswith("/") else ""
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError, SyntaxError):
        name, kind = (ast.literal_eval(recorded[key])[-2] for key in ("name_scopes", "class_hierarchy"))
        module = f"{name} ({str(kind).rpartition('.')[2]})".strip()
    # Dynamo lists frames from the outside in, TorchScript from the inside out.
    frames = re.findall(r'File "(.+?)", line (\d+)', recorded.get("stack_trace", ""))[::-1]
    frames += re.findall(r"([^\s#]+\.py)\((\d+)\)", node.doc_string)
    line = next((f"{file}:{number}" for file, number in frames if not _LIBRARY.search(file)), "")
    return ", ".join(filter(None, [module and f"module {module}", line])) or None


def shapes_and_cause(model: Model, evidence: Evidence, node: NodeProto, sample: Sample) -> list[str]:
    """What the node is given, what it should be, and where the two part."""
    index = model.index
    if not any(name in index.producer for name in node.output):
        return []
    given = [name for name in node.input if name and name not in index.constant]
    earlier = [name for i in sorted(index.ancestors(given)) for name in index.nodes[i].output if name]
    names = [name for name in dict.fromkeys([*index.inputs, *earlier]) if name not in index.constant]
    seen = evidence.runtime.probe_shapes(model, [sample, *evidence.samples[:1]], names)
    actual, declared = seen.pop(sample, {}), shapes.annotations(model.proto)
    usual = next(iter(seen.values()), {})

    def expected(name: str) -> str | None:
        """Only where the actual shape cannot be what the exporter had in mind."""
        dims = shapes.dims(declared.get(name))
        if not shapes.admits(dims, actual[name]):
            return f"the file says {shapes.text(dims or [])}"
        differs = name in usual and len(usual[name]) != len(actual[name])
        return f"it is {shapes.text(usual[name])} where the model runs" if differs else None

    def listed(found: dict[str, tuple[int, ...]], which: list[str]) -> str:
        return ", ".join(f"{name} {shapes.text(found[name])}" for name in which if name in found)

    lines = [f"{node.op_type} gets {listed(actual, given)}."] if listed(actual, given) else []
    if usual and listed(usual, given) != listed(actual, given):
        lines.append(f"Where the model runs, it gets {listed(usual, given)}.")
    if cause := next((name for name in names if name in actual and expected(name)), None):
        maker = walk.label(index.nodes[index.producer[cause]]) if cause in index.producer else "the sample"
        lines.append(f"It starts at {maker}: {cause} is {shapes.text(actual[cause])}, but {expected(cause)}.")
    elif changed := [name for name in index.inputs if name in usual and usual[name] != actual.get(name)]:
        lines.append(f"It starts at the inputs: {listed(usual, changed)} runs, and {listed(actual, changed)} does not.")
    return lines
