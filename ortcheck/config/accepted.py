"""The findings of an earlier `report.json`, which `--accept` lets pass."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ortcheck.errors import UsageError
from ortcheck.results import IN_MEMORY, Finding, Severity


@dataclass(frozen=True)
class _Known:
    """What makes two findings the same. Their sizes and samples may differ."""

    stage: str
    kind: str
    culprits: frozenset[str]
    provider: str | None
    nodes: frozenset[str]
    outputs: frozenset[str]
    subject: str
    """The first word of the message. It stands in where a finding has neither nodes nor outputs."""

    def covers(self, finding: Finding) -> bool:
        if (self.stage, self.kind, self.provider) != (finding.stage, finding.kind, finding.provider):
            return False
        if not (finding.nodes or finding.outputs) and self.subject != _subject(finding.message):
            return False
        parts = (self.nodes, finding.nodes), (self.outputs, finding.outputs), (self.culprits, finding.culprits)
        return all(known.issuperset(found) for known, found in parts)


@dataclass(frozen=True)
class Accepted:
    """The known errors of one model."""

    known: Sequence[_Known] = ()

    def marked(self, finding: Finding) -> Finding:
        """Return a known error as an accepted warning, and any other finding as it is."""
        if finding.severity is Severity.ERROR and any(known.covers(finding) for known in self.known):
            return replace(finding, severity=Severity.WARNING, is_accepted=True)
        return finding


@dataclass(frozen=True)
class EarlierReport:
    """The known errors of each model of a report."""

    by_model: Mapping[str, list[_Known]] = field(default_factory=dict)

    def for_model(self, path: Path) -> Accepted:
        """Pick the report's only model, as a new export may have a new name, or else the most similar path."""
        if len(self.by_model) == 1:
            return Accepted(*self.by_model.values())

        def shared_parts(stored: str) -> int:
            ours, theirs = path.absolute().parts[::-1], PurePosixPath(stored.replace("\\", "/")).parts[::-1]
            pairs = list(zip(ours, theirs, strict=False))
            return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))

        counts = {stored.removesuffix(IN_MEMORY): stored for stored in self.by_model}
        best = max(map(shared_parts, counts), default=0)
        nearest = [stored for name, stored in counts.items() if shared_parts(name) == best]
        return Accepted(self.by_model[nearest[0]]) if best and len(nearest) == 1 else Accepted()


def read(path: Path) -> EarlierReport:
    """Read a report's errors. A warning that has since become an error is no known error, so warnings are left out."""
    by_model: dict[str, list[_Known]] = {}
    try:
        for result in json.loads(path.read_bytes())["results"]:
            known = by_model.setdefault(result["model"], [])
            for found in result["findings"]:
                if found["severity"] == Severity.ERROR or found.get("is_accepted"):
                    known.append(_known(found))
    except OSError as error:
        raise UsageError(f"--accept: cannot read {path}: {error.strerror}; name a report.json.") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UsageError(f"--accept: {path} is not a report of ortcheck; name a report.json.") from None
    return EarlierReport(by_model)


def _subject(message: str) -> str:
    return message.partition(" ")[0]


def _known(found: Mapping[str, Any]) -> _Known:
    subject = _subject(found["message"])
    outputs = found.get("outputs", [subject])  # a message about wrong values starts with the worst output
    culprits, nodes = frozenset(found["culprits"]), frozenset(found["nodes"])
    return _Known(found["stage"], found["kind"], culprits, found.get("provider"), nodes, frozenset(outputs), subject)
