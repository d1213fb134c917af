"""Lay out the boxes of a graph drawing with Graphviz. Graphviz gets only their sizes, never text from the model."""

from dataclasses import dataclass
from typing import NamedTuple

from ortcheck.report.render.words import printable
from ortcheck.results import Box, Drawing

_POINTS = 72  # to an inch
# The widths of a character in the style sheet's two monospace sizes.
_LARGE = 7.3
_SMALL = 6.1
_PADDING = 18
_LONGEST_LINE = 34


@dataclass(frozen=True)
class Placed:
    """A box with its shortened texts, its centre and its size, in the units of the SVG."""

    box: Box
    operator: str
    detail: str
    name: str
    shape: str
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class Layout:
    """A drawing with all positions computed, ready for the SVG template."""

    width: float
    height: float
    boxes: list[Placed]
    arrows: list[str]
    """The SVG path of each arrow."""


class _Texts(NamedTuple):
    """The text in a box: the operator and its detail on one line, the name and the shape on the next."""

    operator: str
    detail: str
    name: str
    shape: str


def lay_out(drawing: Drawing) -> Layout | None:
    """Place the boxes from top to bottom and route the arrows. Return None if pygraphviz is not installed."""
    try:
        from pygraphviz import AGraph
    except ImportError:
        return None

    graph = AGraph(directed=True, ranksep=0.2, nodesep=0.2)
    graph.node_attr.update(shape="box", label="", fixedsize="true")
    graph.edge_attr.update(arrowhead="none")
    texts = [_texts(box) for box in drawing.boxes]
    sizes = [_size(box_texts) for box_texts in texts]
    for number, (width, height) in enumerate(sizes):
        graph.add_node(number, width=width / _POINTS, height=height / _POINTS)
    graph.add_edges_from(drawing.arrows)
    graph.layout("dot")
    *_, right, top = map(float, graph.graph_attr["bb"].split(","))

    def points(text: str) -> list[tuple[float, float]]:
        """Parse Graphviz's `x,y x,y` into SVG coordinates, whose y axis points down."""
        found = []
        for pair in text.split():
            x, y = map(float, pair.split(","))
            found.append((round(x, 1), round(top - y, 1)))
        return found

    boxes = []
    for number, box in enumerate(drawing.boxes):
        centre = points(graph.get_node(number).attr["pos"])[0]
        boxes.append(Placed(box, *texts[number], *centre, *sizes[number]))
    arrows = []
    for edge in graph.edges():
        start, *control_points = [f"{x:g},{y:g}" for x, y in points(edge.attr["pos"])]
        arrows.append(f"M{start}C{' '.join(control_points)}")
    return Layout(right, top, boxes, arrows)


def _texts(box: Box) -> _Texts:
    operator = _keep_start(box.operator, _LONGEST_LINE)
    detail = _keep_start(box.detail, max(_LONGEST_LINE - len(operator), 8))
    shape = _keep_start(box.shape, 24)
    name = _keep_end(box.name, max(_LONGEST_LINE - len(shape) - 8, 12))  # names differ at their end
    return _Texts(operator, detail, name, shape)


def _keep_start(text: str, length: int) -> str:
    text = printable(text)
    if len(text) <= length:
        return text
    return f"{text[: length - 1]}…"


def _keep_end(name: str, length: int) -> str:
    name = printable(name)
    if len(name) <= length:
        return name
    end = name.rstrip("/")[1 - length :]
    if "/" in end:  # start at a whole part of the name
        end = end[end.index("/") :]
    return f"…{end}"


def _size(texts: _Texts) -> tuple[int, int]:
    first_line = _LARGE * len(texts.operator) + _SMALL * len(texts.detail)
    second_line = _SMALL * len(f"{texts.name} {texts.shape}")
    width = round(max(first_line, second_line) + _PADDING)
    height = 34 if texts.operator else 20  # a tensor has only the second line
    return width, height
