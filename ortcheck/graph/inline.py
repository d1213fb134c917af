"""Inline calls to local functions, and give every tensor in a model a unique name.

ONNX lets sibling subgraphs and functions use the same name for different tensors, and a node in a function may take its
attributes from the caller. Neither happens in the expanded model, so tensors can be looked up by name. `onnx.inliner`
is not enough: it does not rename tensors in subgraphs, and it drops the defaults of function attributes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ortcheck.graph import tags, walk

_MAX_CALL_DEPTH = 100  # deeper calls stay unexpanded, which bounds this module's recursion

Owner = tuple[int | None, str]
"""A graph's identifier: the tag of the node that holds the graph, and the name of that node's attribute."""
MAIN_GRAPH: Owner = (None, "")


@dataclass(frozen=True)
class NodeInstance:
    """One occurrence of a node in the expanded model. A node in a function has one instance per call."""

    node: NodeProto
    """The node with the expanded model's tensor names, and with attribute references resolved to values."""
    names: Mapping[str, str]
    """A map from tensor names in the node's original scope to expanded names. Main-graph names do not change."""


@dataclass
class Expansion:
    """A model with its functions inlined, and its mapping back to the original. Nodes keep their tags."""

    proto: ModelProto
    uses: dict[int, list[NodeInstance]] = field(default_factory=lambda: defaultdict(list))
    """The instances of each node, by tag. Function calls are included, although `proto` does not contain them."""
    origins: dict[str, tuple[Owner, str]] = field(default_factory=dict)
    """For each tensor defined in a subgraph, by its expanded name: that subgraph and the original name."""


def expand(model: ModelProto, only: Collection[walk.FunctionKey] | None = None) -> Expansion:
    """Copy `model` with its local functions inlined: all of them, or just the functions listed in `only`."""
    return _Expander(model, only).run()


def expand_calls_that_reach(model: ModelProto, tag: int) -> None:
    """Inline, in place, every function that contains the node with this tag, directly or through nested calls.

    Each call then has its own copy of the node, which can be edited separately.
    """
    reaching: set[walk.FunctionKey] = set()

    def reaches(function: FunctionProto) -> bool:
        nodes = walk.with_inner(function.node)
        return any(tags.of(node) == tag or walk.callee(node) in reaching for node in nodes)

    while True:
        found = {walk.key(function) for function in model.functions if reaches(function)}
        if found == reaching:
            break
        reaching = found
    if reaching:
        model.CopyFrom(expand(model, reaching).proto)


@dataclass(frozen=True)
class _Scope:
    """The context of a node: what its tensor names and attribute references resolve to."""

    names: Mapping[str, str]
    attributes: Mapping[str, AttributeProto]
    """The attribute values that the innermost function call passes, including the function's defaults."""
    calls: tuple[walk.FunctionKey, ...] = ()
    prefix: str = ""
    """The prefix that makes node and tensor names unique to this function call."""


