"""Find a small part of a large model that reproduces a mismatch on its own.

The search starts from a few "seed" nodes, and adds their neighbours until the extracted piece shows the mismatch.
"""

from collections.abc import Iterator
from itertools import chain, takewhile

from ortcheck.compare.rounding.noise import NEGLIGIBLE
from ortcheck.graph import weights
from ortcheck.graph.index import Index
from ortcheck.isolate.case import Case
from ortcheck.isolate.minimal import first
from ortcheck.isolate.oracle import Oracle
from ortcheck.isolate.pieces import Cutter

_SMALL_PIECE_NODES = 24  # reducing a piece of this many nodes directly costs less than searching it
_MAX_GROWN_NODES = (
    60  # Once a piece shows a small error, stop looking for a clearly visible error beyond this many nodes.
)
_LARGE_TABLE_BYTES = 1 << 23  # bytes; an initializer above this size slows every trial that includes it


def locate(oracle: Oracle, whole: Case) -> Case:
    """Return a piece of the model that still shows the mismatch, or `whole` if no piece is found.

    The piece is grown around the mismatch's nodes. If there are none, or that fails, it is grown around the last node
    of the shortest prefix of the graph that shows the mismatch.
    """
    index = whole.model.index
    if not whole.samples:
        return whole
    cutter = Cutter(oracle.runtime, whole)
    seeds = index.holding(oracle.mismatch.nodes).intersection(index.working)
    if seeds and (piece := _grow(oracle, whole, cutter, seeds, set(index.working))):
        return piece
    if len(index.working) <= _SMALL_PIECE_NODES:
        return whole

    def prefix_if_wrong(length: int) -> Case | None:
        prefix = cutter.piece(index.working[:length])
        return prefix if prefix and oracle.shows(prefix) else None

    # A prefix of the graph runs from the model's own inputs. The shortest wrong prefix ends in a node of the fault.
    length = first(len(index.working), lambda length: prefix_if_wrong(length) is not None)
    nodes = index.working[:length]
    return _grow(oracle, whole, cutter, {nodes[-1]}, set(nodes)) or prefix_if_wrong(length) or whole


def _grow(oracle: Oracle, whole: Case, cutter: Cutter, seeds: set[int], allowed: set[int]) -> Case | None:
    """Return the first piece grown from `seeds`, within `allowed`, that shows the mismatch, or None if none does.

    If the whole model's error is clearly visible, a slightly larger piece with a visible error is preferred to a piece
    with only a small error.
    """
    index = whole.model.index
    is_visible = oracle.mismatch.effect.size > whole.visible_error
    wanted_error = whole.visible_error if is_visible else NEGLIGIBLE

    # A large table makes every trial slow, so try the pieces without one first.
    tables = {name for name, tensor in index.initializers.items() if weights.total_size(tensor) > _LARGE_TABLE_BYTES}
    without_tables = {i for i in allowed if tables.isdisjoint(index.reads[i])}
    neighbourhoods = _neighbourhoods(index, seeds & without_tables, without_tables)
    if without_tables != allowed:
        with_tables = (nodes for nodes in _neighbourhoods(index, seeds, allowed) if not nodes <= without_tables)
        neighbourhoods = chain(neighbourhoods, with_tables)

    growing = _neighbourhoods(index, seeds & without_tables, without_tables)
    small = takewhile(lambda nodes: len(nodes) <= _SMALL_PIECE_NODES, growing)
    cutter.fetch(max(small, key=len, default=()))  # one run of the whole model serves several pieces

    slightly_wrong = None
    for nodes in neighbourhoods:
        if slightly_wrong and len(nodes) > _MAX_GROWN_NODES:
            break
        cutter.fetch(nodes)
        piece = cutter.piece(nodes)
        if piece is None:
            continue
        error = oracle.output_error(piece)
        if error > NEGLIGIBLE and oracle.shows(piece):
            if error > wanted_error:
                return piece
            slightly_wrong = slightly_wrong or piece
    return slightly_wrong


def _neighbourhoods(index: Index, seeds: set[int], allowed: set[int]) -> Iterator[set[int]]:
    """Yield growing node sets: `seeds`, then all `allowed` nodes within 1, 2, 4, 8, ... edges of the seeds."""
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
