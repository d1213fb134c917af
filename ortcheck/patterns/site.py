"""Defines a fusion site (nodes that compute a fusable pattern) and a change that may let such a site fuse."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

from onnx import ModelProto, NodeProto

from ortcheck.graph import walk

GraphEdit = Callable[[ModelProto], None]
"""A function that edits a copy of `Graph.model`, or of a part of that model, in place. It goes by tensor names."""


@dataclass(frozen=True, eq=False)
class PatternSite:
    """One group of nodes that computes a fusable pattern, such as one LayerNorm."""

    nodes: tuple[NodeProto, ...]
    """The site's nodes in topological order. The last node produces the result."""
    essential: tuple[NodeProto, ...] = ()
    """The nodes that any complete fusion removes. Empty if the site is already a fused operator in the file."""
    details: Any = None
    """Pattern-specific data that the pattern's `find` passes to its `changes`."""

    @property
    def result(self) -> str:
        """The name of the tensor that the site computes."""
        return str(self.nodes[-1].output[0])

    @property
    def labels(self) -> list[str]:
        """The names of the site's nodes, as shown to the user."""
        return [walk.label(node) for node in self.nodes]


class EditOrder(IntEnum):
    """The order in which edits are applied when several changes are combined."""

    OPSET = auto()
    """A change of opset. It comes first, so that sites are rewritten for the final opset."""
    SITE = auto()
    """An edit of the site's own nodes."""
    FENCE = auto()
    """An insertion of no-op nodes. It follows the site's rewrite, so that they are next to the new nodes."""
    TYPE = auto()
    """A change of element type."""


@dataclass(frozen=True)
class Change:
    """A possible reason why a site does not fuse, together with the edit that removes that reason."""

    key: str
    """An identifier of the reason. Sites whose changes have the same key are reported together."""
    reason: str
    """The explanation for the user, which names a node. It is shown only if the site needs the edit to fuse."""
    edit: GraphEdit
    done: str | None = None
    """A past-tense description of the edit. None if the edit changes results, and so only serves to test the reason."""
    turn: EditOrder = EditOrder.SITE
