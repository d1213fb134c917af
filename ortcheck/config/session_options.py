"""Defines ONNX Runtime session options as an immutable value that the rest of ortcheck passes around."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ortcheck.config.provider import Provider
from ortcheck.results import CPU, Level, ReportedSession


@dataclass(frozen=True)
class SessionOptions:
    """The options of an ONNX Runtime session. The defaults are the baseline's: unoptimized, on the CPU."""

    level: Level = Level.DISABLE
    disabled: frozenset[str] = frozenset()
    """The names of the optimizers that are switched off."""
    config: frozenset[tuple[str, str]] = frozenset()
    """Session config entries, as pairs of key and value."""
    threads: int = 0
    """The number of intra-op threads. 0 lets ONNX Runtime choose."""
    provider: Provider = field(default_factory=Provider)
    inter_op_threads: int = 0
    is_parallel: bool = False
    """Whether the execution mode is `ORT_PARALLEL`, in which independent nodes run at the same time."""
    has_mem_pattern: bool = True
    has_arena: bool = True

    def on_one_thread(self) -> "SessionOptions":
        """Return a copy that runs everything on the calling thread."""
        return replace(self, threads=1, inter_op_threads=0, is_parallel=False)

    def without(self, optimizers: Iterable[str]) -> "SessionOptions":
        """Return a copy with these optimizers disabled, in addition to those that already are."""
        return replace(self, disabled=self.disabled.union(optimizers))

    def with_entry(self, key: str, value: str | None) -> "SessionOptions":
        """Return a copy with one session config entry set to `value`, or removed if `value` is None."""
        entries = {(old_key, old_value) for old_key, old_value in self.config if old_key != key}
        if value is not None:
            entries.add((key, value))
        return replace(self, config=frozenset(entries))

    def described(self) -> ReportedSession:
        """Return the options as a report shows them."""
        return ReportedSession(
            self.level,
            sorted(self.disabled),
            dict(sorted(self.config)),
            intra_op_threads=self.threads or None,
            inter_op_threads=self.inter_op_threads or None,
            execution_mode="parallel" if self.is_parallel else "sequential",
            enable_mem_pattern=self.has_mem_pattern,
            enable_cpu_mem_arena=self.has_arena,
        )

    def as_request(self) -> dict[str, Any]:
        """Return the options as plain data, from which a worker process creates the session."""
        return {
            "level": self.level.value,
            "disabled": sorted(self.disabled),
            "config": dict(sorted(self.config)),
            "threads": self.threads,
            "inter_op_threads": self.inter_op_threads,
            "parallel": self.is_parallel,
            "mem_pattern": self.has_mem_pattern,
            "arena": self.has_arena,
            "provider": [CPU if self.provider.is_target else self.provider.name, self.provider.options],
        }


UNOPTIMIZED = SessionOptions()
DEFAULTS = SessionOptions(Level.ALL)
"""The options that ONNX Runtime uses when it is given none."""
NO_PREPACKING = "session.disable_prepacking"
