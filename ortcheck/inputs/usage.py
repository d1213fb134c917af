"""Follows the inputs of a model to the nodes that use them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from onnx import NodeProto

from ortcheck.graph import inline, shapes, walk, weights
from ortcheck.graph.model import Model

REARRANGING = frozenset(
    "Cast Concat Expand Flatten Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze Gather Pad".split()
)
"""The operators that move values about and compute none."""
SMALL = 1 << 12
"""The most elements of a constant whose value is read."""


class Usage:
    """Who reads each tensor, in every scope and function."""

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
        """The nodes that read `name`, directly or after operators in `through`, and at which input."""
        pending = [name]
        seen = {name}
        while pending:
            for node, slot in self._readers.get(pending.pop(), ()):
                yield node, slot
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
        """The node that computes a tensor. None for an input or an initializer."""
        return self._producer.get(name)

    def sources(self, name: str, through: Collection[str] | None = None) -> list[str]:
        """The numeric inputs whose values, and not just shapes, go into a tensor; by these operators, or by any."""
        key = None if through is None else frozenset(through)
        if key not in self._reached:
            self._reached[key] = {source: self._flow(source, through) for source in self._numeric_inputs()}
        return [source for source, reached in self._reached[key].items() if name in reached]

    def downstream(self, names: Iterable[str]) -> set[str]:
        """These tensors, and all that is computed from them."""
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
        """The tensors that the values of `name` go into."""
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
        """The shape of a tensor. Empty if its rank is not known."""
        if name in self._constants:
            return list(self._constants[name].dims)
        return shapes.dims(self.model.types.get(name)) or []

    def value(self, name: str) -> walk.Array | None:
        """The tensor's value, if it is a small constant."""
        tensor = self._constants.get(name)
        if tensor is not None:
            if math.prod(tensor.dims) > SMALL:
                return None
            return weights.array(tensor, self.model.folder)
        node = self._producer.get(name)
        if node and node.op_type in ("Cast", "Identity", "Unsqueeze"):
            return self.value(node.input[0])
        return None
