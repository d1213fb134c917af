"""Finds a model's risky nodes, and operands to try them on: their real ones, and invented ones for other sizes."""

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
from ortcheck.rules.lowerings import NotCoveredError, Use, attributes_key, lowering_of, lowerings
from ortcheck.runtime.trial import Sample, Values

_FEW_BYTES, _FEW_NODES = 2_000_000, 200
_SAMPLES_PER_PROBE = 8  # of a large model; their operands are held together


@dataclass(frozen=True)
class UseFinder:
    """Gathers them for one model."""

    original: Model
    evidence: Evidence
    among: frozenset[int] | None = None
    """The tags of the nodes that are wanted, risky or not."""

    def uses(self) -> Iterator[Use]:
        """The real ones first."""
        reached: dict[str, Use] = {}
        for sample, values in self._probed() if self._in_main_graph else ():
            for node in self._in_main_graph:
                if use := self._use(node, values):
                    reached[node.output[0]] = use
                    yield replace(use, sample=sample)
        for node in self._risky:
            real = reached.get(node.output[0])
            if real is None or self.original.fixed_input_shapes is None:
                with contextlib.suppress(NotCoveredError):
                    yield from self._generated(node, real)

    @cached_property
    def _model(self) -> Model:
        """A node in a function has other attributes and operands at each call."""
        return self.original.inlined

    @cached_property
    def _risky(self) -> list[NodeProto]:
        return [node for node in walk.with_inner(self._model.index.nodes) if self._is_wanted(node)]

    @cached_property
    def _in_main_graph(self) -> list[NodeProto]:
        index = self._model.index
        live = index.ancestors(index.outputs)
        return [index.nodes[i] for i in index.working if i in live and self._is_wanted(index.nodes[i])]

    def _is_wanted(self, node: NodeProto) -> bool:
        is_known = node.op_type in lowerings() and node.domain in lowering_of(node).domains
        if not (
            is_known and node.input and all((*node.input[:1], *node.output[:1])) and lowering_of(node).covers(node)
        ):
            return False
        if self.among is None:
            return lowering_of(node).is_risky(node)
        return tags.of(node) in self.among and not any(node.output[1:])

    def _probed(self) -> Iterator[tuple[Sample, Values]]:
        """A small model is read on every sample. A larger one takes a run for each, so only on the user's, or one."""
        evidence = self.evidence
        samples = [*evidence.given_first, *evidence.edge_samples]
        step = len(samples) or 1
        if self.original.weight_bytes > _FEW_BYTES or len(self._model.index.nodes) > _FEW_NODES:
            given = [sample for sample in samples if sample.origin is Origin.GIVEN]
            by_size = sorted(evidence.samples, key=_elements)
            samples = given or by_size[len(by_size) // 2 :][:1]  # the very smallest exercises little
            step = _SAMPLES_PER_PROBE
        names = self._names(self._affordable(samples[0])) if samples else set()
        for start in range(0, len(samples), step):
            yield from evidence.runtime.probe(self._model, samples[start : start + step], names).items()
        for sample in evidence.refused[:1]:
            yield sample, self._up_to_the_failure(sample)

    def _affordable(self, sample: Sample) -> list[NodeProto]:
        """If all their operands do not fit in memory, one node stands for those with the same attributes."""
        runtime, nodes = self.evidence.runtime, self._in_main_graph
        seconds = runtime.run(self.original.source or self.original, [sample]).seconds.get(sample, 0)
        if not batches.sizes_if_too_large(runtime, self._model, sample, self._names(nodes), seconds):
            return nodes
        return list({attributes_key(node): node for node in reversed(nodes)}.values())

    def _up_to_the_failure(self, sample: Sample) -> Values:
        """The operands of as many risky nodes as can be reached."""
        nodes = self._in_main_graph

        def probe(count: int) -> Values | None:
            return self.evidence.runtime.probe(self._model, [sample], self._names(nodes[:count])).get(sample)

        too_many = first(len(nodes) + 1, lambda count: count > len(nodes) or probe(count) is None)
        return probe(too_many - 1) or {}

    def _names(self, nodes: Sequence[NodeProto]) -> set[str]:
        return {name for node in nodes for name in node.input if name and self._stored(name) is None}

    def _stored(self, name: str) -> TensorProto | None:
        return self.original.scopes.constant(name) or self._model.index.initializers.get(name)

    def _value(self, name: str, values: Values) -> Array | None:
        stored = self._stored(name)
        if name not in values and stored is not None:
            return weights.array(stored, self.original.folder)
        value = values.get(name)
        return value if isinstance(value, np.ndarray) else None

    def _use(self, node: NodeProto, values: Values) -> Use | None:
        """None unless every operand is known, and the first is not empty."""
        operands = [self._value(name, values) if name else None for name in node.input]
        if any(value is None for name, value in zip(node.input, operands, strict=True) if name):
            return None
        constants = frozenset(i for i, name in enumerate(node.input) if self.original.scopes.constant(name))
        use = Use(node, walk.opset(self._model.proto), operands, constants)
        return use if use.x.size else None

    def _generated(self, node: NodeProto, real: Use | None) -> Iterator[Use]:
        use = real or self._use(node, {node.input[0]: np.ones(1, self._dtype(node.input[0]))})
        if use is None or use.x.dtype.kind != "f":
            return
        known = None if real else shapes.dims(self.original.scopes.type_of(node.input[0]))
        for x in lowering_of(node).trial_inputs(node, use.operand(1)):
            if known and len(known) == x.ndim:  # in a subgraph, only the sizes that it can have
                fixed = [size if isinstance(size, int) else other for size, other in zip(known, x.shape, strict=True)]
                x = np.resize(x, (*x.shape[:2], *fixed[2:]))
            yield replace(use, operands=[x.astype(use.x.dtype), *use.operands[1:]], is_generated=True)

    def _dtype(self, name: str) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.original.scopes.element_type(name) or TensorProto.FLOAT)


def _elements(sample: Sample) -> int:
    return sum(value.size for value in sample.values.values() if isinstance(value, np.ndarray))
