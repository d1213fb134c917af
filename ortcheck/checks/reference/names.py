"""Keeps the two files' tensors apart. A name that they share says nothing until their values bear it out."""

from collections.abc import Callable

from onnx import ModelProto

from ortcheck.graph import walk

_PREFIX = "reference#"


def marked(name: str) -> str:
    """What a tensor of the reference is called while the two files are compared."""
    return _PREFIX + name


def unmarked(name: str) -> str:
    """What it is called in its file."""
    return name.removeprefix(_PREFIX)


def rename_all(proto: ModelProto, new_name: Callable[[str], str]) -> None:
    """Rename every tensor, in a model in which each name means one tensor."""
    for graph in walk.graphs(proto):
        for node in graph.node:
            node.input[:] = [name and new_name(name) for name in node.input]
            node.output[:] = [name and new_name(name) for name in node.output]
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = new_name(value.name)
        for tensor in walk.named_initializers(graph):
            tensor.name = new_name(tensor.name)
