"""Puts the inventory of fusions into the report's terms."""

from ortcheck.fusion.reasons import Miss
from ortcheck.report.checked import FusionCheck
from ortcheck.report.render.words import count
from ortcheck.results import Finding, Kind, Missed, PatternCount, Severity, Stage


def patterns(checked: FusionCheck) -> list[PatternCount]:
    """One entry for each pattern that the model holds."""
    found = []
    for name, sites in checked.sites.items():
        misses = [miss for miss in checked.misses if miss.pattern.name == name]
        missed = [Missed(_nodes(miss), miss.reason, len(miss.sites)) for miss in misses]
        by_tool = {tool: fused[name] for tool, fused in checked.fused_by_tool.items()}
        found.append(PatternCount(name, sites, sites - sum(entry.sites for entry in missed), missed, by_tool))
    return found


def findings(checked: FusionCheck) -> list[Finding]:
    """An error for each reason why sites of a required pattern were missed."""
    found = []
    for miss in checked.errors:
        name = miss.pattern.name
        finding = Finding(
            Stage.FUSION,
            Severity.ERROR,
            Kind.UNFUSED,
            checked.level,
            culprits=[miss.optimizer] if miss.optimizer else [],
            nodes=_nodes(miss),
            message=f"{name} is not fused at {len(miss.sites)} of {count(checked.sites[name], 'site')}",
            explanation=miss.reason,
        )
        found.append(finding)
    return found


def _nodes(miss: Miss) -> list[str]:
    return list(dict.fromkeys(label for site in miss.sites for label in site.labels))
