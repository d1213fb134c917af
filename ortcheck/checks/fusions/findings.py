"""Builds the report's fusion counts, and the errors for required patterns that were not fused."""

from collections.abc import Mapping, Sequence

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import UnfusedSites
from ortcheck.graph.model import Model
from ortcheck.report.render.words import count
from ortcheck.results import Finding, Kind, Level, Missed, PatternCount, Severity, Stage


def patterns(
    inventory: Inventory, all_misses: Sequence[UnfusedSites], products: Mapping[str, Model]
) -> list[PatternCount]:
    """Count how often each pattern occurs in the model, and how often ONNX Runtime and each offline tool fused it.

    `products` maps the name of each offline tool to the model that it produced.
    """
    fused_by_tool = {tool: inventory.count_fused(product) for tool, product in products.items()}
    found = []
    for pattern, sites in inventory.sites.items():
        misses = [miss for miss in all_misses if miss.pattern is pattern]
        missed = [Missed(_nodes(miss), miss.reason, len(miss.sites)) for miss in misses]
        by_tool = {tool: fused[pattern.name] for tool, fused in fused_by_tool.items()}
        fused = len(sites) - sum(entry.sites for entry in missed)
        found.append(PatternCount(pattern.name, len(sites), fused, missed, by_tool))
    return found


def errors(inventory: Inventory, misses: Sequence[UnfusedSites], level: Level) -> list[Finding]:
    """Return one error for each group of unfused sites in `misses`."""
    found = []
    for miss in misses:
        name = miss.pattern.name
        total = len(inventory.sites[miss.pattern])
        finding = Finding(
            Stage.FUSION,
            Severity.ERROR,
            Kind.UNFUSED,
            level,
            culprits=list(miss.optimizers),
            nodes=_nodes(miss),
            message=f"{name} is not fused in {len(miss.sites)} of {count(total, 'place')}",
            explanation=miss.reason,
        )
        found.append(finding)
    return found


def _nodes(miss: UnfusedSites) -> list[str]:
    """Return the names of the nodes of all the unfused sites, without duplicates."""
    labels = []
    for site in miss.sites:
        labels += site.labels
    return list(dict.fromkeys(labels))
