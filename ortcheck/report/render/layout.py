"""Places the boxes of a drawing. Graphviz is told only their sizes, never a name."""

from dataclasses import dataclass

from ortcheck.report.render.words import printable
from ortcheck.results import Box, Drawing

_POINTS = 72  # to an inch
# The widths of a character in the style sheet's two monospace sizes.
_LARGE, _SMALL = 7.3, 6.1
_PADDING = 18
_LONGEST_LINE = 34


@dataclass(frozen=True)
class Placed:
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
    width: float
    height: float
    boxes: list[Placed]
    arrows: list[str]
    """SVG paths."""


def lay_out(drawing: Drawing) -> Layout:
    from pygraphviz import AGraph

    graph = AGraph(directed=True, ranksep=0.2, nodesep=0.2)
    graph.node_attr.update(shape="box", label="", fixedsize="true")
    graph.edge_attr.update(arrowhead="none")
    texts = [_texts(box) for box in drawing.boxes]
    sizes = [_size(*lines) for lines in texts]
    for number, (width, height) in enumerate(sizes):
        graph.add_node(number, width=width / _POINTS, height=height / _POINTS)
    graph.add_edges_from(drawing.arrows)
    graph.layout("dot")
    *_, right, top = map(float, graph.graph_attr["bb"].split(","))

    def points(text: str) -> list[tuple[float, float]]:
        pairs = (pair.split(",") for pair in text.split())
        return [(round(float(x), 1), round(top - float(y), 1)) for x, y in pairs]

    boxes = [
        Placed(box, *texts[number], *points(graph.get_node(number).attr["pos"])[0], *sizes[number])
        for number, box in enumerate(drawing.boxes)
    ]
    curves = ([f"{x:g},{y:g}" for x, y in points(edge.attr["pos"])] for edge in graph.edges())
    return Layout(right, top, boxes, [f"M{start}C{' '.join(rest)}" for start, *rest in curves])


def _texts(box: Box) -> tuple[str, str, str, str]:
    operator, shape = _start(box.operator, _LONGEST_LINE), _start(box.shape, 24)
    name, room = printable(box.name), max(_LONGEST_LINE - len(shape) - 8, 12)
    if len(name) > room:  # names differ at their end
        before, slash, after = name.rstrip("/")[1 - room :].partition("/")
        name = f"…{slash}{after}" if slash else f"…{before}"
    return operator, _start(box.detail, max(_LONGEST_LINE - len(operator), 8)), name, shape


def _start(text: str, room: int) -> str:
    text = printable(text)
    return text if len(text) <= room else f"{text[: room - 1]}…"


def _size(operator: str, detail: str, name: str, shape: str) -> tuple[int, int]:
    width = max(_LARGE * len(operator) + _SMALL * len(detail), _SMALL * len(f"{name} {shape}"))
    return round(width + _PADDING), 34 if operator else 20
