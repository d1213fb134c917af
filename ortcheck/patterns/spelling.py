"""Builds the change that rewrites a fusion site in the form that ONNX Runtime's fusion matches.

A spelling is one way to write a formula with ONNX operators, and ONNX Runtime matches only a few of them. This module
also finds the first node at which a site differs from the expected spelling, so that the report can name that node.
"""

from collections.abc import Callable, Sequence
from functools import partial

from onnx import NodeProto, numpy_helper

from ortcheck.graph import walk
from ortcheck.graph.build import Builder
from ortcheck.graph.walk import Array
from ortcheck.patterns import editing
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite

_TRANSPARENT = ("Cast", "CastLike", "Identity")  # ignored when two spellings are compared
_SIGNIFICANT_DIGITS = 5  # two constants count as equal if they agree to this many digits

_Describe = Callable[[str], str | None]
"""A function that returns a constant tensor as text, or None for a tensor that is not constant."""
_Arrange = Callable[[list[str]], list[str]]
"""A function that orders the operands of an Add or Mul: `sorted` ignores their order, and `list` keeps it."""


def rewrite_to_fusable_form(
    graph: Graph, site: PatternSite, write: editing.Writer, usual: str, *, is_exact: bool = True
) -> Change:
    """Build the change that replaces a site with the equivalent nodes that ONNX Runtime can fuse.

    `write` builds those nodes, and `usual` is their formula as text for the user. Pass `is_exact=False` if the site
    only approximates that formula. The change then explains the missed fusion, but is never offered as a fix.
    """
    build = Builder("", walk.opset(graph.model.proto))
    write(build)
    node, how = _first_difference(graph, site.nodes, build.nodes)
    reason = f"{walk.label(node)} {how}. The pattern is fused when written as {usual}."
    done = f"rewrote the nodes around {walk.label(node)} as {usual}"
    if not is_exact:
        reason += " That form gives slightly different values."
    edit = partial(editing.rewrite, site=site, write=write)
    return Change(f"spelling: {node.op_type} {how}", reason, edit, done if is_exact else None)


def _first_difference(graph: Graph, own: Sequence[NodeProto], usual: Sequence[NodeProto]) -> tuple[NodeProto, str]:
    """Return the first node in `own` that has no match in `usual`, and a phrase that says how the node differs.

    The comparison gets stricter in three passes: operators only, then constants too, then operand order too. If every
    node has a match, the last node of `own` is returned.
    """
    written = {}
    usual_operations = []
    for node in usual:
        if node.op_type == "Constant":
            written[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
        else:
            usual_operations.append(node)

    def constant(name: str) -> Array | None:
        return written[name] if name in written else graph.value(name)

    def without_value(name: str) -> str | None:
        return "constant" if name in written or name in graph.constants else None

    def with_shape(name: str) -> str | None:
        value = constant(name)
        return without_value(name) if value is None or value.size == 1 else str(value.shape)

    def with_value(name: str) -> str | None:
        value = constant(name)
        if value is not None and value.size == 1 and value.dtype.kind == "f":
            return f"{value.item():.{_SIGNIFICANT_DIGITS}g}"
        return with_shape(name)

    comparisons: list[tuple[_Describe, _Arrange, str]] = [
        (without_value, sorted, "is an operation that ONNX Runtime's fusion does not expect there"),
        (with_value, sorted, "has a constant whose value or shape ONNX Runtime's fusion does not expect"),
        (with_value, list, "has its operands in an order that ONNX Runtime's fusion does not expect"),
    ]
    for describe, arrange, how in comparisons:
        expected = set(_expressions(usual_operations, describe, arrange))
        for node, expression in zip(own, _expressions(own, describe, arrange), strict=True):
            if expression not in expected and node.op_type not in _TRANSPARENT:
                return node, how
    if len(usual_operations) > len(own):
        return own[-1], "ends the formula without the final operations that ONNX Runtime's fusion expects"
    return own[-1], "ends a sequence of operations that ONNX Runtime's fusion does not match"


def _expressions(nodes: Sequence[NodeProto], describe: _Describe, arrange: _Arrange) -> list[str]:
    """Return the expression that each node computes, as text without tensor names, such as `Mul(x, constant)`."""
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
