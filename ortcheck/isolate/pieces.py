"""Cuts pieces out of a model, each with the real values of its inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortcheck.graph import cut, shapes
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.runtime.runner import Runtime


class Cutter:
    """Makes cases of some nodes of one case. `fetch` the values around them first."""

    def __init__(self, runtime: Runtime, case: Case) -> None:
        self._runtime = runtime
        self._case = case
        self._model = case.model
        self._values: dict[str, Any] = dict(case.values)
        graph = case.model.proto.graph
        self._declared = {value.name: value for value in (*graph.input, *graph.output)}

    def fetch(self, nodes: Collection[int]) -> None:
        """Get, in one run, the values around these nodes."""
        index = self._model.index
        names = {name for i in nodes for name in (*index.reads[i], *index.nodes[i].output) if name}
        missing = names - index.constant - set(self._values)
        if missing:
            self._values |= dict.fromkeys(missing)  # what the run does not give is not asked for again
            for values in self._runtime.probe(self._model, self._case.samples, sorted(missing)).values():
                self._values |= values

    def piece(self, nodes: Collection[int]) -> Case | None:
        """None if it would have no result, or would start at a value that cannot be fed."""
        inputs, ends = cut.boundary(self._model, nodes)
        inner_inputs = [name for name in inputs if name not in self._case.values]
        if not ends or not all(isinstance(self._values.get(name), np.ndarray) for name in inner_inputs):
            return None
        proto = cut.extract(self._model, nodes, map(self._declare, inputs), map(self._declare, ends))
        return self._case.changed(self._model.derive(proto), self._values)

    def piece_for_all(self, nodes: Collection[int]) -> Model | None:
        """Like `piece`, for a case with several samples that each hold the values that these nodes start from."""
        inputs, ends = cut.boundary(self._model, nodes)
        samples = self._case.samples
        if not ends or not all(
            isinstance(sample.values.get(name), np.ndarray) for sample in samples for name in inputs
        ):
            return None
        declared = list(map(self._declare, inputs))
        for value in declared:
            if value.name not in self._declared:
                _free_varying_axes(value, [sample.values[value.name].shape for sample in samples])
        return self._model.derive(cut.extract(self._model, nodes, declared, map(self._declare, ends)))

    def _declare(self, name: str) -> ValueInfoProto:
        """As the optimizer saw it in the whole model, for fusions depend on what is known of shapes."""
        if name in self._declared and self._declared[name].HasField("type"):
            return self._declared[name]
        value = self._values.get(name)
        inferred = self._model.types.get(name)
        if not isinstance(value, np.ndarray | list):
            return ValueInfoProto(name=name, type=inferred)
        sizes = shapes.named_sizes(self._model.index.inputs, self._case.values)
        axis_names = {size: axis for axis, size in sizes.items()}
        return shapes.declare_as_inferred(name, value, inferred, axis_names)


def _free_varying_axes(value: ValueInfoProto, seen: list[tuple[int, ...]]) -> None:
    """In place. Axes that vary alike get one name, as fusions ask whether two sizes are the same."""
    tensor_type = value.type.tensor_type
    if len({len(shape) for shape in seen}) > 1:
        tensor_type.ClearField("shape")
        return
    for dim, sizes in zip(tensor_type.shape.dim, zip(*seen, strict=True), strict=True):
        if len(set(sizes)) > 1 and not dim.dim_param:
            dim.dim_param = "size_" + "_".join(map(str, sizes))
