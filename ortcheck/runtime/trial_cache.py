"""Cache the outcomes of trials, so that no sample runs twice on the same model with the same options."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Outcome


class TrialKey(NamedTuple):
    """The cache key of a trial: everything that affects its outcome except the samples."""

    file: Hashable
    options: SessionOptions
    saves_graph: bool
    dirty_memory: bool

    @classmethod
    def of(
        cls, model: Model | Path, options: SessionOptions, saves_graph: bool, dirty_memory: bool = False
    ) -> "TrialKey":
        """Build the cache key for a trial of an in-memory model, or of the current version of a model file."""
        if isinstance(model, Model):
            return cls(model.path, options, saves_graph, dirty_memory)  # the path is a hash of the content
        status = model.stat()  # a fixed model may be written again under the same name
        return cls((model, status.st_mtime_ns, status.st_size), options, saves_graph, dirty_memory)


class TrialCache:
    """A cache with one `Outcome` per key, which accumulates the results of all samples run so far."""

    def __init__(self) -> None:
        self._locks: dict[TrialKey, threading.Lock] = {}
        self._outcomes: dict[TrialKey, Outcome] = {}

    def lock(self, key: TrialKey) -> threading.Lock:
        """Return the lock for a key. Hold it from `get` to `put`, so that two threads never run the same trial."""
        return self._locks.setdefault(key._replace(dirty_memory=False), threading.Lock())

    def get(self, key: TrialKey, timeout: float) -> Outcome | None:
        """Return the cached outcome or None, omitting any run that timed out under a limit below `timeout`."""
        outcome = self._outcomes.get(key)
        if outcome is None and (other := self._outcomes.get(key._replace(dirty_memory=not key.dirty_memory))):
            # Dirty memory affects only the runs, so the other trial's load result and graph are still valid.
            outcome = replace(other, runs={}, seconds={})
        if outcome is None:
            return None
        return outcome.without_hangs_under(timeout)

    def put(self, key: TrialKey, outcome: Outcome) -> None:
        """Store the outcome for a key, replacing any earlier outcome."""
        self._outcomes[key] = outcome
