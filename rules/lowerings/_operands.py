"""Finds the nodes whose kernels should be cross-checked, and input values to test them on.

A node is risky if kernels are known to get its operator and attributes wrong. Its real input values are read from runs
of the model. Generated values cover other sizes, and nodes whose inputs cannot be read, such as those in subgraphs.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortcheck.compare.regions import batches
from ortcheck.graph import shapes, tags, walk, weights
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.isolate.minimal import first
from ortcheck.results import Origin
from ortcheck.rules import Evidence
from ortcheck.rules.lowerings import NodeWithInputs, NotCoveredError, attributes_key, has_lowering, lowering_of
from ortcheck.runtime.trial import Sample, Values

# Reading the operands costs one run per sample, so only a model within both limits is run on every sample.
_SMALL_MODEL_BYTES, _SMALL_MODEL_NODES = 2_000_000, 200
_SAMPLES_PER_PROBE = 8  # for a large model; bounds how many samples' operands are in memory at once


@dataclass(frozen=True)
class UseFinder:
    """A collector of the nodes of one model that have a lowering, each paired with input values to test it on."""

    original: Model
    evidence: Evidence
    among: frozenset[int] | None = None
    """The tags of the nodes to collect, whether or not they are risky. None collects all risky nodes."""

    def uses(self) -> Iterator[NodeWithInputs]:
        """Yield each selected node with input values: first values read from runs, then generated values."""
        reached: dict[str, NodeWithInputs] = {}
        if self._in_main_graph:
            for sample, values in self._probed():
                for node in self._in_main_graph:
                    if use := self._use(node, values):
                        reached.setdefault(node.output[0], use)
                        yield replace(use, sample=sample)
        for node in self._risky:
            real = reached.get(node.output[0])
            if real is None or self.original.fixed_input_shapes is None:
                with contextlib.suppress(NotCoveredError):
                    yield from self._generated(node, real)

    @cached_property
    def _model(self) -> Model:
        """The model with functions inlined, because a function's nodes have different inputs at each call."""
        return self.original.inlined

    @cached_property
    def _risky(self) -> list[NodeProto]:
        """The selected nodes, including those in subgraphs."""
        return [node for node in walk.with_inner(self._model.index.nodes) if self._is_wanted(node)]

    @cached_property
    def _in_main_graph(self) -> list[NodeProto]:
        """The selected nodes of the main graph that contribute to an output. A run can return their inputs."""
        index = self._model.index
        live = index.ancestors(index.outputs)
        return [index.nodes[i] for i in index.working if i in live and self._is_wanted(index.nodes[i])]

    def _is_wanted(self, node: NodeProto) -> bool:
        """Return True if a lowering supports the node, and the node is listed in `among` or, without that, is risky."""
        if not has_lowering(node) or not node.input:
            return False
        if not all((*node.input[:1], *node.output[:1])):  # the first input or output is omitted
            return False
        if not lowering_of(node).covers(node):
            return False
        if self.among is None:
            return lowering_of(node).is_risky(node) or (self.evidence.saturates and node.op_type == "MatMulInteger")
        return tags.of(node) in self.among

    def _probed(self) -> Iterator[tuple[Sample, Values]]:
        """Run the model, and yield each sample with the values of the selected nodes' inputs on that sample.

        A small model is run on every sample. A large model is run only on the user's samples or, if there are none, on
        one generated sample of median size. The first failing sample that is required to run comes last.
        """
        evidence = self.evidence
        samples = [*evidence.given_first, *evidence.edge_samples]
        step = len(samples) or 1
        if self.original.weight_bytes > _SMALL_MODEL_BYTES or len(self._model.index.nodes) > _SMALL_MODEL_NODES:
            given = [sample for sample in samples if sample.origin is Origin.GIVEN]
            by_size = sorted(evidence.samples, key=_elements)
            samples = given or by_size[len(by_size) // 2 :][:1]  # the smallest sample would test too little
            step = _SAMPLES_PER_PROBE
        names = self._names(self._affordable(samples[0])) if samples else set()
        for start in range(0, len(samples), step):
            yield from evidence.runtime.probe(self._model, samples[start : start + step], names).items()
        for sample in evidence.refused[:1]:
            yield sample, self._up_to_the_failure(sample)

    def _affordable(self, sample: Sample) -> list[NodeProto]:
        """Return the selected main-graph nodes whose inputs should be read on `sample`.

        If the inputs of all of them do not fit in memory, only the first node with each set of attributes is returned.
        """
        runtime, nodes = self.evidence.runtime, self._in_main_graph
        seconds = runtime.run(self.original.source or self.original, [sample]).seconds.get(sample, 0)
        if not batches.sizes_if_too_large(runtime, self._model, sample, self._names(nodes), seconds):
            return nodes
        return list({attributes_key(node): node for node in reversed(nodes)}.values())

    def _up_to_the_failure(self, sample: Sample) -> Values:
        """Return the inputs of as many selected nodes as can be computed on a sample that makes the model fail."""
        nodes = self._in_main_graph

        def probe(count: int) -> Values | None:
            return self.evidence.runtime.probe(self._model, [sample], self._names(nodes[:count])).get(sample)

        too_many = first(len(nodes) + 1, lambda count: count > len(nodes) or probe(count) is None)
        return probe(too_many - 1) or {}

    def _names(self, nodes: Sequence[NodeProto]) -> set[str]:
        """Return the names of the nodes' inputs that are not stored in the model, and so must be read from a run."""
        names: set[str] = set()
        for node in nodes:
            names.update(name for name in node.input if name and self._stored(name) is None)
        return names

    def _stored(self, name: str) -> TensorProto | None:
        return self.original.scopes.constant(name) or self._model.index.initializers.get(name)

    def _value(self, name: str, values: Values) -> Array | None:
        """Return a tensor's value from `values` or from the model's stored tensors, or None if it is unknown."""
        stored = self._stored(name)
        if name not in values and stored is not None:
            return weights.array(stored, self.original.folder)
        value = values.get(name)
        return value if isinstance(value, np.ndarray) else None

    def _use(self, node: NodeProto, values: Values) -> NodeWithInputs | None:
        """Pair the node with its input values. Return None if any value is unknown, or the first input is empty."""
        operands = [self._value(name, values) if name else None for name in node.input]
        if any(value is None for name, value in zip(node.input, operands, strict=True) if name):
            return None
        constants = frozenset(i for i, name in enumerate(node.input) if self.original.scopes.constant(name))
        use = NodeWithInputs(node, walk.opset(self._model.proto), operands, constants)
        return use if use.x.size else None

    def _generated(self, node: NodeProto, real: NodeWithInputs | None) -> Iterator[NodeWithInputs]:
        """Yield uses of the node with generated values for its first input, which must be a float tensor.

        The other inputs come from `real`, a use read from a run. If `real` is None, they must be stored in the model.
        """
        use = real or self._use(node, {node.input[0]: np.ones(1, self._dtype(node.input[0]))})
        if use is None or use.x.dtype.kind != "f":
            return
        known = None if real else shapes.dims(self.original.scopes.type_of(node.input[0]))
        for x in lowering_of(node).generated_inputs(use):
            if known and len(known) == x.ndim:  # keep the spatial sizes that the model fixes, as in a subgraph
                fixed = [size if isinstance(size, int) else other for size, other in zip(known, x.shape, strict=True)]
                x = np.resize(x, (*x.shape[:2], *fixed[2:]))
            yield replace(use, operands=[x.astype(use.x.dtype), *use.operands[1:]], is_generated=True)

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.original.scopes.element_type(name) or TensorProto.FLOAT)


def _elements(sample: Sample) -> int:
    """Return the total number of elements in the sample's input tensors."""
    return sum(value.size for value in sample.values.values() if isinstance(value, np.ndarray))
