"""Finds every occurrence (site) of each fusable pattern in a model, and which of them an optimized graph has fused."""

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
    """The fusion sites of a model, grouped by pattern. Patterns that do not occur are left out."""

    graph: Graph
    sites: dict[Pattern, list[PatternSite]]

    @classmethod
    def of(cls, model: Model, wanted: Iterable[Pattern] | None = None) -> "Inventory":
        """Find the sites of the `wanted` patterns in a model, or of all known patterns if `wanted` is not given."""
        graph = Graph(model)
        found = {pattern: list(pattern.find(graph)) for pattern in wanted or patterns()}
        return cls(graph, {pattern: sites for pattern, sites in found.items() if sites})

    def missed(self, optimized: Model) -> dict[Pattern, list[PatternSite]]:
        """Return, for each pattern, the sites that are not fused in `optimized`, a runtime's or a tool's output."""
        detector = _FusionDetector(self.graph, optimized)
        unfused = {}
        for pattern, sites in self.sites.items():
            unfused[pattern] = [site for site in sites if not detector.is_fused(site, pattern)]
        return unfused

    def count_fused(self, optimized: Model) -> dict[str, int]:
        """Return the number of sites that are fused in `optimized`, by pattern name."""
        missed = self.missed(optimized)
        return {pattern.name: len(sites) - len(missed[pattern]) for pattern, sites in self.sites.items()}


class _FusionDetector:
    """Decides whether a site is fused in an optimized graph, from node tags and the tensor names that remain."""

    def __init__(self, graph: Graph, optimized: Model) -> None:
        self._graph = graph
        self._optimized = optimized
        nodes = graph.nodes_of(optimized)
        self._producers: dict[str, NodeProto] = {}
        for node in nodes:
            for name in node.output:
                self._producers[name] = node
        self._remaining = Counter((node.op_type, tags.of(node)) for node in nodes)
        self._copies = Counter(tags.of(node) for node in graph.nodes)

    def is_fused(self, site: PatternSite, pattern: Pattern) -> bool:
        """Return True if the site's essential nodes are gone and one of the pattern's fused operators replaces them."""
        if any(map(self._remains, site.essential)) or pattern.is_unfused(site, self._optimized):
            return False
        if not site.essential and self._remains(site.nodes[0]):  # the original model has the fused operator already
            return True
        return self._comes_from(self._first_kept_after(site.result), pattern.fused_into)

    def _remains(self, node: NodeProto) -> bool:
        """Return True if a node of the original model is still in the optimized graph.

        A node in a function has one copy for each call, all with the same tag. The copies cannot be told apart, so the
        node counts as remaining only if all of them remain.
        """
        tag = tags.of(node)
        return self._remaining[node.op_type, tag] >= self._copies[tag]

    def _first_kept_after(self, name: str) -> list[str]:
        """Return the nearest tensors at or downstream of `name` that still have their names in the optimized graph."""
        names = [name]
        seen = {name}
        while names:
            if kept := [name for name in names if name in self._producers]:
                return kept
            readers: list[NodeProto] = []
            for name in names:
                readers += self._graph.readers(name)
            later = walk.outputs_of(readers)
            names = [name for name in dict.fromkeys(later) if name not in seen]
            seen.update(names)
        # The site is at the end of a subgraph or a function whose tensors the runtime renamed, so consider all tensors.
        return list(self._producers)

    def _comes_from(self, names: list[str], operators: Collection[str]) -> bool:
        """Return True if one of `operators` takes part in computing the tensors `names` in the optimized graph.

        The search goes upstream and stops at tensors that the original graph computes too.
        """
        pending = list(names)
        seen = set(names)
        while pending:
            node = self._producers[pending.pop()]
            if node.op_type in operators:
                return True
            new = [name for name in node.input if name in self._producers and self._graph.producer(name) is None]
            pending += [name for name in new if name not in seen]
            seen.update(new)
        return False
