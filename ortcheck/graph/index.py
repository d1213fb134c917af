"""Index a model's main graph by which node produces each tensor and which nodes read it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from onnx import ModelProto, NodeProto

from ortcheck.graph import tags
from ortcheck.graph.walk import callee, key, reads, with_inner

# Consumers of one tensor that `neighbours` follows. Without a limit, a mask that every layer reads would make the whole
# model adjacent.
_MAX_READERS = 4
# Operators through which input values can decide a later shape, either directly or by rounding to a size.
_SIZED_BY_VALUES = frozenset({"Ceil", "Compress", "Floor", "NonMaxSuppression", "NonZero", "Round", "Unique"})


class Index:
    """Lookup tables for the nodes and tensors of a model's main graph.

    A node is identified by its position in `nodes`, which is in topological order. `reads[i]` lists the tensors that
    node `i` reads, including from inside its subgraphs. `constant` holds the tensors that are the same in every run.
    `working` lists the nodes that compute anything else: those that depend on an input or on random numbers.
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
        """The names of the tensors that depend on the values of the model's inputs, not only on their shapes."""
        found = set(self.inputs)
        for i in self.working:
            node = self.nodes[i]
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(self.reads[i]):
                found.update(filter(None, node.output))
        return found

    def is_sized_by_values(self, name: str) -> bool:
        """Return True if the tensor is computed from a data-dependent operator, such as NonMaxSuppression."""
        for i in self.ancestors([name]):
            node = self.nodes[i]
            if node.op_type in _SIZED_BY_VALUES and node.output[0] in self.value_dependent:
                return True
        return False

    def ancestors(self, names: Iterable[str], stop: Collection[str] = ()) -> set[int]:
        """Return the positions of the nodes needed to compute `names`, not tracing back past the tensors in `stop`."""
        found: set[int] = set()
        pending = list(names)
        while pending:
            i = self.producer.get(pending.pop())
            if i is not None and i not in found:
                found.add(i)
                pending += [name for name in self.reads[i] if name not in stop]
        return found

    def neighbours(self, nodes: Collection[int]) -> set[int]:
        """Return `nodes` together with the nodes that produce their non-constant inputs or read their outputs.

        Only the first few consumers of each tensor are included.
        """
        found = set(nodes)
        for i in nodes:
            for name in self.reads[i]:
                if name in self.producer and name not in self.constant:
                    found.add(self.producer[name])
            for name in self.nodes[i].output:
                found.update(self.consumers.get(name, [])[:_MAX_READERS])
        return found

    def contents(self, nodes: Iterable[int]) -> list[NodeProto]:
        """Return the nodes at these positions, plus all nodes in their subgraphs and in local functions they call."""
        found = list(with_inner(self.nodes[i] for i in sorted(nodes)))
        uncalled = dict(self._functions)
        for node in found:  # the list grows during the loop, so nested function calls are visited too
            if function := uncalled.pop(callee(node), None):
                found.extend(with_inner(function.node))
        return found

    def holding(self, wanted: frozenset[int]) -> set[int]:
        """Return the positions of the nodes with a tag in `wanted`, on the node or inside its subgraphs or calls."""
        found = set()
        for i in range(len(self.nodes)):
            if any(tags.of(node) in wanted for node in self.contents([i])):
                found.add(i)
        return found


def _producers(nodes: list[NodeProto]) -> dict[str, int]:
    """Map each tensor name to the position of the node that produces it."""
    positions = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            positions[name] = i
    return positions


def _in_order(nodes: list[NodeProto]) -> tuple[list[NodeProto], list[list[str]]]:
    """Sort nodes topologically, and return the sorted nodes and the tensor names that each node reads.

    ONNX Runtime accepts unsorted graphs, so ortcheck must too. A graph with a cycle is returned in its original order,
    for ONNX Runtime to reject.
    """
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
