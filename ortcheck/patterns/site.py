"""A place where a model computes a pattern, and a change that may make it fuse."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from onnx import ModelProto, NodeProto

from ortcheck.graph import walk

GraphEdit = Callable[[ModelProto], None]
"""Changes a copy of `Graph.model` in place, or an excerpt of it. It finds its place by the names of tensors."""


@dataclass(frozen=True, eq=False)
class PatternSite:
    """One place where a model computes a pattern."""

    nodes: tuple[NodeProto, ...]
    """In order. The last one gives the result."""
    essential: tuple[NodeProto, ...] = ()
    """Those that no fusion of the whole pattern leaves behind. None, if the file has the fused operator already."""
    details: Any = None
    """Whatever the pattern's `changes` need to know."""

    @property
    def result(self) -> str:
        """The tensor that the site computes."""
        return str(self.nodes[-1].output[0])

    @property
    def labels(self) -> list[str]:
        """What the user knows its nodes by."""
        return [walk.label(node) for node in self.nodes]


class Turn(IntEnum):
    """When an edit is made, where there are several."""

    OPSET = auto()
    """A site is written anew for the opset that it will have."""
    SITE = auto()
    FENCE = auto()
    """A fence stands beside the new nodes."""
    TYPE = auto()


@dataclass(frozen=True)
class Change:
    """Something that may keep a site from fusing, with the edit that takes it away."""

    key: str
    """Sites whose changes have one key have the same reason, and are told of together."""
    reason: str
    """A sentence for the user that names a node. It is shown only if the edit is seen to make the difference."""
    edit: GraphEdit
    done: str | None = None
    """What the edit did, as a phrase in the past tense. None if it changes results, and so serves only as a test."""
    turn: Turn = Turn.SITE
