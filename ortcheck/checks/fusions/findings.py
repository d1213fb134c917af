"""The counts of fused sites, and the errors for a required pattern."""

from collections.abc import Mapping, Sequence

from ortcheck.checks.fusions.inventory import Inventory
from ortcheck.checks.fusions.reasons import Miss
from ortcheck.graph.model import Model
from ortcheck.report.render.words import count
from ortcheck.results import Finding, Kind, Level, Missed, PatternCount, Severity, Stage


def patterns(inventory: Inventory, all_misses: Sequence[Miss], products: Mapping[str, Model]) -> list[PatternCount]:
    """Return one entry for each pattern that the model holds. `products` are the tools' results, by their names."""
    fused_by_tool = {tool: inventory.count_fused(product) for tool, product in products.items()}
    found = []
    for pattern, sites in inventory.sites.items():
        misses = [miss for miss in all_misses if miss.pattern is pattern]
        missed = [Missed(_nodes(miss), miss.reason, len(miss.sites)) for miss in misses]
        by_tool = {tool: fused[pattern.name] for tool, fused in fused_by_tool.items()}
        fused = len(sites) - sum(entry.sites for entry in missed)
        found.append(PatternCount(pattern.name, len(sites), fused, missed, by_tool))
    return found


def errors(inventory: Inventory, misses: Sequence[Miss], level: Level) -> list[Finding]:
    """Return an error for each reason why sites of a required pattern were missed."""
    found = []
    for miss in misses:
        name = miss.pattern.name
        finding = Finding(
            Stage.FUSION,
            Severity.ERROR,
            Kind.UNFUSED,
            level,
            culprits=[miss.optimizer] if miss.optimizer else [],
            nodes=_nodes(miss),
            message=f"{name} is not fused at {len(miss.sites)} of {count(len(inventory.sites[miss.pattern]), 'site')}",
            explanation=miss.reason,
        )
        found.append(finding)
    return found


def _nodes(miss: Miss) -> list[str]:
    return list(dict.fromkeys(label for site in miss.sites for label in site.labels))
