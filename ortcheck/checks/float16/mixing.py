"""Builds a mixed-precision model, in which chosen nodes compute in float16 and all others in float32.

A tensor has the type of the node that produces it, and is cast only for a consumer of the other type. So nothing is
rounded between two float32 nodes, unlike with ONNX Runtime's converter. That converter also takes seconds for each
model, and cannot block a node in a subgraph. The model's inputs and outputs keep their types.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, defs, helper, numpy_helper

from ortcheck.checks.float16.network import HALF, SINGLE, Network, NodeKey, key_of
from ortcheck.graph import float16_limits, walk, weights
from ortcheck.graph.model import Model

_SUFFIXES = {SINGLE: "float32", HALF: "float16"}
_TAKE_ANY_TYPE = ("Cast", "Shape", "Size")
_HAVE_DTYPE_ATTRIBUTE = (
    "Bernoulli",
    "EyeLike",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


class Mixer:
    """A builder of mixed-precision versions of one model, which all share each weight's float16 copy."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._halved: dict[str, TensorProto] = {}
        self._opsets = {entry.domain: entry.version for entry in network.model.proto.opset_import}
        self._opsets[""] = walk.opset(network.model.proto)

    def can_change(self, key: NodeKey) -> bool:
        """Return True if the node can be switched between float32 and float16.

        Constant, Shape, Size and nodes with sequences never can. A Cast can only if its output is a float.
        """
        node = self.network.nodes[key]
        names = [name for name in (*node.input, *node.output) if name]
        declared = [self.network.model.scopes.type_of(name) for name in names]
        if any(known and not known.HasField("tensor_type") for known in declared):  # a sequence keeps its type
            return False
        if node.op_type in ("Constant", *_TAKE_ANY_TYPE):
            return node.op_type == "Cast" and bool(self.network.type_of(node.output[0]))
        outputs = [slot for slot, name in enumerate(node.output) if self.network.type_of(name)]
        if outputs:
            return self.takes_half(node, outputs[0], is_output=True)
        inputs = [slot for slot, name in enumerate(node.input) if self.network.type_of(name)]
        return any(self.takes_half(node, slot) for slot in inputs)

    def is_half(self, key: NodeKey) -> bool:
        """Return True if the node computes in float16 in the original model."""
        node = self.network.nodes[key]
        types = map(self.network.type_of, (*node.output, *node.input))
        return next(filter(None, types), None) == HALF

    def takes_half(self, node: NodeProto, slot: int, *, is_output: bool = False) -> bool:
        """Return True if the operator's schema allows float16 for the input (or output) at index `slot`.

        Some inputs are always float32, such as the scales of a Resize.
        """
        try:
            schema = defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain)
        except defs.SchemaError:  # onnx has no schema for contrib operators, which mostly use one type throughout
            return True
        parameters = schema.outputs if is_output else schema.inputs
        return "tensor(float16)" in parameters[min(slot, len(parameters) - 1)].types

    def with_half(self, half: Collection[NodeKey]) -> Model:
        """Build the model with the nodes in `half` in float16, and all others in float32.

        A node whose type cannot change stays as it is.
        """
        proto = walk.copy(self.network.model.proto)
        types = {key: HALF if key in half else SINGLE for key in self.network.nodes if self.can_change(key)}
        _GraphRewrite(self, types, proto.graph, proto.ir_version).run()
        return self.network.model.derive(proto)

    def halved(self, name: str) -> TensorProto:
        """Return the float16 copy of the named constant.

        As in ONNX Runtime's converter, values are clamped so that none becomes zero or infinite.
        """
        if name not in self._halved:
            folder = self.network.model.folder
            tensor = numpy_helper.from_array(_clamped(weights.array(self.network.constants[name], folder)))
            if len(data := tensor.raw_data) >= weights.LARGE:
                weights.set_aside(tensor, data, folder)
            # Protobuf keeps the memory of a cleared field, so copy the tensor to release it.
            self._halved[name] = TensorProto.FromString(tensor.SerializeToString())
        return self._halved[name]


def name_in_half(name: str) -> str:
    """Return the name that a float32 tensor gets when it is cast to float16."""
    return f"{name}/{_SUFFIXES[HALF]}"


def original_name(name: str) -> str:
    """Return the name that a tensor of the all-float32 model has in the original model."""
    return name.removesuffix(f"/{_SUFFIXES[SINGLE]}")


def _clamped(values: walk.Array) -> walk.Array:
    """Convert `values` to float16, clamping them so that none underflows to zero or overflows to infinity."""
    magnitudes = np.abs(values)
    is_ordinary = (magnitudes > 0) & (magnitudes < math.inf)
    clamped = np.clip(magnitudes, float16_limits.SMALLEST, float16_limits.LARGEST).astype(np.float16)
    special = np.where(is_ordinary, 0, values).astype(np.float16)
    return np.where(is_ordinary, np.where(values < 0, -clamped, clamped), special)


