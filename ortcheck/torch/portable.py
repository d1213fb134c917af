"""Edits a freshly exported model so that it also works on older ONNX Runtime releases, without changing its results.

The edits are always made, because a check on a newer release would not show that they are needed.
"""

from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

_OLDEST_IR_VERSION = 4  # in older IR versions, every initializer must also be a graph input


def adapt(proto: ModelProto) -> list[str]:
    """Edit the model in place so that it works on older runtimes, and return notes on the edits for the report.

    The IR version is lowered, which gets no note. `count_include_pad` is cleared on each AveragePool with `ceil_mode`
    and no padding, because older runtimes otherwise divide the last, partial window by the full kernel size.
    """
    _lower_ir_version(proto)
    pools = [node for node in _nodes(proto.graph) if _has_needless_count_include_pad(node)]
    if not pools:
        return []
    for pool in pools:
        _attributes(pool)["count_include_pad"].i = 0
    noun = "node" if len(pools) == 1 else "nodes"
    return [
        f"Set count_include_pad=0 on {len(pools)} AveragePool {noun} with ceil_mode and no padding. "
        "This computes the same result, and avoids a wrong last window in older ONNX Runtime releases."
    ]


def _lower_ir_version(proto: ModelProto) -> None:
    """Lower the model's IR version, in place, to the oldest that its opsets allow.

    The dynamo exporter writes a newer IR version than the opset needs, and older runtimes reject the model for that
    number alone.
    """
    for_opsets = helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
    needed = max(for_opsets, _OLDEST_IR_VERSION)
    proto.ir_version = min(proto.ir_version, needed)


def _has_needless_count_include_pad(node: NodeProto) -> bool:
    """Return True if `node` is an AveragePool that sets `ceil_mode` and `count_include_pad` but has no padding."""
    if node.op_type != "AveragePool":
        return False
    attributes = _attributes(node)
    if "pads" in attributes and any(attributes["pads"].ints):
        return False
    if "auto_pad" in attributes and b"SAME" in attributes["auto_pad"].s:
        return False
    return all(name in attributes and attributes[name].i for name in ("ceil_mode", "count_include_pad"))


def _attributes(node: NodeProto) -> dict[str, AttributeProto]:
    return {attribute.name: attribute for attribute in node.attribute}


def _nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield every node of `graph` and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
