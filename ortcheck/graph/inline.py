"""Expands the calls of local functions, and gives each tensor of a model a name of its own.

ONNX lets sibling subgraphs and functions use the same name for different tensors, and a node in a function may take
its attributes from the caller. In the expanded model neither happens, so it can be read by name. onnx's own inliner
does not serve: it leaves the names in subgraphs alone, and drops the defaults of a function's attributes.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ortcheck.graph import tags, walk

_MAX_CALL_DEPTH = 100

Owner = tuple[int | None, str]
"""Identifies a graph by the tag of the node that holds it and the name of that node's attribute."""
MAIN_GRAPH: Owner = (None, "")


@dataclass(frozen=True)
class NodeInstance:
    """One place where a node runs. A node in a function has one for each call."""

    node: NodeProto
    """With the tensor names of the expanded model, and with a value for each attribute."""
    names: Mapping[str, str]
    """From the names in the node's own scope to those of the expanded model. The main graph's are the same in both."""


@dataclass
class Expansion:
    """An expanded model, and how it relates to the original. Nodes keep their tags."""

    proto: ModelProto
    uses: dict[int, list[NodeInstance]] = field(default_factory=lambda: defaultdict(list))
    """By tag. A call has its uses too, though it is no longer in `proto`."""
    origins: dict[str, tuple[Owner, str]] = field(default_factory=dict)
    """For each tensor that a subgraph defines: that subgraph, and the tensor's name there."""


def expand(model: ModelProto, only: Collection[walk.FunctionKey] | None = None) -> Expansion:
    """A copy of `model` with the calls of all its functions expanded, or of `only` some."""
    return _Expander(model, only).run()


def expand_calls_that_reach(model: ModelProto, tag: int) -> None:
    """Give each call its own copy of a node, in place, so that the copies can be edited apart."""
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
    """Where a node stands: what its names and attribute references mean there."""

    names: Mapping[str, str]
    attributes: Mapping[str, AttributeProto]
    """What the innermost call gives to the attributes of its function."""
    calls: tuple[walk.FunctionKey, ...] = ()
    prefix: str = ""
    """Keeps the names of a function's nodes and tensors apart from those of its other calls."""


class _Expander:
    """Holds the names that one expansion has given out."""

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
        """Expand the main graph, and drop the functions that are no longer called."""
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
        expanded = []
        for original in nodes:
            node = self._node(original, scope)
            if (tag := tags.of(node)) is not None:
                self._result.uses[tag].append(NodeInstance(node, scope.names))
            function = self._functions.get(walk.callee(node))
            if function is None:
                expanded.append(node)
            elif walk.callee(node) in scope.calls or len(scope.calls) >= _MAX_CALL_DEPTH:
                self._has_unexpanded_calls = True  # recursion is for the runtime to refuse
                expanded.append(node)
            else:
                expanded += self._call(node, function, scope)
        return expanded

    def _node(self, original: NodeProto, scope: _Scope) -> NodeProto:
        """A copy of the node with the expanded model's names, and with its caller's attributes filled in."""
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
        """Expand a subgraph in place, and give its own tensors unused names."""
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
        """The nodes that stand for one call of a function."""
        prefix = f"{walk.label(call)}/"
        names = dict.fromkeys(function.input, "")  # an input that the call leaves out
        names.update(zip(function.input, call.input, strict=False))
        results = {formal: actual for formal, actual in zip(function.output, call.output, strict=False) if actual}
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
    """`wanted`, with a number if it is taken. The result is taken from now on."""
    name = wanted
    number = len(taken)
    while name in taken:
        name = f"{wanted}_{number}"
        number += 1
    taken.add(name)
    return name
