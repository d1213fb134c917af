"""Finds the part of a large model that fails by itself."""

from collections.abc import Iterator
from itertools import chain, takewhile

from ortcheck.compare.difference import EPS
from ortcheck.compare.noise import MARGIN
from ortcheck.graph import weights
from ortcheck.graph.index import Index
from ortcheck.isolate.hunt import Case, Hunt
from ortcheck.isolate.minimal import first
from ortcheck.isolate.pieces import Cutter

_SMALL = 24  # nodes; reducing these costs less than searching
_NEAR = 60
_LARGE_TABLE = 1 << 23  # bytes


def locate(hunt: Hunt, whole: Case) -> Case:
    index = whole.model.index
    if not whole.samples or (len(index.working) <= _SMALL and not hunt.mismatch.nodes):
        return whole
    cutter = Cutter(hunt.bench.runtime, whole)
    seeds = index.holding(hunt.mismatch.nodes).intersection(index.working)
    if seeds and (found := _grow(hunt, whole, cutter, seeds, set(index.working))):
        return found
    if len(index.working) <= _SMALL:
        return whole

    def fails(count: int) -> bool:
        head = cutter.piece(index.working[:count])
        return head is not None and hunt.shows(head)

    # The first nodes of a graph need no inner values to run, and the last of the shortest failing run is in the fault.
    head = index.working[: first(len(index.working), fails)]
    if found := _grow(hunt, whole, cutter, {head[-1]}, set(head)):
        return found
    return (cutter.piece(head) if fails(len(head)) else None) or whole


def _grow(hunt: Hunt, whole: Case, cutter: Cutter, seeds: set[int], allowed: set[int]) -> Case | None:
    """The first neighbourhood of `seeds` that fails, and as plainly as the whole model does if one near by will."""
    plain = whole.visible_error if hunt.mismatch.effect.size > whole.visible_error else MARGIN * EPS
    index = whole.model.index
    # A large table makes every trial slow, so it comes in only if nothing fails without it.
    tables = {name for name, tensor in index.initializers.items() if weights.total_size(tensor) > _LARGE_TABLE}
    light = {i for i in allowed if tables.isdisjoint(index.reads[i])}
    heavy = (ring for ring in _rings(index, seeds, allowed) if not ring <= light)
    small = takewhile(lambda ring: len(ring) <= _SMALL, _rings(index, seeds & light, light))
    cutter.fetch(max(small, key=len, default=()))  # one run of the whole model serves several pieces
    faint = None
    for nodes in chain(_rings(index, seeds & light, light), heavy if light != allowed else ()):
        if faint and len(nodes) > _NEAR:
            break
        cutter.fetch(nodes)
        piece = cutter.piece(nodes)
        if piece and (error := hunt.visible(piece)) > MARGIN * EPS and hunt.shows(piece):
            if error > plain:
                return piece
            faint = faint or piece
    return faint


def _rings(index: Index, seeds: set[int], allowed: set[int]) -> Iterator[set[int]]:
    """`seeds`, then with the nodes up to 1, 2, 4, 8, ... edges away."""
    nodes, frontier, distance = set(seeds), seeds, 0
    while frontier:
        yield set(nodes)
        before = len(nodes)
        for _ in range(max(distance, 1)):
            frontier = (index.neighbours(frontier) - nodes) & allowed
            nodes |= frontier
        distance = max(2 * distance, 1)
        if not frontier and len(nodes) > before:
            yield nodes