@dataclass
class _GraphRewrite:
    """An in-place rewrite of one graph to the chosen node types. Each subgraph gets a rewrite of its own."""

    mixer: Mixer
    types: dict[NodeKey, int]
    """The target element type of each node whose type can change."""
    graph: GraphProto
    ir_version: int
    forms: dict[str, dict[int, str]] = field(default_factory=dict)
    """Each tensor's name in every element type available in this scope. The type that it was produced in is first."""
    interface: int | None = None
    """The new element type of a subgraph's float inputs and outputs, or None to keep their types."""
    nodes: list[NodeProto] = field(default_factory=list)

    def run(self) -> None:
        """Rewrite the graph in place, adding Cast nodes and converted constants where the types differ."""
        type_of = self.mixer.network.type_of
        for value in self.graph.input:
            if self.interface and type_of(value.name):
                value.type.tensor_type.elem_type = self.interface
                self.forms[value.name] = {self.interface: value.name}
        for node in self.graph.node:
            self._convert(node)
        for value in self.graph.output:
            if declared := type_of(value.name):
                wanted = self.interface or declared
                value.name = self._name_in_type(value.name, wanted)
                value.type.tensor_type.elem_type = wanted

        self.graph.ClearField("node")
        self.graph.node.extend(self.nodes)
        # The value_info of float tensors is stale after the rewrite. Drop it, so that their types are inferred again.
        others = [value for value in self.graph.value_info if not type_of(value.name)]
        self.graph.ClearField("value_info")
        self.graph.value_info.extend(others)
        self._drop_unread_constants()

    def _convert(self, node: NodeProto) -> None:
        """Rewrite one node and its subgraphs for the node's target type, and append it to the new node list."""
        type_of = self.mixer.network.type_of
        target = self.types.get(key_of(node))
        for slot, name in enumerate(node.input):
            if not (declared := type_of(name)):
                continue
            if node.op_type in _TAKE_ANY_TYPE:  # no Cast is needed: read the tensor in the type it was produced in
                node.input[slot] = next(iter(self._forms_of(name).values()))
            else:
                node.input[slot] = self._name_in_type(name, self._slot_type(node, slot, target) or declared)

        for graph in walk.subgraphs(node):
            outer = {name: dict(forms) for name, forms in self.forms.items()}
            _GraphRewrite(self.mixer, self.types, graph, self.ir_version, outer, interface=target).run()
        if target:
            self._retype_results(node, target)
        self.nodes.append(node)

    def _slot_type(self, node: NodeProto, slot: int, target: int | None, *, is_output: bool = False) -> int | None:
        """Return `target` if the input (or output) at index `slot` follows the node's type, or else None."""
        return target if target and self.mixer.takes_half(node, slot, is_output=is_output) else None

    def _retype_results(self, node: NodeProto, target: int) -> None:
        """Record that the node's outputs have type `target`, and update any attribute that sets their type.

        A graph output whose type changes is renamed, so that a Cast can produce it under its original name and type.
        """
        for slot, name in enumerate(node.output):
            declared = self.mixer.network.type_of(name)
            if declared and self._slot_type(node, slot, target, is_output=True) not in (None, declared):
                if any(value.name == name for value in self.graph.output):
                    node.output[slot] = f"{name}/{_SUFFIXES[target]}"
                self.forms[name] = {target: node.output[slot]}
        if node.op_type == "Cast":
            _set_attribute(node, "to", target)
        elif node.op_type in _HAVE_DTYPE_ATTRIBUTE:
            _set_attribute(node, "dtype", target)
        elif node.op_type == "ConstantOfShape":
            stored = walk.attribute(node, "value")
            value = numpy_helper.to_array(stored) if stored else np.zeros(1, np.float32)
            value = _clamped(value) if target == HALF else value.astype(np.float32)
            _set_attribute(node, "value", numpy_helper.from_array(value))

    def _forms_of(self, name: str) -> dict[int, str]:
        """Return the tensor's name in each element type that is available so far."""
        return self.forms.setdefault(name, {self.mixer.network.type_of(name) or SINGLE: name})

    def _name_in_type(self, name: str, wanted: int) -> str:
        """Return the name of the tensor in element type `wanted`, adding a Cast or a converted constant if needed."""
        forms = self._forms_of(name)
        if wanted in forms:
            return forms[wanted]
        source = next(iter(forms.values()))
        # A graph output that `_retype_results` renamed gets its original name back.
        new = name if source != name and self._is_output(name) else f"{name}/{_SUFFIXES[wanted]}"
        if wanted == HALF and name in self.mixer.network.constants:
            self._store(self.mixer.halved(name), new)
        elif name in self.mixer.network.constants and self._is_read_by_contrib_operator(name):
            # Some contrib kernels are wrong if a constant comes from a Cast, such as MatMulNBits for its scales.
            stored = weights.array(self.mixer.network.constants[name], self.mixer.network.model.folder)
            self._store(numpy_helper.from_array(stored.astype(np.float32)), new)
        else:
            self.nodes.append(helper.make_node("Cast", [source], [new], f"{name}/to_{_SUFFIXES[wanted]}", to=wanted))
        forms[wanted] = new
        return new

    def _is_read_by_contrib_operator(self, name: str) -> bool:
        network = self.mixer.network
        return any(network.nodes[key].domain not in walk.STANDARD_DOMAINS for key in network.readers.get(name, ()))

    def _is_output(self, name: str) -> bool:
        return any(value.name == name for value in self.graph.output)

    def _store(self, tensor: TensorProto, name: str) -> None:
        """Add a constant to the graph: as an initializer, or as a Constant node if the IR version needs that."""
        if self.ir_version < walk.FIRST_IR_WITH_CONSTANT_INITIALIZERS:
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            self.graph.initializer.append(tensor)
            self.graph.initializer[-1].name = name

    def _drop_unread_constants(self) -> None:
        """Remove the constants that nothing reads, such as float32 weights that a float16 copy has replaced."""
        read = {value.name for value in self.graph.output}
        for node in self.graph.node:
            read.update(walk.reads(node))
        unread = self.mixer.network.constants.keys() - read
        for position in reversed(range(len(self.graph.initializer))):
            if self.graph.initializer[position].name in unread:
                del self.graph.initializer[position]
        for position in reversed(range(len(self.graph.node))):
            if key_of(self.graph.node[position]) in unread:
                del self.graph.node[position]


def _set_attribute(node: NodeProto, name: str, value: object) -> None:
    others = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*others, helper.make_attribute(name, value)])
