"""Defines edits to a model, and applies them.

An edit identifies its node by tag, so an edit that was found on a cut-down model also applies to the whole model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from onnx import ModelProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.rules import Rule, Site


class Edit(Protocol):
    """One change to a model, such as a rule's rewrite or a no-op fence that prevents a fusion."""

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Change `proto` in place. `typed` holds the model and then its optimized graphs, to look up types in."""

    def describe(self, original: Model) -> str:
        """Return a past-tense phrase that tells the user what the edit did, using the node names of `original`."""


@dataclass(frozen=True)
class Rewrite:
    """An edit that applies a rule's rewrite at one place in the graph."""

    rule: Rule
    site: Site

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Apply the rule's rewrite to `proto` in place. Do nothing if the rule has no rewrite."""
        if self.rule.rewrite:
            self.rule.rewrite(proto, self.site)

    def describe(self, original: Model) -> str:
        """Return the rule's description of the rewrite, for the user."""
        if self.rule.describe is None:
            return f"left {self.site.label(original)} unchanged"
        return self.rule.describe(original, self.site)


def edited(model: Model, edits: Iterable[Edit], optimized: Sequence[Model] = ()) -> Model:
    """Return a copy of the model with the edits applied, or the model itself if there are no edits.

    The model's `optimized` graphs are used to look up shapes that inference cannot find in the model itself.
    """
    edits = list(edits)
    rewrites: list[Edit] = [edit for edit in edits if isinstance(edit, Rewrite)]
    others = [edit for edit in edits if not isinstance(edit, Rewrite)]
    # Rewrites go first: a fence copies annotations that a rewrite may correct.
    for batch in (rewrites, others):
        if batch:
            proto = walk.copy(model.proto)
            for edit in batch:
                edit.apply(proto, [model, *optimized])
            model = replace(model, proto=proto, source=None)
    return model
