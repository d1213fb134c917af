"""Cuts pieces out of a model, each with the real values of its inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortcheck.graph import cut, shapes
from ortcheck.isolate.hunt import Case
from ortcheck.runtime.runner import Runtime


class Cutter:
    def __init__(self, runtime: Runtime, case: Case) -> None:
        self._runtime, self._case, self._model = runtime, case, case.model
        self._values: dict[str, Any] = dict(case.values)
        self._declared = {
            value.name: value for value in (*case.model.proto.graph.input, *case.model.proto.graph.output)
        }

    def fetch(self, nodes: Collection[int]) -> None:
        """Get, in one run, the values around these nodes."""
        index = self._model.index
        names = {name for i in nodes for name in (*index.reads[i], *index.nodes[i].output) if name}
        if missing := names - index.constant - set(self._values):
            found = self._runtime.probe(self._model, self._case.samples, sorted(missing))
            self._values |= {**dict.fromkeys(missing), **next(iter(found.values()), {})}

    def piece(self, nodes: Collection[int]) -> Case | None:
        """None if it would have no result, or would start at a value that cannot be fed."""
        inputs, ends = cut.boundary(self._model, nodes)
        inner = (name for name in inputs if name not in self._case.values)
        if not ends or not all(isinstance(self._values.get(name), np.ndarray) for name in inner):
            return None
        proto = cut.extract(self._model, nodes, map(self._declare, inputs), map(self._declare, ends))
        return self._case.changed(self._model.derive(proto), self._values)

    def _declare(self, name: str) -> ValueInfoProto:
        """As the optimizer saw it in the whole model, for fusions depend on what is known of shapes."""
        value, inferred = self._values.get(name), self._model.types.get(name)
        if name in self._declared and self._declared[name].HasField("type"):
            return self._declared[name]
        if isinstance(value, np.ndarray | list):
            sizes = shapes.named_sizes(self._model.index.inputs, self._case.values)
            return shapes.declare_as_inferred(name, value, inferred, {size: axis for axis, size in sizes.items()})
        return ValueInfoProto(name=name, type=inferred)
