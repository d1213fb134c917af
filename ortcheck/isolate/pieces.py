"""Extract pieces of a model, each fed with the values that its inputs have in the full model."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from ortcheck.graph import cut, shapes
from ortcheck.graph.model import Model
from ortcheck.isolate.case import Case
from ortcheck.runtime.runner import Runtime


class Cutter:
    """A helper that extracts subsets of a case's nodes as smaller cases. Call `fetch` before `piece`."""

    def __init__(self, runtime: Runtime, case: Case) -> None:
        self._runtime = runtime
        self._case = case
        self._model = case.model
        self._values: dict[str, Any] = dict(case.values)
        graph = case.model.proto.graph
        self._declared = {value.name: value for value in (*graph.input, *graph.output)}

    def fetch(self, nodes: Collection[int]) -> None:
        """Record the values of these nodes' inputs and outputs, running the model once if any are still missing."""
        index = self._model.index
        names: set[str] = set()
        for i in nodes:
            names.update(index.reads[i], filter(None, index.nodes[i].output))
        missing = names - index.constant - set(self._values)
        if missing:
            self._values |= dict.fromkeys(missing)  # None marks a value as requested, even if the run omits it
            for values in self._runtime.probe(self._model, self._case.samples, sorted(missing)).values():
                self._values |= values

    def piece(self, nodes: Collection[int]) -> Case | None:
        """Extract these nodes as a case that is fed with the fetched values.

        Returns None if the piece would have no output, or if one of its new inputs has no fetched array.
        """
        inputs, ends = cut.boundary(self._model, nodes)
        inner_inputs = [name for name in inputs if name not in self._case.values]
        if not ends or not all(isinstance(self._values.get(name), np.ndarray) for name in inner_inputs):
            return None
        proto = cut.extract(self._model, nodes, map(self._declare, inputs), map(self._declare, ends))
        return self._case.changed(self._model.derive(proto), self._values)

    def piece_for_all(self, nodes: Collection[int]) -> Model | None:
        """Extract these nodes as a model whose input shapes accept every sample of the case.

        Each sample must already hold an array for every input of the piece. Returns None if one does not, or if the
        piece would have no output.
        """
        inputs, ends = cut.boundary(self._model, nodes)
        samples = self._case.samples
        if not ends:
            return None
        for sample in samples:
            if not all(isinstance(sample.values.get(name), np.ndarray) for name in inputs):
                return None
        declared = list(map(self._declare, inputs))
        for value in declared:
            if value.name not in self._declared:
                _free_varying_axes(value, [sample.values[value.name].shape for sample in samples])
        return self._model.derive(cut.extract(self._model, nodes, declared, map(self._declare, ends)))

    def _declare(self, name: str) -> ValueInfoProto:
        """Declare a piece's input or output with the type and shape that the optimizer saw in the full model.

        Whether a fusion applies depends on what is known about shapes.
        """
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
    """Make the axes of `value` dynamic, in place, wherever the shapes in `seen` differ.

    Axes with the same sizes in every sample get the same name, because fusions test whether two dimensions are equal.
    """
    tensor_type = value.type.tensor_type
    if len({len(shape) for shape in seen}) > 1:
        tensor_type.ClearField("shape")
        return
    for dim, sizes in zip(tensor_type.shape.dim, zip(*seen, strict=True), strict=True):
        if len(set(sizes)) > 1 and not dim.dim_param:
            dim.dim_param = "size_" + "_".join(map(str, sizes))
