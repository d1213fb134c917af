"""Finds the part of a large model that goes wrong by itself."""

from collections.abc import Iterator
from itertools import chain, takewhile

from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.graph import weights
from ortcheck.graph.index import Index
from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import first
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.pieces import Cutter

_SMALL = 24  # nodes; reducing these costs less than searching
_NEAR = 60  # nodes; how far to grow a piece that is only faintly wrong
_LARGE_TABLE = 1 << 23  # bytes


def locate(oracle: Oracle, whole: Case) -> Case:
    """A piece around the mismatch's nodes or, where it names none, around the first node that it needs."""
    index = whole.model.index
    if not whole.samples:
        return whole
    cutter = Cutter(oracle.runtime, whole)
    seeds = index.holding(oracle.mismatch.nodes).intersection(index.working)
    if seeds and (piece := _grow(oracle, whole, cutter, seeds, set(index.working))):
        return piece
    if len(index.working) <= _SMALL:
        return whole

    def head_if_wrong(length: int) -> Case | None:
        head = cutter.piece(index.working[:length])
        return head if head and oracle.shows(head) else None

    # The first nodes of a graph need no inner values to run, and the last of the shortest wrong run is in the fault.
    length = first(len(index.working), lambda length: head_if_wrong(length) is not None)
    nodes = index.working[:length]
    return _grow(oracle, whole, cutter, {nodes[-1]}, set(nodes)) or head_if_wrong(length) or whole


def _grow(oracle: Oracle, whole: Case, cutter: Cutter, seeds: set[int], allowed: set[int]) -> Case | None:
    """The first neighbourhood of `seeds` that goes wrong, and as visibly as the whole model if one near by does."""
    index = whole.model.index
    is_visible = oracle.mismatch.effect.size > whole.visible_error
    enough = whole.visible_error if is_visible else NEGLIGIBLE

    # A large table makes every trial slow, so it comes in only if nothing goes wrong without it.
    tables = {name for name, tensor in index.initializers.items() if weights.total_size(tensor) > _LARGE_TABLE}
    light = {i for i in allowed if tables.isdisjoint(index.reads[i])}
    neighbourhoods = _neighbourhoods(index, seeds & light, light)
    if light != allowed:
        with_tables = (nodes for nodes in _neighbourhoods(index, seeds, allowed) if not nodes <= light)
        neighbourhoods = chain(neighbourhoods, with_tables)

    small = takewhile(lambda nodes: len(nodes) <= _SMALL, _neighbourhoods(index, seeds & light, light))
    cutter.fetch(max(small, key=len, default=()))  # one run of the whole model serves several pieces

    faint = None
    for nodes in neighbourhoods:
        if faint and len(nodes) > _NEAR:
            break
        cutter.fetch(nodes)
        piece = cutter.piece(nodes)
        if piece is None:
            continue
        error = oracle.output_error(piece)
        if error > NEGLIGIBLE and oracle.shows(piece):
            if error > enough:
                return piece
            faint = faint or piece
    return faint


def _neighbourhoods(index: Index, seeds: set[int], allowed: set[int]) -> Iterator[set[int]]:
    """`seeds`, then with the nodes up to 1, 2, 4, 8, ... edges away."""
    nodes = set(seeds)
    frontier = seeds
    distance = 0
    while frontier:
        yield set(nodes)
        size_before = len(nodes)
        for _ in range(max(distance, 1)):
            frontier = (index.neighbours(frontier) - nodes) & allowed
            nodes |= frontier
        distance = max(2 * distance, 1)
        if not frontier and len(nodes) > size_before:
            yield nodes
