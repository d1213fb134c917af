"""Remembers the outcomes of trials, so that no sample runs twice on the same model with the same options."""

import threading
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ortcheck.config.session_options import SessionOptions
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Outcome


class TrialKey(NamedTuple):
    """What makes two trials the same, apart from their samples."""

    file: Hashable
    options: SessionOptions
    saves_graph: bool
    dirty_memory: bool

    @classmethod
    def of(
        cls, model: Model | Path, options: SessionOptions, saves_graph: bool, dirty_memory: bool = False
    ) -> "TrialKey":
        """The key of a trial of a model in memory, or of a file as it now is."""
        if isinstance(model, Model):
            return cls(model.path, options, saves_graph, dirty_memory)  # that path is named after the content
        status = model.stat()  # a fixed model may be written again under the same name
        return cls((model, status.st_mtime_ns, status.st_size), options, saves_graph, dirty_memory)


class TrialCache:
    """For each key, one outcome that holds every sample that has run so far."""

    def __init__(self) -> None:
        self._locks: dict[TrialKey, threading.Lock] = {}
        self._outcomes: dict[TrialKey, Outcome] = {}

    def lock(self, key: TrialKey) -> threading.Lock:
        """Hold it from `get` to `put`, so that a thread waits for a trial that another has started."""
        return self._locks.setdefault(key._replace(dirty_memory=False), threading.Lock())

    def get(self, key: TrialKey, timeout: float) -> Outcome | None:
        """What is known. A hang does not count if it was given less time than `timeout`."""
        outcome = self._outcomes.get(key)
        if outcome is None and (other := self._outcomes.get(key._replace(dirty_memory=not key.dirty_memory))):
            # What lies in memory changes the runs only, so the load and its graph are known.
            outcome = replace(other, runs={}, seconds={})
        if outcome is None:
            return None
        return outcome.without_hangs_under(timeout)

    def put(self, key: TrialKey, outcome: Outcome) -> None:
        """Replace what is known."""
        self._outcomes[key] = outcome
