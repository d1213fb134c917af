"""Turn the relevant part of a graph into boxes and arrows, as plain data."""

from collections.abc import Collection, Mapping

from onnx import NodeProto, TensorProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.report import notation
from ortcheck.results import Box, Drawing

_MAX_NODES = 20
_MAX_IN_FOCUS = 13  # which leaves room for their neighbours
_MAX_ENDS = 12
_MAX_ARGUMENTS = 6
_COMPUTED = "·"  # an operand that is no constant


def window(model: Model, focus: Collection[int]) -> list[int]:
    """Choose the indices of the nodes to draw: all of a small graph, or else `focus` and its neighbours."""
    index = model.index
    drawable = {*index.working, *(i for i in focus if index.nodes[i].op_type != "Constant")}
    if len(drawable) <= _MAX_NODES:
        return sorted(drawable)
    centre = (sorted(drawable.intersection(focus)) or index.working)[:_MAX_IN_FOCUS]
    around = sorted(index.neighbours(centre) & drawable.difference(centre))
    return sorted([*centre, *around][:_MAX_NODES])


def tensors(model: Model, nodes: Collection[int]) -> list[str]:
    """List the non-constant tensors that the given nodes read or write."""
    index = model.index
    names = (name for i in nodes for name in (*index.reads[i], *index.nodes[i].output))
    return [name for name in dict.fromkeys(names) if name and name not in index.constant]


def draw(
    title: str, model: Model, nodes: Collection[int], roles: Mapping[int, str], sizes: Mapping[str, str]
) -> Drawing:
    """Build the drawing of the given nodes. `roles` selects each node's colour, and `sizes` has shapes as text."""
    index = model.index
    constants = walk.constants(model.proto)
    boxes = [_box(model, index.nodes[i], roles.get(i, "plain"), constants, sizes) for i in nodes]
    box_of = {name: place for place, i in enumerate(nodes) for name in index.nodes[i].output if name}

    def add_end(name: str) -> int:
        boxes.append(Box("", str(name), sizes.get(name, ""), "end"))
        return len(boxes) - 1

    from_outside = [name for name in tensors(model, nodes) if name not in box_of]
    for name in from_outside[:_MAX_ENDS]:
        box_of[name] = add_end(name)
    arrows = [(box_of[name], place) for place, i in enumerate(nodes) for name in index.reads[i] if name in box_of]
    results = [name for name in index.outputs if name in box_of]
    for name in results[:_MAX_ENDS]:
        arrows.append((box_of[name], add_end(name)))

    hidden = len(set(index.working) - set(nodes))
    note = f"{hidden:,} other nodes are not drawn." if hidden else ""
    return Drawing(title, boxes, list(dict.fromkeys(arrows)), note)


def _box(
    model: Model, node: NodeProto, role: str, constants: Mapping[str, TensorProto], sizes: Mapping[str, str]
) -> Box:
    shape = sizes.get(next(iter(node.output), ""), "")
    return Box(str(node.op_type), walk.label(node), shape, role, _detail(model, node, constants))


def _detail(model: Model, node: NodeProto, constants: Mapping[str, TensorProto]) -> str:
    """Return the text after a node's operator: the operators in its subgraphs, or else its constant operands."""
    _, *inner = walk.with_inner([node])
    if inner:
        operators = dict.fromkeys(str(other.op_type) for other in inner)
        return f" {{{', '.join(operators)}}}"
    operands = node.input[:_MAX_ARGUMENTS]
    if not any(name in constants for name in operands):
        return ""
    texts = [notation.constant(model, constants[name]) if name in constants else _COMPUTED for name in operands]
    return f"({', '.join(texts)})"
