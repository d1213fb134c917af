"""The options of an ONNX Runtime session, in the one form that every step passes around."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ortcheck.config.provider import Provider
from ortcheck.results import Level


@dataclass(frozen=True)
class SessionOptions:
    """By default those of the reference: no optimization, one thread, the CPU."""

    level: Level = Level.DISABLE
    disabled: frozenset[str] = frozenset()
    """The names of the optimizers that are switched off."""
    config: frozenset[tuple[str, str]] = frozenset()
    """Session config entries, as pairs of key and value."""
    threads: int = 1
    """0 leaves the number to ONNX Runtime."""
    provider: Provider = field(default_factory=Provider)

    def without(self, optimizers: Iterable[str]) -> "SessionOptions":
        """The same, with these optimizers switched off too."""
        return replace(self, disabled=self.disabled.union(optimizers))

    def with_entry(self, key: str, value: str | None) -> "SessionOptions":
        """The same, with one config entry set, or with None removed."""
        entries = {(old_key, old_value) for old_key, old_value in self.config if old_key != key}
        if value is not None:
            entries.add((key, value))
        return replace(self, config=frozenset(entries))

    def as_request(self) -> dict[str, Any]:
        """As plain data, which a worker opens a session from."""
        return {
            "level": self.level.value,
            "disabled": sorted(self.disabled),
            "config": dict(sorted(self.config)),
            "threads": self.threads,
            "provider": [self.provider.name, self.provider.options],
        }


UNOPTIMIZED = SessionOptions()
DEFAULTS = SessionOptions(Level.ALL, threads=0)
"""What ONNX Runtime does when it is given no options."""
