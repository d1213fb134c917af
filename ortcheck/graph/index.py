"""Who makes and who reads each tensor of a model's main graph."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from onnx import ModelProto, NodeProto

from ortcheck.graph import tags
from ortcheck.graph.walk import callee, key, reads, with_inner

_MAX_READERS = 4
_SIZED_BY_VALUES = frozenset({"Ceil", "Compress", "Floor", "NonMaxSuppression", "NonZero", "Round", "Unique"})


class Index:
    """Looks up the main graph's nodes and tensors.

    Nodes go by their position in `nodes`, which is in topological order.
    """

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._functions = {key(function): function for function in model.functions}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse_initializers = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        stored = {*self.initializers, *self.sparse_initializers}
        self.inputs = {value.name: value for value in graph.input if value.name not in stored}
        self.outputs = [value.name for value in graph.output]
        self.nodes, self.reads = _in_order(list(graph.node))
        self.producer = _producers(self.nodes)
        self.consumers: dict[str, list[int]] = defaultdict(list)
        # What no input of the model can change, and the nodes that compute the rest.
        self.constant = stored
        self.working: list[int] = []
        for i, node in enumerate(self.nodes):
            for name in self.reads[i]:
                self.consumers[name].append(i)
            if self.constant.issuperset(self.reads[i]) and not tags.is_random(node):
                self.constant.update(filter(None, node.output))
            else:
                self.working.append(i)

    @cached_property
    def value_dependent(self) -> set[str]:
        """The tensors that the inputs' values can change, and not only their shapes."""
        found = set(self.inputs)
        for i in self.working:
            node = self.nodes[i]
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(self.reads[i]):
                found.update(node.output)
        return found

    def is_sized_by_values(self, name: str) -> bool:
        """Return True if the tensor follows a data-dependent operator, such as NonMaxSuppression."""
        before = (self.nodes[i] for i in self.ancestors([name]))
        return any(node.op_type in _SIZED_BY_VALUES and node.output[0] in self.value_dependent for node in before)

    def ancestors(self, names: Iterable[str], stop: Collection[str] = ()) -> set[int]:
        """The nodes that compute `names` from the tensors in `stop` and the graph's inputs."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            i = self.producer.get(pending.pop())
            if i is not None and i not in found:
                found.add(i)
                pending += [name for name in self.reads[i] if name not in stop]
        return found

    def neighbours(self, nodes: Collection[int]) -> set[int]:
        """`nodes`, and the working nodes one edge away. A tensor that every layer reads leads to the first few only."""
        found = set(nodes)
        for i in nodes:
            for name in self.reads[i]:
                if name in self.producer and name not in self.constant:
                    found.add(self.producer[name])
            for name in self.nodes[i].output:
                found.update(self.consumers.get(name, [])[:_MAX_READERS])
        return found

    def contents(self, nodes: Iterable[int]) -> list[NodeProto]:
        """These nodes, with the nodes of their subgraphs and of the local functions that they call."""
        found = list(with_inner(self.nodes[i] for i in sorted(nodes)))
        uncalled = dict(self._functions)
        for node in found:  # the list grows meanwhile, which reaches calls inside functions
            if function := uncalled.pop(callee(node), None):
                found.extend(with_inner(function.node))
        return found

    def holding(self, wanted: frozenset[int]) -> set[int]:
        """The nodes that bear one of these tags, or contain a node that does."""
        found = set()
        for i in range(len(self.nodes)):
            if any(tags.of(node) in wanted for node in self.contents([i])):
                found.add(i)
        return found


def _producers(nodes: list[NodeProto]) -> dict[str, int]:
    """For each tensor, the position of the node that makes it."""
    positions = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            positions[name] = i
    return positions


def _in_order(nodes: list[NodeProto]) -> tuple[list[NodeProto], list[list[str]]]:
    """ONNX Runtime accepts an unsorted graph. One with a cycle is left for it to refuse."""
    read = [reads(node) for node in nodes]
    producer = _producers(nodes)
    needs = {}
    for i, names in enumerate(read):
        needs[i] = [producer[name] for name in names if name in producer]
    is_sorted = all(max(earlier, default=-1) < i for i, earlier in needs.items())
    if is_sorted:
        return nodes, read
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        return nodes, read
    return [nodes[i] for i in order], [read[i] for i in order]
