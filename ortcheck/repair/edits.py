"""Changes to a model that name their place by tag, and so apply to the whole model and to any piece of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from onnx import ModelProto

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model
from ortcheck.rules import Rule, Site


class Edit(Protocol):
    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        """`typed` are the model and then its optimized forms, to look the types of its tensors up in."""

    def describe(self, original: Model) -> str: ...


@dataclass(frozen=True)
class Rewrite:
    rule: Rule
    site: Site

    def apply(self, proto: ModelProto, typed: Sequence[Model]) -> None:
        if self.rule.rewrite:
            self.rule.rewrite(proto, self.site)

    def describe(self, original: Model) -> str:
        first, *more = tags.labels(original.proto, self.site.nodes) or ("a subgraph",)
        place = f"{first} and {len(more)} more" if more else first
        return f"rule {self.rule.name} at {place}"


def edited(model: Model, edits: Iterable[Edit], optimized: Sequence[Model] = ()) -> Model:
    """Rewrites go first: a fence copies annotations that a rewrite may correct.

    The `optimized` forms of the model often know shapes that inference cannot find in the model itself.
    """
    edits = list(edits)
    for batch in ([e for e in edits if isinstance(e, Rewrite)], [e for e in edits if not isinstance(e, Rewrite)]):
        if batch:
            proto = walk.copy(model.proto)
            for edit in batch:
                edit.apply(proto, [model, *optimized])
            model = replace(model, proto=proto, source=None)
    return model
