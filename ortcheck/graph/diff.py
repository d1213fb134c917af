"""Find what an optimizer, an offline tool or an edit changed in a graph."""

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
    """The differences between two versions of a model.

    Two nodes match if they have the same operator and the same node tag (see `tags.py`). Untagged nodes match by
    operator and output names.
    """

    def __init__(self, before: Model, after: Model) -> None:
        self.before = before
        self.after = after
        self._earlier: dict[object, list[NodeProto]] = defaultdict(list)
        for node in walk.all_nodes(before.proto):
            self._earlier[_identity(node)].append(node)

    def counterpart(self, node: NodeProto) -> NodeProto | None:
        """Return the node of `before` that matches this node of `after`, or None if the node is new.

        The two nodes may have different inputs.
        """
        return next(iter(self._earlier.get(_identity(node), ())), None)

    def is_unchanged(self, node: NodeProto) -> bool:
        """Return True if this node of `after` also exists in `before`, with the same inputs."""
        return any(earlier.input == node.input for earlier in self._earlier.get(_identity(node), ()))

    def touched(self, among: frozenset[int]) -> frozenset[int]:
        """Return the tags in `among` whose nodes were removed or, if none was removed, whose inputs changed."""
        remaining = list(walk.all_nodes(self.after.proto))
        # A surviving tag is not enough: a fused node can inherit a tag, as QLinearConv does from Conv.
        gone = among - {tags.of(node) for node in remaining if self.counterpart(node)}
        return gone or among - {tags.of(node) for node in remaining if self.is_unchanged(node)}

    def new_operators(self) -> list[str]:
        """Return the sorted operator types that occur in `after` but nowhere in `before`."""
        return sorted(self.after.operators - self.before.operators)

    def fusions(self) -> dict[str, int]:
        """Return, per operator type, how many more nodes `after` has than `before`.

        Operators that only move or convert data, such as Reshape and Cast, are left out.
        """
        added = _operator_counts(self.after) - _operator_counts(self.before)
        return {operator: count for operator, count in sorted(added.items()) if operator not in _ONLY_MOVE_DATA}


def rewritten(before: Model, after: Model, cuts: Collection[str]) -> dict[str, bytes]:
    """Find the tensors in `cuts` that the two models compute differently, and return a key for each by name.

    `cuts` are tensors that both models compute under the same name. Each is compared only back to the previous cuts.
    Its key is the same wherever that tensor is rewritten in the same way, so it can serve as a cache key.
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
    """Return the key on which nodes are matched: the operator, and the tag or else the output names."""
    tag = tags.of(node)
    return node.op_type, tuple(node.output) if tag is None else tag


def _operator_counts(model: Model) -> Counter[str]:
    return Counter(node.op_type for node in walk.all_nodes(model.proto))


def _digests(model: Model, cuts: Collection[str]) -> dict[str, bytes]:
    """Return, for each tensor, a hash of how it is computed from the tensors in `cuts`.

    The names of nodes and of intermediate tensors do not affect the hash.
    """
    index = model.index
    found = {name: _tensor_hash(tensor) for name, tensor in index.initializers.items()}
    for name, sparse in index.sparse_initializers.items():
        found[name] = _tensor_hash(sparse.values) + _tensor_hash(sparse.indices)
    for node, read in zip(index.nodes, index.reads, strict=True):
        digest = blake2b(f"{node.domain}.{node.op_type}".encode(), digest_size=_DIGEST_BYTES)
        for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
            digest.update(attribute.SerializeToString())
        operands = [*node.input, *read] if any(walk.subgraphs(node)) else node.input
        for name in operands:
            is_start = name in cuts and name not in index.constant
            operand = name.encode() if is_start else found.get(name, name.encode())
            digest.update(b"|" + operand)
        for slot, name in enumerate(node.output):
            if name:
                found[name] = digest.digest() + bytes([slot % 256])
    return found


def _tensor_hash(tensor: TensorProto) -> bytes:
    """Hash a tensor, ignoring its name.

    A large weight's data is not read. It is in a file named by its content, so hashing the file name is enough.
    """
    nameless = TensorProto()
    nameless.CopyFrom(tensor)
    nameless.ClearField("name")
    return blake2b(nameless.SerializeToString(), digest_size=_DIGEST_BYTES).digest()
