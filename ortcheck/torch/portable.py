"""Exact edits that let a fresh export work on older runtimes too, which a check on a newer one cannot ask for."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, NodeProto, helper


def adapt(proto: ModelProto) -> list[str]:
    """Edit the model in place, and say what the user should know of it."""
    # The dynamo exporter states a newer IR version than its opset needs, and older runtimes refuse the number alone.
    # Before version 4, every weight had to be an input.
    needed = max(helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True), 4)
    proto.ir_version = min(proto.ir_version, needed)
    pools = sum(_stop_counting_padding(node) for node in _nodes(proto.graph))
    if not pools:
        return []
    return [
        f"Set count_include_pad=0 on {pools} AveragePool node{'s' * (pools > 1)} with ceil_mode and no padding: "
        "it means the same, and older runtimes get the last window wrong without it."
    ]


def _stop_counting_padding(node: NodeProto) -> bool:
    if node.op_type != "AveragePool":
        return False
    given = {attribute.name: attribute for attribute in node.attribute}
    is_padded = ("pads" in given and any(given["pads"].ints)) or (
        "auto_pad" in given and b"SAME" in given["auto_pad"].s
    )
    if is_padded or not all(name in given and given[name].i for name in ("ceil_mode", "count_include_pad")):
        return False
    given["count_include_pad"].i = 0
    return True


def _nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
