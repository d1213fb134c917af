"""Splits two forms of a graph into pairs of regions that compute the same tensor from the same tensors.

    reference:  x -> [MatMul] -> a -> [Add] -> h -> [Tanh] -> y
    candidate:  x -> [Gemm] -----------------> h -> [Tanh] -> y

Here `h` and `y` are cuts. The region of `h` was rewritten, and that of `y` was not.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, TypeGuard

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from ortcheck.graph import cut, diff, shapes, tags, walk
from ortcheck.graph.model import Model
from ortcheck.runtime.trial import Values

MOVING = frozenset(
    """Clip Concat DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize Slice SpaceToDepth
    Split Squeeze Tile Transpose Unsqueeze Where""".split()
)
"""Operators that a quantizer may be moved across."""


class Regions:
    """A cut is a tensor that both graphs compute under one name. Its region is what computes it from earlier cuts.

    Methods with a `side` take either of the two graphs, and `targets` are the cuts at which regions end.
    """

    def __init__(self, baseline: Model, candidate: Model, joined: frozenset[str] = frozenset()) -> None:
        self.baseline = baseline
        self.candidate = candidate
        self._joined = joined
        ours, theirs = baseline.index, candidate.index
        live = ours.ancestors(ours.outputs)
        computed = [name for i in ours.working if i in live for name in ours.nodes[i].output]
        shared = {name for name in computed if name in theirs.producer and name not in theirs.constant}
        inner = shared - joined - _before_quantizers(baseline)
        outputs = set(ours.outputs) - set(ours.inputs)
        self.cuts = inner | outputs
        self._in_order = [name for name in dict.fromkeys([*computed, *ours.outputs]) if name in self.cuts]

    def without(self, names: Iterable[str]) -> "Regions":
        """Each of these inner cuts is joined to the regions after it."""
        return type(self)(self.baseline, self.candidate, self._joined.union(names))

    @cached_property
    def changed(self) -> dict[str, bytes]:
        """The cuts whose regions were rewritten, in order, each with a digest of that rewrite."""
        digests = diff.rewritten(self.baseline, self.candidate, self.cuts)
        return {name: digests[name] for name in self._in_order if name in digests}

    def nodes(self, side: Model, targets: Iterable[str]) -> set[int]:
        """The positions of the nodes in these regions."""
        return side.index.ancestors(targets, stop=self.cuts)

    def sources(self, side: Model, targets: Iterable[str]) -> list[str]:
        """The cuts and inputs that these regions start from."""
        index = side.index
        read = (name for i in sorted(self.nodes(side, targets)) for name in index.reads[i])
        starts = (name for name in read if name in self.cuts or name in index.inputs)
        return [name for name in dict.fromkeys(starts) if name not in index.constant]

    def needs(self, targets: Collection[str]) -> set[str]:
        """The reference values that judging these regions takes."""
        return {*targets, *self.sources(self.baseline, targets), *self.sources(self.candidate, targets)}

    def tags(self, target: str, model: Model) -> frozenset[int]:
        """The nodes of the user's `model` that lie in a region: by their tags, or else by their outputs."""
        nodes = [self.baseline.index.nodes[i] for i in self.nodes(self.baseline, [target])]
        results = [name for node in nodes for name in node.output]
        index = model.index
        same_result = [index.nodes[index.producer[name]] for name in results if name in index.producer]
        return tags.within([*nodes, *same_result])

    def apart(self, side: Model, targets: Collection[str], values: Values) -> Model:
        """A model that runs these regions side by side, each on given values and not on another's results."""
        index = side.index
        inputs = [index.inputs.get(name) or _declare(name, values[name]) for name in self.sources(side, targets)]
        folded = [name for name in targets if name in index.constant]
        proto = cut.extract(side, self.nodes(side, targets), inputs, [ValueInfoProto(name=name) for name in folded])
        graph = proto.graph
        for node in graph.node:
            for slot, name in enumerate(node.output):
                if name in self.cuts and name not in index.constant:
                    node.output[slot] = result_name(name)
        graph.node.extend(helper.make_node("Identity", [name], [result_name(name)]) for name in folded)
        graph.ClearField("value_info")
        graph.ClearField("output")
        graph.output.extend(ValueInfoProto(name=result_name(name)) for name in targets)
        return side.derive(proto)


class EveryRegion(Regions):
    """For a candidate that has other kernels than the reference, so that no region is known to be the same."""

    @cached_property
    def changed(self) -> dict[str, bytes]:
        """All the cuts. A digest says where its region starts."""
        return {name: repr((name, self.sources(self.baseline, [name]))).encode() for name in self._in_order}


def _declare(name: str, value: Any) -> ValueInfoProto:
    """ONNX Runtime's inference takes a list of sizes of unknown length for an empty one, and refuses the node."""
    is_list_of_sizes = can_cut(value) and value.dtype == np.int64 and value.ndim <= 1
    return shapes.declare(name, value, value.shape if is_list_of_sizes else None)


def result_name(name: str) -> str:
    """What a region's result is called in the model of `Regions.apart`, where its own name may be an input."""
    return f"{name}#result"


def feeds(model: Model, values: Values) -> Values:
    """Those of the values that the model takes."""
    return {value.name: values[value.name] for value in model.proto.graph.input if value.name in values}


def can_cut(value: object) -> TypeGuard[walk.Array]:
    """Only a tensor that numpy can hold can be fed to a region."""
    return isinstance(value, np.ndarray)


def _before_quantizers(model: Model) -> set[str]:
    """Tensors that only go on to be quantized. An optimizer may round them early, so they are judged afterwards."""
    found: set[str] = set()
    if "QuantizeLinear" not in model.operators:
        return found

    def leads_to_quantizer(node: NodeProto) -> bool:
        return node.op_type == "QuantizeLinear" or (node.op_type in MOVING and found.issuperset(node.output))

    index = model.index
    for node in reversed(index.nodes):
        for name in node.output:
            readers = [index.nodes[i] for i in index.consumers.get(name, ()) if index.nodes[i].op_type != "Shape"]
            if readers and name not in index.outputs and all(map(leads_to_quantizer, readers)):
                found.add(name)
    return found
