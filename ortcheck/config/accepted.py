"""Implements `--accept`, which turns the errors listed in an earlier `report.json` into accepted warnings."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from ortcheck.errors import UsageError
from ortcheck.results import IN_MEMORY, Finding, Severity


@dataclass(frozen=True)
class _Known:
    """The fields that identify an error of the earlier report. The error's magnitude and sample are not compared."""

    stage: str
    kind: str
    culprits: frozenset[str]
    provider: str | None
    nodes: frozenset[str]
    outputs: frozenset[str]
    subject: str
    """The first word of the message, which is compared only if a finding has neither nodes nor outputs."""

    def covers(self, finding: Finding) -> bool:
        """Return True if the finding is this known error, with no additional node, output or culprit."""
        if (self.stage, self.kind, self.provider) != (finding.stage, finding.kind, finding.provider):
            return False
        if not (finding.nodes or finding.outputs) and self.subject != _subject(finding.message):
            return False
        parts = (self.nodes, finding.nodes), (self.outputs, finding.outputs), (self.culprits, finding.culprits)
        return all(known.issuperset(found) for known, found in parts)


@dataclass(frozen=True)
class Accepted:
    """The errors of one model that the user has accepted."""

    known: Sequence[_Known] = ()

    def marked(self, finding: Finding) -> Finding:
        """Return the finding as an accepted warning if it is a known error, and otherwise return it unchanged."""
        if finding.severity is Severity.ERROR and any(known.covers(finding) for known in self.known):
            return replace(finding, severity=Severity.WARNING, is_accepted=True)
        return finding


@dataclass(frozen=True)
class EarlierReport:
    """The errors in an earlier `report.json`, by model path."""

    by_model: Mapping[str, list[_Known]] = field(default_factory=dict)

    def for_model(self, path: Path) -> Accepted:
        """Return the accepted errors for the model at `path`.

        A report of a single model applies to any model, because a new export may have a new name. Otherwise the entry
        whose path shares the most trailing components is used. Nothing is accepted if no entry matches, or if several
        match equally well.
        """
        if len(self.by_model) == 1:
            return Accepted(*self.by_model.values())

        def shared_parts(stored: str) -> int:
            """Count the trailing path components that `stored` has in common with `path`."""
            ours = path.absolute().parts[::-1]
            theirs = PurePosixPath(stored.replace("\\", "/")).parts[::-1]
            pairs = list(zip(ours, theirs, strict=False))
            return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))

        keys_by_path = {stored.removesuffix(IN_MEMORY): stored for stored in self.by_model}
        best = max(map(shared_parts, keys_by_path), default=0)
        nearest = [stored for name, stored in keys_by_path.items() if shared_parts(name) == best]
        if best and len(nearest) == 1:
            return Accepted(self.by_model[nearest[0]])
        return Accepted()


def read(path: Path) -> EarlierReport:
    """Read the errors and already accepted findings of a `report.json`. Raise `UsageError` if it is unreadable.

    Other warnings are left out, so that a warning which has since become an error still fails the check.
    """
    by_model: dict[str, list[_Known]] = {}
    try:
        for result in json.loads(path.read_bytes())["results"]:
            known = by_model.setdefault(result["model"], [])
            for found in result["findings"]:
                if found["severity"] == Severity.ERROR or found.get("is_accepted"):
                    known.append(_known(found))
    except OSError as error:
        raise UsageError(f"--accept: cannot read {path}: {error.strerror}; give the path of a report.json.") from None
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise UsageError(f"--accept: {path} is not an ortcheck report; give the path of a report.json.") from None
    return EarlierReport(by_model)


def _subject(message: str) -> str:
    return message.partition(" ")[0]


def _known(found: Mapping[str, Any]) -> _Known:
    """Extract the identifying fields from a finding as stored in `report.json`."""
    subject = _subject(found["message"])
    # A report may lack "outputs". Its messages about wrong values then start with the name of the worst output.
    outputs = found.get("outputs", [subject])
    culprits, nodes = frozenset(found["culprits"]), frozenset(found["nodes"])
    return _Known(found["stage"], found["kind"], culprits, found.get("provider"), nodes, frozenset(outputs), subject)
