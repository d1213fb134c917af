"""The user's call of a module, in ONNX's terms: named real tensors in, named real tensors out."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ortcheck.errors import UsageError, suggest
from ortcheck.torch.workarounds import TorchPatches

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
"""As `torch.onnx.export` takes them: for each tensor, its dynamic axes with or without names."""
Axes = dict[str, dict[int, str]]
"""For each tensor, the names of its dynamic axes."""


@dataclass(frozen=True)
class Call:
    """A module with the example arguments that the user would call it with."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def example(self, names: Sequence[str]) -> dict[str, Tensor]:
        """The inputs of the ONNX model. Arguments that are not tensors are not inputs: they stay constant."""
        return _named_tensors(self.arguments().items(), names, "input")

    def arguments(self) -> dict[str, Any]:
        """Every argument, by the name of its parameter."""
        return dict(zip(self._positional_names(), self.args, strict=False)) | self.kwargs

    def with_last_dict_as_keywords(self) -> "Call | None":
        """How `torch.onnx.export` reads a dict at the end of `args`. None unless its keys name further parameters."""
        if not self.args or not isinstance(self.args[-1], dict):
            return None
        *positional, keywords = self.args
        further = {parameter.name for parameter in self._parameters()[len(positional) :]}
        if not further.difference(self.kwargs).issuperset(keywords):
            return None
        return Call(self.module, tuple(positional), keywords | self.kwargs)

    def scripted_names(self) -> list[str]:
        """The names that a traced or scripted module has for its parameters. Empty for any other."""
        if not isinstance(self.module, torch.jit.ScriptModule):
            return []
        _self, *parameters = self.module.forward.schema.arguments  # type: ignore[attr-defined]
        return [parameter.name for parameter in parameters[: len(self.args)]]

    def outputs(self, inputs: Sequence[Tensor], names: Sequence[str] = ()) -> dict[str, Tensor]:
        """Run the module with these tensors in place of the example's, and give the outputs of the ONNX model."""
        leaves, layout = pytree.tree_flatten((self.args, self.kwargs))
        tensor_positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for position, tensor in zip(tensor_positions, inputs, strict=True):
            if leaves[position].is_complex():
                tensor = torch.view_as_complex(tensor)
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, layout)

        result = self.module(*args, **kwargs)
        entries = result.items() if isinstance(result, Mapping) else [("output", result)]
        return _named_tensors(entries, names, "output")

    def _positional_names(self) -> list[str]:
        """A name for each of `args`: that of its parameter of `forward`, or else a number."""
        names = [
            parameter.name for parameter in self._parameters() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        for position in range(len(names), len(self.args)):
            names.append(f"input_{position}")
        return names

    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self.module.forward).parameters.values())
        except ValueError:  # a traced module has no signature
            return []


class Flat(nn.Module):
    """What the exporters are given. It shares the module's members, so nodes and weights keep their names."""

    def __init__(self, call: Call, patches: TorchPatches) -> None:
        super().__init__()
        self._call = call
        self._patches = patches
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = getattr(call.module, table)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The call's outputs, computed with the workarounds in force."""
        with self._patches.applied():
            return tuple(self._call.outputs(tensors).values())


def axes_of(declared: DynamicAxes, tensors: Mapping[str, Tensor]) -> Axes:
    """The part of `dynamic_axes` that is about these tensors, with every axis named and counted from the front."""
    axes: Axes = {}
    for name, tensor in tensors.items():
        given = declared.get(name, ())
        rank = tensor.dim()
        for axis in given:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise UsageError(f"dynamic_axes: {name!r} has {rank} axes, so no axis {axis!r}; correct it.")
            from_front = axis % rank
            label = given[axis] if isinstance(given, Mapping) else default_label(name, from_front)
            axes.setdefault(name, {})[from_front] = label
    return axes


def default_label(name: str, axis: int) -> str:
    """The name of a dynamic axis that the user did not name."""
    return f"{name}_{axis}"


def check_names(declared: DynamicAxes, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Raise if two tensors share a name, or `dynamic_axes` names one that does not exist."""
    known = [*inputs, *outputs]
    for name in known:
        if known.count(name) > 1:
            raise UsageError(f"two tensors are named {name!r}; tell them apart in input_names or output_names.")
    for name in declared:
        if name not in known:
            raise UsageError(f"dynamic_axes: there is no input or output {name!r}; {suggest(name, known)}")


def _named_tensors(entries: Iterable[tuple[Any, Any]], names: Sequence[str], side: str) -> dict[str, Tensor]:
    """The tensors in some arguments or results. The first take the user's `names`, and the rest their entry's."""
    found = []
    for entry_name, value in entries:
        found += _numbered(str(entry_name), real_tensors(value))
    if not found:
        raise UsageError(f"the module has no {side} that is a tensor, or a tuple, list or dict of them; give it one.")
    if isinstance(names, str) or len(names) > len(found):
        raise UsageError(f"{side}_names is {names!r}; give a list with a name for each of the {len(found)} {side}s.")

    named = {}
    for position, (default_name, tensor) in enumerate(found):
        name = names[position] if position < len(names) else default_name
        named[name] = tensor
    if len(named) < len(found):
        raise UsageError(f"two {side}s have the same name; tell them apart in {side}_names.")
    return named


def real_tensors(value: Any) -> list[Tensor]:
    """The tensors in a nested value. A complex one gets a last axis of two."""
    tensors = []
    for leaf in pytree.tree_leaves(value):
        if not isinstance(leaf, Tensor):
            continue
        if leaf.is_complex():
            leaf = torch.view_as_real(leaf.resolve_conj())
        tensors.append(leaf)
    return tensors


def _numbered(name: str, tensors: list[Tensor]) -> list[tuple[str, Tensor]]:
    """One tensor takes the name, and several take a number as well."""
    if len(tensors) == 1:
        return [(name, tensors[0])]
    return [(f"{name}_{number}", tensor) for number, tensor in enumerate(tensors)]
