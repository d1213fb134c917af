"""Traces the inputs of a model to the nodes that use them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from onnx import NodeProto

from ortcheck.graph import inline, shapes, walk, weights
from ortcheck.graph.model import Model

REARRANGING = frozenset(
    "Cast Concat Expand Flatten Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze Gather Pad".split()
)
"""The operators that move, copy or cast values without doing arithmetic on them."""
SMALL = 1 << 12
"""The largest number of elements for which the value of a constant is read. Larger constants are not loaded."""


class Usage:
    """An index of the producer and the consumers of each tensor, including those in subgraphs and functions."""

    def __init__(self, model: Model) -> None:
        if model.proto.functions:
            model = model.derive(inline.expand(model.proto).proto)
        self.model = model
        self._constants = walk.constants(self.model.proto)
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._producer: dict[str, NodeProto] = {}
        self._reached: dict[frozenset[str] | None, dict[str, set[str]]] = {}
        for node in walk.all_nodes(self.model.proto):
            self._producer |= dict.fromkeys(node.output, node)
            for slot, name in enumerate(node.input):
                self._readers[name].append((node, slot))

    def uses(self, name: str, through: Collection[str] = REARRANGING) -> Iterator[tuple[NodeProto, int]]:
        """Yield each node that consumes the tensor `name`, with the index of the input at which it does so.

        The search continues past operators in `through`, and into the bodies of Loop and Scan nodes.
        """
        pending = [name]
        seen = {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                yield node, slot
                # The other inputs of a rearranging operator are shapes or indices, which do not reach its output.
                is_data = slot == 0 or node.op_type == "Concat" or node.op_type not in REARRANGING
                onward: list[str] = []
                if node.op_type in through and is_data:
                    onward += node.output
                if node.op_type in ("Loop", "Scan"):
                    for body in walk.subgraphs(node):
                        onward += [value.name for value in body.input[slot : slot + 1]]
                pending += [later for later in onward if later not in seen]
                seen.update(onward)

    def producer(self, name: str) -> NodeProto | None:
        """Return the node that computes a tensor, or None for a graph input or an initializer."""
        return self._producer.get(name)

    def sources(self, name: str, through: Collection[str] | None = None) -> list[str]:
        """List the numeric model inputs whose values, and not only shapes, flow into the tensor `name`.

        If `through` is given, only paths that consist of those operators count.
        """
        key = None if through is None else frozenset(through)
        if key not in self._reached:
            self._reached[key] = {source: self._flow(source, through) for source in self._numeric_inputs()}
        return [source for source, reached in self._reached[key].items() if name in reached]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Return the names of the given tensors and of all tensors that are computed from them."""
        pending = list(names)
        found = set(pending)
        while pending:
            for node, _ in self._readers.get(pending.pop(), ()):
                pending += [later for later in node.output if later and later not in found]
                found.update(node.output)
        return found

    def _numeric_inputs(self) -> list[str]:
        types = {name: value.type for name, value in self.model.index.inputs.items()}
        tensors = [name for name in types if types[name].tensor_type.elem_type]
        return [name for name in tensors if shapes.dtype(types[name]).kind in "iubf"]

    def _flow(self, name: str, through: Collection[str] | None) -> set[str]:
        """Return the tensors that the values of `name` flow into, via the operators in `through` or, if None, any."""
        pending = [name]
        found = {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                if through is None:
                    passes = node.op_type not in ("Shape", "Size")
                else:
                    passes = node.op_type in through and (slot == 0 or node.op_type == "Concat")
                if passes:
                    pending += [later for later in node.output if later and later not in found]
                    found.update(filter(None, node.output))
        return found

    def dims(self, name: str) -> shapes.Dims:
        """Return the shape of a tensor, or an empty list if its rank is not known."""
        if name in self._constants:
            return list(self._constants[name].dims)
        return shapes.dims(self.model.types.get(name)) or []

    def value(self, name: str) -> walk.Array | None:
        """Return the value of a small constant tensor, or None if the tensor is large or not constant.

        Cast, Identity and Unsqueeze nodes after the constant are skipped, not applied.
        """
        tensor = self._constants.get(name)
        if tensor is not None:
            if math.prod(tensor.dims) > SMALL:
                return None
            return weights.array(tensor, self.model.folder)
        node = self._producer.get(name)
        if node and node.op_type in ("Cast", "Identity", "Unsqueeze"):
            return self.value(node.input[0])
        return None
