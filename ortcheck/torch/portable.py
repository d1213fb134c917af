"""Exact edits that let a fresh export work on older runtimes too, which a check on a newer one cannot ask for."""

from collections.abc import Iterator

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

_OLDEST_IR_VERSION = 4  # before it, every weight had to be an input


def adapt(proto: ModelProto) -> list[str]:
    """Edit the model in place, and say what the user should know of it."""
    _lower_ir_version(proto)
    pools = [node for node in _nodes(proto.graph) if _counts_padding_that_it_lacks(node)]
    if not pools:
        return []
    for pool in pools:
        _attributes(pool)["count_include_pad"].i = 0
    noun = "node" if len(pools) == 1 else "nodes"
    return [
        f"Set count_include_pad=0 on {len(pools)} AveragePool {noun} with ceil_mode and no padding: "
        "it means the same, and older runtimes get the last window wrong without it."
    ]


def _lower_ir_version(proto: ModelProto) -> None:
    """The dynamo exporter states a newer one than its opset needs, and older runtimes refuse the number alone."""
    for_opsets = helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)
    needed = max(for_opsets, _OLDEST_IR_VERSION)
    proto.ir_version = min(proto.ir_version, needed)


def _counts_padding_that_it_lacks(node: NodeProto) -> bool:
    """Whether this is an AveragePool with `ceil_mode` and `count_include_pad`, and no padding."""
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
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
