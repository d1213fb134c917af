"""Splits two versions of a graph into pairs of regions that compute the same tensor from the same tensors.

    baseline:   x -> [MatMul] -> a -> [Add] -> h -> [Tanh] -> y
    candidate:  x -> [Gemm] -----------------> h -> [Tanh] -> y

A cut is a tensor that both graphs compute under the same name, such as `h` and `y`. The region of a cut is the nodes
that compute it from earlier cuts. Here the region of `h` was rewritten, and the region of `y` was not.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain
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
"""Operators that mostly move or select values, so that an optimizer may move a quantizer across them."""


class Regions:
    """A baseline graph and a candidate graph, split into regions at the tensors (cuts) that both compute.

    In the methods, `side` is either of the two graphs, and `targets` names regions by the cut that each computes.
    """

    def __init__(self, baseline: Model, candidate: Model, joined: frozenset[str] = frozenset()) -> None:
        self.baseline = baseline
        self.candidate = candidate
        self._joined = joined
        baseline_index, candidate_index = baseline.index, candidate.index
        live = baseline_index.ancestors(baseline_index.outputs)
        computed: list[str] = []
        for i in baseline_index.working:
            if i in live:
                computed.extend(baseline_index.nodes[i].output)
        shared = {
            name for name in computed if name in candidate_index.producer and name not in candidate_index.constant
        }
        inner = shared - joined - _before_quantizers(baseline)
        outputs = set(baseline_index.outputs) - set(baseline_index.inputs)
        self.cuts = inner | outputs
        self._in_order = [name for name in dict.fromkeys([*computed, *baseline_index.outputs]) if name in self.cuts]

    def without(self, names: Iterable[str]) -> "Regions":
        """Return a coarser split that does not cut at the named tensors, so their regions merge into the next ones."""
        return type(self)(self.baseline, self.candidate, self._joined.union(names))

    @cached_property
    def changed(self) -> dict[str, bytes]:
        """The output tensors of the regions that differ between the graphs, in execution order, each with a hash.

        Equal rewrites have equal hashes.
        """
        digests = diff.rewritten(self.baseline, self.candidate, self.cuts)
        return {name: digests[name] for name in self._in_order if name in digests}

    def nodes(self, side: Model, targets: Iterable[str]) -> set[int]:
        """Return the positions in `side` of the nodes in the regions that compute `targets`."""
        return side.index.ancestors(targets, stop=self.cuts)

    def sources(self, side: Model, targets: Iterable[str]) -> list[str]:
        """Return the names of the cut tensors and graph inputs that the regions of `targets` read in `side`."""
        index = side.index
        read = chain.from_iterable(index.reads[i] for i in sorted(self.nodes(side, targets)))
        starts = (name for name in read if name in self.cuts or name in index.inputs)
        return [name for name in dict.fromkeys(starts) if name not in index.constant]

    def needs(self, targets: Collection[str]) -> set[str]:
        """Return the names of the tensors needed to judge the regions of `targets`: their inputs and results."""
        return {*targets, *self.sources(self.baseline, targets), *self.sources(self.candidate, targets)}

    def tags(self, target: str, model: Model) -> frozenset[int]:
        """Return the tags of the nodes of the user's `model` that belong to the region that computes `target`.

        A node is recognized by the tag that it kept in the saved graph, or by the name of its output.
        """
        nodes = [self.baseline.index.nodes[i] for i in self.nodes(self.baseline, [target])]
        results = chain.from_iterable(node.output for node in nodes)
        index = model.index
        same_result = [index.nodes[index.producer[name]] for name in results if name in index.producer]
        return tags.within([*nodes, *same_result])

    def apart(self, side: Model, targets: Collection[str], values: Values) -> Model:
        """Build one model that runs the regions of `targets` independently, each on tensors that are fed as inputs.

        No region reads another's result, so errors do not carry over. `values` supplies the types of the new inputs,
        and each output is named by `result_name`.
        """
        index = side.index
        inputs = [index.inputs.get(name) or _declare(name, values[name]) for name in self.sources(side, targets)]
        # The optimizer may have folded a whole region into a constant. An Identity then provides its result.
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
    """A split in which every region counts as changed, for a candidate whose kernels differ from the baseline's."""

    @cached_property
    def changed(self) -> dict[str, bytes]:
        """The output tensors of all regions in execution order, each with a key made of its name and its inputs."""
        return {name: repr((name, self.sources(self.baseline, [name]))).encode() for name in self._in_order}


def _declare(name: str, value: Any) -> ValueInfoProto:
    """Declare a graph input for a value, with a fixed shape only if the value may be a list of sizes.

    ONNX Runtime's shape inference treats a list of sizes of unknown length as empty, and then rejects the node.
    """
    is_list_of_sizes = can_cut(value) and value.dtype == np.int64 and value.ndim <= 1
    return shapes.declare(name, value, value.shape if is_list_of_sizes else None)


def result_name(name: str) -> str:
    """Return the name of a region's output in the model built by `Regions.apart`.

    The tensor's own name cannot be used, because it may also be the input of another region.
    """
    return f"{name}#result"


def feeds(model: Model, values: Values) -> Values:
    """Return the entries of `values` that are inputs of the model."""
    return {value.name: values[value.name] for value in model.proto.graph.input if value.name in values}


def can_cut(value: object) -> TypeGuard[walk.Array]:
    """Return True if the graph can be cut at a value, which requires a tensor that numpy can hold."""
    return isinstance(value, np.ndarray)


def _before_quantizers(model: Model) -> set[str]:
    """Return the tensors that only lead to a QuantizeLinear, directly or through operators that move values.

    An optimizer may round such a tensor early, so the graphs are compared after the quantizer instead.
    """
    found: set[str] = set()
    if "QuantizeLinear" not in model.operators:
        return found

    def leads_to_quantizer(node: NodeProto) -> bool:
        return node.op_type == "QuantizeLinear" or (node.op_type in MOVING and found.issuperset(node.output))

    index = model.index
    for node in reversed(index.nodes):
        for name in node.output:
            consumers = (index.nodes[i] for i in index.consumers.get(name, ()))
            readers = [consumer for consumer in consumers if consumer.op_type != "Shape"]
            if readers and name not in index.outputs and all(map(leads_to_quantizer, readers)):
                found.add(name)
    return found
