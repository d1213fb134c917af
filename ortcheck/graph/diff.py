"""What an optimizer, a tool or an edit has changed in a graph. Every such question is answered here."""

from collections import Counter, defaultdict
from collections.abc import Collection
from hashlib import blake2b

from onnx import NodeProto, TensorProto

from ortcheck.graph import tags, walk
from ortcheck.graph.model import Model

_DIGEST_BYTES = 16
_ONLY_MOVE_DATA = frozenset(
    """Cast DequantizeLinear Identity MemcpyFromHost MemcpyToHost QuantizeLinear ReorderInput ReorderOutput Reshape
    SequenceAt SequenceConstruct Shape Squeeze Transpose Unsqueeze""".split()
)


class Diff:
    """Pairs the nodes of two forms of a model: by their tags, and nodes without one by their outputs."""

    def __init__(self, before: Model, after: Model) -> None:
        self.before = before
        self.after = after
        self._earlier: dict[object, list[NodeProto]] = defaultdict(list)
        for node in walk.all_nodes(before.proto):
            self._earlier[_identity(node)].append(node)

    def counterpart(self, node: NodeProto) -> NodeProto | None:
        """What a node of `after` was in `before`, perhaps with other operands. None if it is new."""
        return next(iter(self._earlier.get(_identity(node), ())), None)

    def is_unchanged(self, node: NodeProto) -> bool:
        """Whether a node of `after` was there before, with the same operands."""
        return any(earlier.input == node.input for earlier in self._earlier.get(_identity(node), ()))

    def touched(self, among: frozenset[int]) -> frozenset[int]:
        """Of these tags, those of the nodes that are gone or, if none is, of those that were rewired."""
        remaining = list(walk.all_nodes(self.after.proto))
        # A fused node may inherit the tag of the one that computes, as QLinearConv does from Conv.
        gone = among - {tags.of(node) for node in remaining if self.counterpart(node)}
        return gone or among - {tags.of(node) for node in remaining if self.is_unchanged(node)}

    def new_operators(self) -> list[str]:
        """Those that `before` does not use at all."""
        return sorted(self.after.operators - self.before.operators)

    def fusions(self) -> dict[str, int]:
        """How many nodes of each operator were added. Those that only move data are left out."""
        added = _census(self.after) - _census(self.before)
        return {operator: count for operator, count in sorted(added.items()) if operator not in _ONLY_MOVE_DATA}


def rewritten(before: Model, after: Model, cuts: Collection[str]) -> dict[str, bytes]:
    """The tensors among `cuts` that the two compute in different ways from the other cuts.

    Each comes with a digest, which is the same wherever the same rewrite is met.
    """
    old = _digests(before, cuts)
    new = _digests(after, cuts)
    found = {}
    for name in cuts:
        old_digest, new_digest = old.get(name, b""), new.get(name, b"")
        if old_digest != new_digest:
            found[name] = name.encode() + old_digest + new_digest
    return found


def _identity(node: NodeProto) -> object:
    tag = tags.of(node)
    return node.op_type, tuple(node.output) if tag is None else tag


def _census(model: Model) -> Counter[str]:
    return Counter(node.op_type for node in walk.all_nodes(model.proto))


def _digests(model: Model, cuts: Collection[str]) -> dict[str, bytes]:
    """For each tensor, a hash of how it is computed from the cuts. Names of nodes and of inner tensors do not count."""
    index = model.index
    found = {name: _content(tensor) for name, tensor in index.initializers.items()}
    for name, sparse in index.sparse_initializers.items():
        found[name] = _content(sparse.values) + _content(sparse.indices)
    for node, read in zip(index.nodes, index.reads, strict=True):
        digest = blake2b(f"{node.domain}.{node.op_type}".encode(), digest_size=_DIGEST_BYTES)
        for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
            digest.update(attribute.SerializeToString())
        operands = [*node.input, *read] if any(walk.subgraphs(node)) else node.input
        for name in operands:
            is_start = name in cuts and name not in index.constant
            digest.update(b"|" + (name.encode() if is_start else found.get(name, name.encode())))
        for slot, name in enumerate(node.output):
            if name:
                found[name] = digest.digest() + bytes([slot % 256])
    return found


def _content(tensor: TensorProto) -> bytes:
    """Large weights are in files named by their content, so their reference is enough."""
    nameless = TensorProto()
    nameless.CopyFrom(tensor)
    nameless.ClearField("name")
    return blake2b(nameless.SerializeToString(), digest_size=_DIGEST_BYTES).digest()
