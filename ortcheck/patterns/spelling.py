"""The change that writes a site as ONNX Runtime expects it, and names the node that departs from that."""

from collections.abc import Callable, Sequence
from functools import partial

from onnx import NodeProto, numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.walk import Array
from ortcheck.patterns import editing
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite

_TRANSPARENT = ("Cast", "CastLike", "Identity")
_DIGITS = 5  # to which two constants must agree

_Describe = Callable[[str], str | None]
"""Gives the text of a constant, and None for any other tensor."""
_Arrange = Callable[[list[str]], list[str]]
"""Orders the operands of a sum or a product."""


def respelling(graph: Graph, site: PatternSite, write: editing.Writer, usual: str, *, is_exact: bool = True) -> Change:
    """`write` makes the spelling that fuses, and `usual` is that spelling as text.

    `is_exact` is false if the site only comes close to it.
    """
    build = Builder("", walk.opset(graph.model.proto))
    write(build)
    node, how = _departure(graph, site.nodes, build.nodes)
    reason = f"{walk.label(node)} {how}. It fuses when written as {usual}."
    done = f"wrote the site at {walk.label(node)} as {usual}"
    if not is_exact:
        reason += " That gives slightly other values."
    edit = partial(editing.rewrite, site=site, write=write)
    return Change(f"spelling: {node.op_type} {how}", reason, edit, done if is_exact else None)


def _departure(graph: Graph, own: Sequence[NodeProto], usual: Sequence[NodeProto]) -> tuple[NodeProto, str]:
    """The first of the site's nodes that the usual spelling lacks, by ever finer comparison, and how it differs."""
    written = {
        node.output[0]: numpy_helper.to_array(node.attribute[0].t) for node in usual if node.op_type == "Constant"
    }
    steps = [node for node in usual if node.op_type != "Constant"]

    def constant(name: str) -> Array | None:
        return written[name] if name in written else graph.value(name)

    def anonymous(name: str) -> str | None:
        return "constant" if name in written or name in graph.constants else None

    def with_shape(name: str) -> str | None:
        value = constant(name)
        return anonymous(name) if value is None or value.size == 1 else str(value.shape)

    def with_value(name: str) -> str | None:
        value = constant(name)
        if value is not None and value.size == 1 and value.dtype.kind == "f":
            return f"{value.item():.{_DIGITS}g}"
        return with_shape(name)

    comparisons: list[tuple[_Describe, _Arrange, str]] = [
        (anonymous, sorted, "is a step that ONNX Runtime does not expect there"),
        (with_value, sorted, "has another constant than ONNX Runtime expects, in value or in shape"),
        (with_value, list, "has its operands in another order than ONNX Runtime expects"),
    ]
    for describe, arrange, how in comparisons:
        expected = set(_expressions(steps, describe, arrange))
        for node, expression in zip(own, _expressions(own, describe, arrange), strict=True):
            if expression not in expected and node.op_type not in _TRANSPARENT:
                return node, how
    if len(steps) > len(own):
        return own[-1], "ends the formula before the last steps that ONNX Runtime expects"
    return own[-1], "ends a spelling that ONNX Runtime does not match"


def _expressions(nodes: Sequence[NodeProto], describe: _Describe, arrange: _Arrange) -> list[str]:
    """What each node computes, as text without names."""
    known: dict[str, str] = {}
    for node in nodes:
        operands = [known.get(name) or describe(name) or "x" for name in node.input]
        if node.op_type in _TRANSPARENT:
            known[node.output[0]] = operands[0]
        elif node.op_type.startswith("Reduce"):  # its axes are an input only in some opsets
            known[node.output[0]] = f"{node.op_type}({operands[0]})"
        else:
            arranged = arrange(operands) if node.op_type in ("Add", "Mul") else operands
            known[node.output[0]] = f"{node.op_type}({', '.join(arranged)})"
    return [known[node.output[0]] for node in nodes]
