"""Prefixes the reference's tensor names, so that they cannot clash with those of the converted model.

Two tensors with the same name in both files need not mean the same, so a shared name must not pair them by itself.
"""

from collections.abc import Callable

from onnx import ModelProto

from ortcheck.graph import walk

_PREFIX = "reference#"


def marked(name: str) -> str:
    """Return the prefixed name that a tensor of the reference has during the comparison."""
    return _PREFIX + name


def unmarked(name: str) -> str:
    """Return a tensor's name as it is in the reference file, without the prefix that `marked` adds."""
    return name.removeprefix(_PREFIX)


def rename_all(proto: ModelProto, new_name: Callable[[str], str]) -> None:
    """Rename every tensor of `proto` in place, including in subgraphs. Tensor names must be unique in the model."""
    for graph in walk.graphs(proto):
        for node in graph.node:
            node.input[:] = [name and new_name(name) for name in node.input]
            node.output[:] = [name and new_name(name) for name in node.output]
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = new_name(value.name)
        for tensor in walk.named_initializers(graph):
            tensor.name = new_name(tensor.name)