class _Expander:
    """The state of one expansion, including the names that are already in use."""

    def __init__(self, model: ModelProto, only: Collection[walk.FunctionKey] | None) -> None:
        self._model = model
        self._functions: dict[walk.FunctionKey, FunctionProto] = {}
        for function in model.functions:
            if only is None or walk.key(function) in only:
                self._functions[walk.key(function)] = function
        self._tensor_names = set(walk.defined(model.graph))
        self._node_names = {node.name for node in walk.with_inner(model.graph.node)}
        self._has_unexpanded_calls = False
        self._result = Expansion(walk.copy(model))

    def run(self) -> Expansion:
        """Expand the main graph, remove the inlined functions, and return the result."""
        proto = self._result.proto
        nodes = self._nodes(self._model.graph.node, _Scope({}, {}))
        proto.graph.ClearField("node")
        proto.graph.node.extend(nodes)
        for function in self._functions.values():
            imported = {entry.domain for entry in proto.opset_import}
            proto.opset_import.extend(entry for entry in function.opset_import if entry.domain not in imported)
        if not self._has_unexpanded_calls:
            proto.ClearField("functions")
            proto.functions.extend(f for f in self._model.functions if walk.key(f) not in self._functions)
        return self._result

    def _nodes(self, nodes: Iterable[NodeProto], scope: _Scope) -> list[NodeProto]:
        """Return copies of `nodes`, with each function call replaced by the function's body."""
        expanded = []
        for original in nodes:
            node = self._node(original, scope)
            if (tag := tags.of(node)) is not None:
                self._result.uses[tag].append(NodeInstance(node, scope.names))
            function = self._functions.get(walk.callee(node))
            if function is None:
                expanded.append(node)
            elif walk.callee(node) in scope.calls or len(scope.calls) >= _MAX_CALL_DEPTH:
                self._has_unexpanded_calls = True  # leave recursive calls for ONNX Runtime to reject
                expanded.append(node)
            else:
                expanded += self._call(node, function, scope)
        return expanded

    def _node(self, original: NodeProto, scope: _Scope) -> NodeProto:
        """Copy a node, rename its tensors for the expanded model, and resolve its attribute references."""
        node = NodeProto()
        node.CopyFrom(original)
        node.input[:] = [scope.names.get(name, name) for name in original.input]
        node.output[:] = [scope.names.get(name, name) for name in original.output]
        if scope.calls and node.name:
            node.name = _unused(scope.prefix + node.name, self._node_names)
        node.ClearField("attribute")
        for attribute in original.attribute:
            if not attribute.ref_attr_name:
                node.attribute.append(attribute)
                for graph in walk.graphs_in(node.attribute[-1]):
                    self._subgraph(graph, (tags.of(node), attribute.name), scope)
            elif attribute.ref_attr_name in scope.attributes:
                node.attribute.append(scope.attributes[attribute.ref_attr_name])
                node.attribute[-1].name = attribute.name
        return node

    def _subgraph(self, graph: GraphProto, owner: Owner, outer: _Scope) -> None:
        """Expand a subgraph in place, and give the tensors that it defines unique names."""
        own = {name: _unused(outer.prefix + name, self._tensor_names) for name in walk.defined(graph)}
        self._result.origins |= {new: (owner, old) for old, new in own.items()}
        scope = replace(outer, names={**outer.names, **own})
        nodes = self._nodes(graph.node, scope)
        graph.ClearField("node")
        graph.node.extend(nodes)
        for value in (*graph.input, *graph.value_info, *graph.output):
            value.name = scope.names.get(value.name, value.name)
        for tensor in walk.named_initializers(graph):
            tensor.name = own.get(tensor.name, tensor.name)

    def _call(self, call: NodeProto, function: FunctionProto, caller: _Scope) -> list[NodeProto]:
        """Return the nodes that replace one call of a function."""
        prefix = f"{walk.label(call)}/"
        names = dict.fromkeys(function.input, "")  # inputs that the call omits stay empty
        names.update(zip(function.input, call.input, strict=False))
        outputs = zip(function.output, call.output, strict=False)
        results = {formal: actual for formal, actual in outputs if actual}
        for name in walk.defined(function):
            if name not in names:
                names[name] = results.get(name) or _unused(prefix + name, self._tensor_names)
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        scope = _Scope(names, attributes, calls=(*caller.calls, walk.key(function)), prefix=prefix)
        nodes = self._nodes(function.node, scope)
        for formal, actual in results.items():
            if names.get(formal, actual) != actual:  # the function returns one of its inputs
                nodes.append(NodeProto(op_type="Identity", input=[names[formal]], output=[actual]))
        return nodes


def _unused(wanted: str, taken: set[str]) -> str:
    """Return `wanted`, with a number appended if it is already in `taken`, and add the result to `taken`."""
    name = wanted
    number = len(taken)
    while name in taken:
        name = f"{wanted}_{number}"
        number += 1
    taken.add(name)
    return name
