"""Turns the part of a graph that matters into boxes and arrows, as plain data."""

from collections.abc import Collection, Mapping

from onnx import NodeProto, TensorProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.report import notation
from ortcheck.results import Box, Drawing

_MOST_NODES = 20
_MOST_ENDS = 12
_MOST_ARGUMENTS = 6


def window(model: Model, focus: Collection[int]) -> list[int]:
    """The nodes to draw: all of a small graph, or else the first of `focus` and their neighbours."""
    index = model.index
    drawable = {*index.working, *(i for i in focus if index.nodes[i].op_type != "Constant")}
    if len(drawable) <= _MOST_NODES:
        return sorted(drawable)
    chosen = (sorted(drawable.intersection(focus)) or index.working)[: _MOST_NODES * 2 // 3]
    return sorted([*chosen, *sorted(index.neighbours(chosen) & drawable - {*chosen})][:_MOST_NODES])


def tensors(model: Model, nodes: Collection[int]) -> list[str]:
    """What these nodes make and read, constants aside."""
    index = model.index
    names = (name for i in nodes for name in (*index.reads[i], *index.nodes[i].output))
    return [name for name in dict.fromkeys(names) if name and name not in index.constant]


def draw(
    title: str, model: Model, nodes: Collection[int], roles: Mapping[int, str], sizes: Mapping[str, str]
) -> Drawing:
    """`sizes` are the shapes of tensors, as text."""
    index, stored = model.index, walk.constants(model.proto)
    made = {name: place for place, i in enumerate(nodes) for name in index.nodes[i].output if name}
    read = dict.fromkeys(name for i in nodes for name in index.reads[i] if name not in index.constant)
    boxes = [_box(model, index.nodes[i], roles.get(i, "plain"), stored, sizes) for i in nodes]
    for name in [name for name in read if name not in made][:_MOST_ENDS]:
        made[name] = len(boxes)
        boxes.append(Box("", str(name), sizes.get(name, ""), "end"))
    arrows = [(made[name], place) for place, i in enumerate(nodes) for name in index.reads[i] if name in made]
    for name in [name for name in index.outputs if name in made][:_MOST_ENDS]:
        arrows.append((made[name], len(boxes)))
        boxes.append(Box("", str(name), sizes.get(name, ""), "end"))
    hidden = len(set(index.working) - set(nodes))
    return Drawing(title, boxes, list(dict.fromkeys(arrows)), f"{hidden:,} other nodes are not drawn." * bool(hidden))


def _box(model: Model, node: NodeProto, role: str, stored: Mapping[str, TensorProto], sizes: Mapping[str, str]) -> Box:
    arguments = [
        notation.constant(model, stored[name]) if name in stored else "·" for name in node.input[:_MOST_ARGUMENTS]
    ]
    inner = dict.fromkeys(str(other.op_type) for other in list(walk.with_inner([node]))[1:])
    detail = f"({', '.join(arguments)})" if set(arguments) - {"·"} else ""
    detail = f" {{{', '.join(inner)}}}" if inner else detail
    return Box(str(node.op_type), walk.label(node), sizes.get(next(iter(node.output), ""), ""), role, detail)
