"""Splits a graph and its optimized form into pairs of regions that compute the same tensor from the same tensors."""

from collections.abc import Collection, Iterable
from functools import cached_property
from hashlib import blake2b
from typing import TypeGuard

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from ortcheck.graph import cut, shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Values

MOVING = frozenset(
    """Clip Concat DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize Slice SpaceToDepth
    Split Squeeze Tile Transpose Unsqueeze Where""".split()
)
"""Operators that a quantizer may be moved across."""


def result_name(name: str) -> str:
    return f"{name}#result"


class Regions:
    """A cut is a tensor that both graphs compute under one name. Its region is what computes it from earlier cuts."""

    def __init__(self, reference: Model, optimized: Model, joined: frozenset[str] = frozenset()) -> None:
        self.reference, self.optimized, self._joined = reference, optimized, joined
        ours, theirs = reference.index, optimized.index
        live = ours.ancestors(ours.outputs)
        made = [name for i in ours.working if i in live for name in ours.nodes[i].output]
        shared = {name for name in made if name in theirs.producer and name not in theirs.constant}
        self.cuts = (shared - joined - _before_quantizers(reference)) | set(ours.outputs) - set(ours.inputs)
        self._order = [name for name in dict.fromkeys([*made, *ours.outputs]) if name in self.cuts]

    def without(self, names: Iterable[str]) -> "Regions":
        """Each of these inner cuts is joined to the regions after it."""
        return Regions(self.reference, self.optimized, self._joined.union(names))

    @cached_property
    def changed(self) -> dict[str, bytes]:
        """The cuts whose regions the optimizer rewrote, in order, each with a digest of that rewrite."""
        before, after = _digests(self.reference, self.cuts), _digests(self.optimized, self.cuts)
        pairs = {name: (before.get(name, b""), after.get(name, b"")) for name in self._order}
        return {name: name.encode() + a + b for name, (a, b) in pairs.items() if a != b}

    def nodes(self, side: Model, targets: Iterable[str]) -> set[int]:
        return side.index.ancestors(targets, stop=self.cuts)

    def sources(self, side: Model, targets: Iterable[str]) -> list[str]:
        """The cuts and inputs that these regions start from."""
        index = side.index
        read = (name for i in sorted(self.nodes(side, targets)) for name in index.reads[i])
        starts = (name for name in read if name in self.cuts or name in index.inputs)
        return [name for name in dict.fromkeys(starts) if name not in index.constant]

    def needs(self, targets: Collection[str]) -> set[str]:
        """The reference values that judging these regions takes."""
        return {*targets, *self.sources(self.reference, targets), *self.sources(self.optimized, targets)}

    def tags(self, target: str, model: Model) -> frozenset[int]:
        """The nodes of the user's `model` that lie in a region."""
        index = self.reference.index
        nodes = [index.nodes[i] for i in self.nodes(self.reference, [target])]
        same_result = (model.index.producer.get(name) for node in nodes for name in node.output)
        return tags.within([*nodes, *(model.index.nodes[i] for i in same_result if i is not None)])

    def apart(self, side: Model, targets: Collection[str], values: Values) -> Model:
        """A model that runs these regions side by side, each on given values and not on another's results."""
        index, sources = side.index, self.sources(side, targets)
        inputs = [index.inputs.get(name) or shapes.declare(name, values[name]) for name in sources]
        stored = [name for name in targets if name in index.constant]
        proto = cut.extract(side, self.nodes(side, targets), inputs, [ValueInfoProto(name=name) for name in stored])
        graph = proto.graph
        for node in graph.node:
            node.output[:] = [
                result_name(name) if name in self.cuts and name not in index.constant else name for name in node.output
            ]
        graph.node.extend(helper.make_node("Identity", [name], [result_name(name)]) for name in stored)
        graph.ClearField("value_info")
        graph.ClearField("output")
        graph.output.extend(ValueInfoProto(name=result_name(name)) for name in targets)
        return side.derive(proto)


def feeds(model: Model, values: Values) -> Values:
    return {value.name: values[value.name] for value in model.proto.graph.input if value.name in values}


def can_cut(value: object) -> TypeGuard[walk.Array]:
    return isinstance(value, np.ndarray)


def _before_quantizers(model: Model) -> set[str]:
    """Tensors that only go on to be quantized. An optimizer may round them early, so they are judged afterwards."""
    index, found = model.index, set[str]()
    if "QuantizeLinear" not in model.operators:
        return found

    def rounds(node: NodeProto) -> bool:
        return node.op_type == "QuantizeLinear" or (node.op_type in MOVING and found.issuperset(node.output))

    for node in reversed(index.nodes):
        for name in node.output:
            readers = [index.nodes[i] for i in index.consumers.get(name, ()) if index.nodes[i].op_type != "Shape"]
            if readers and name not in index.outputs and all(map(rounds, readers)):
                found.add(name)
    return found


def _digests(model: Model, cuts: Collection[str]) -> dict[str, bytes]:
    """For each tensor, a hash of how it is computed from the cuts. Names of nodes and of inner tensors do not count."""
    index = model.index
    found = {name: _content(tensor) for name, tensor in index.initializers.items()}
    for name, sparse in index.sparse_initializers.items():
        found[name] = _content(sparse.values) + _content(sparse.indices)
    for node, read in zip(index.nodes, index.reads, strict=True):
        digest = blake2b(f"{node.domain}.{node.op_type}".encode(), digest_size=16)
        for attribute in sorted(node.attribute, key=lambda attribute: attribute.name):
            digest.update(attribute.SerializeToString())
        for name in [*node.input, *read] if any(walk.subgraphs(node)) else node.input:
            is_start = name in cuts and name not in index.constant
            digest.update(b"|" + (name.encode() if is_start else found.get(name, name.encode())))
        found |= {name: digest.digest() + bytes([slot % 256]) for slot, name in enumerate(node.output) if name}
    return found


def _content(tensor: TensorProto) -> bytes:
    """Large weights are in files named by their content, so their reference is enough."""
    nameless = TensorProto()
    nameless.CopyFrom(tensor)
    nameless.ClearField("name")
    return blake2b(nameless.SerializeToString(), digest_size=16).digest()
