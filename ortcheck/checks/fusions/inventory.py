"""Finds the sites of every pattern, and reads from an optimized graph which of them were fused."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from onnx import NodeProto

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import PatternSite
from ortcheck.rules.fusions import Pattern, patterns


@dataclass(frozen=True)
class Inventory:
    """The sites of a model, for each pattern that it holds."""

    graph: Graph
    sites: dict[Pattern, list[PatternSite]]

    @classmethod
    def of(cls, model: Model, wanted: Iterable[Pattern] | None = None) -> "Inventory":
        """Look for all patterns, or only for these."""
        graph = Graph(model)
        found = {pattern: list(pattern.find(graph)) for pattern in wanted or patterns()}
        return cls(graph, {pattern: sites for pattern, sites in found.items() if sites})

    def missed(self, optimized: Model) -> dict[Pattern, list[PatternSite]]:
        """For each pattern, the sites that are not fused in what a runtime or a tool made of the model."""
        reading = _Reading(self.graph, optimized)
        return {
            pattern: [site for site in sites if not reading.is_fused(site, pattern)]
            for pattern, sites in self.sites.items()
        }

    def count_fused(self, optimized: Model) -> dict[str, int]:
        """For each pattern, by its name."""
        missed = self.missed(optimized)
        return {pattern.name: len(sites) - len(missed[pattern]) for pattern, sites in self.sites.items()}


class _Reading:
    """Follows a site into the optimized graph, by the tags of its nodes and the names of the tensors after it."""

    def __init__(self, graph: Graph, optimized: Model) -> None:
        self._graph = graph
        self._optimized = optimized
        nodes = list(walk.all_nodes(optimized.proto))
        self._makers = {name: node for node in nodes for name in node.output}
        self._remaining = Counter((node.op_type, tags.of(node)) for node in nodes)
        self._copies = Counter(tags.of(node) for node in graph.nodes)

    def is_fused(self, site: PatternSite, pattern: Pattern) -> bool:
        """Its essential nodes must be gone, and a fused operator must stand where it was."""
        if any(map(self._remains, site.essential)) or pattern.is_left(site, self._optimized):
            return False
        if not site.essential and self._remains(site.nodes[0]):
            return True
        return self._comes_from(self._first_kept_after(site.result), pattern.fused_into)

    def _remains(self, node: NodeProto) -> bool:
        """A node of a function has a copy for each call, all with one tag. Those cannot be told apart."""
        tag = tags.of(node)
        return self._remaining[node.op_type, tag] >= self._copies[tag]

    def _first_kept_after(self, name: str) -> list[str]:
        """The nearest tensors, from this one on, that the optimized graph still makes under their names."""
        names = [name]
        seen = {name}
        while names:
            if kept := [name for name in names if name in self._makers]:
                return kept
            later = walk.outputs_of(node for name in names for node in self._graph.readers(name))
            names = [name for name in dict.fromkeys(later) if name not in seen]
            seen.update(names)
        return list(self._makers)  # the end of a subgraph or a function, whose tensors the runtime renamed

    def _comes_from(self, names: list[str], operators: Collection[str]) -> bool:
        """Whether one of these operators is among the nodes that make `names` from tensors of the original."""
        pending = list(names)
        seen = set(names)
        while pending:
            node = self._makers[pending.pop()]
            if node.op_type in operators:
                return True
            new = [name for name in node.input if name in self._makers and self._graph.producer(name) is None]
            pending += [name for name in new if name not in seen]
            seen.update(new)
        return False
