"""Recognizes the operators that ONNX Runtime writes for one kind of CPU when it saves a model at its highest level.

Their weights are stored in blocks whose size depends on the CPU, and the file does not say which CPU that was. On
another CPU they fail, or silently give wrong results at every optimization level alike.
"""

from onnx import NodeProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model

_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def tied_nodes(model: Model) -> list[NodeProto]:
    """Return the nodes that are tied to the CPU that saved the model."""
    nodes = walk.all_nodes(model.proto)
    return [node for node in nodes if node.domain in _LAYOUT_DOMAINS or node.op_type == "NhwcFusedConv"]
