"""Changes to a model that name their place by tag, and so apply to the whole model and to any piece of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from onnx import ModelProto

from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.rules import Rule, Site


class Edit(Protocol):
    """One change to a model: a rule's rewrite, or a fence."""

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Change `proto` in place. `typed` are the model and then its optimized forms, to look types up in."""

    def describe(self, original: Model) -> str:
        """What was done, for the user: a phrase in the past tense, with the node names of `original`."""


@dataclass(frozen=True)
class Rewrite:
    """A rule's edit at one of its sites."""

    rule: Rule
    site: Site

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """Change `proto` in place, if the rule has a rewrite."""
        if self.rule.rewrite:
            self.rule.rewrite(proto, self.site)

    def describe(self, original: Model) -> str:
        """What was done, in the rule's own words."""
        if self.rule.describe is None:
            return f"left {self.site.label(original)} unchanged"
        return self.rule.describe(original, self.site)


def edited(model: Model, edits: Iterable[Edit], optimized: Sequence[Model] = ()) -> Model:
    """A copy of the model with these edits.

    The `optimized` forms of the model often know shapes that inference cannot find in the model itself.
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
