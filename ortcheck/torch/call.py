"""Converts between a PyTorch module's arguments and results and the inputs and outputs of its ONNX model.

A module takes and returns nested tuples, lists and dicts, which may hold complex tensors. An ONNX model has flat lists
of named real tensors. The "label" of a dynamic axis is its symbolic name, such as `batch`.
"""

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
"""The `dynamic_axes` argument of `torch.onnx.export`: each tensor's dynamic axes, with or without labels."""
Axes = dict[str, dict[int, str]]
"""Dynamic axes in normal form: tensor name -> axis index -> label."""


@dataclass(frozen=True)
class Call:
    """A PyTorch module together with the user's example arguments for it."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def example(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Return the tensors in the example arguments, keyed by their ONNX input names.

        `names` replaces the default names, in order. Arguments that are not tensors become constants, not inputs.
        """
        return _named_tensors(self.arguments().items(), names, "input")

    def arguments(self) -> dict[str, Any]:
        """Return all positional and keyword arguments of the call, keyed by parameter name."""
        return dict(zip(self._positional_names(), self.args, strict=False)) | self.kwargs

    def with_last_dict_as_keywords(self) -> "Call | None":
        """Return a copy of this call in which a dict at the end of `args` is passed as keyword arguments.

        `torch.onnx.export` reads a trailing dict this way. Returns None if there is no trailing dict, or if one of its
        keys is not a parameter of `forward` that still lacks a value.
        """
        if not self.args or not isinstance(self.args[-1], dict):
            return None
        *positional, keywords = self.args
        remaining = {parameter.name for parameter in self._parameters()[len(positional) :]}
        if not remaining.difference(self.kwargs).issuperset(keywords):
            return None
        return Call(self.module, tuple(positional), keywords | self.kwargs)

    def scripted_names(self) -> list[str]:
        """Return the parameter names that a traced or scripted module has for `args`, or [] for an ordinary module."""
        if not isinstance(self.module, torch.jit.ScriptModule):
            return []
        _self, *parameters = self.module.forward.schema.arguments  # type: ignore[attr-defined]
        return [parameter.name for parameter in parameters[: len(self.args)]]

    def outputs(self, inputs: Sequence[Tensor], names: Sequence[str] = ()) -> dict[str, Tensor]:
        """Run the module with `inputs` in place of the example's tensors, and return the results by ONNX output name.

        `names` replaces the default output names, in order.
        """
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
        """Return the names of the positional parameters of `forward`, plus `input_N` for each argument beyond them."""
        names = [
            parameter.name for parameter in self._parameters() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        for position in range(len(names), len(self.args)):
            names.append(f"input_{position}")
        return names

    def _parameters(self) -> list[inspect.Parameter]:
        """Return the parameters of the module's `forward`, or an empty list if it has no Python signature."""
        try:
            return list(inspect.signature(self.module.forward).parameters.values())
        except ValueError:  # a traced module has no signature
            return []


class Flat(nn.Module):
    """A wrapper for the exporters that makes the user's module take and return a flat tuple of real tensors.

    The wrapper shares the module's submodules, parameters and buffers, so nodes and weights keep their names in the
    exported file.
    """

    def __init__(self, call: Call, patches: TorchPatches) -> None:
        super().__init__()
        self._call = call
        self._patches = patches
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = getattr(call.module, table)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Run the user's module on `tensors` with the export workarounds applied, and return its output tensors."""
        with self._patches.applied():
            return tuple(self._call.outputs(tensors).values())


def axes_of(declared: DynamicAxes, tensors: Mapping[str, Tensor]) -> Axes:
    """Return the entries of `dynamic_axes` (`declared`) for `tensors`, with default labels and non-negative indices.

    Raises `UsageError` for an axis that its tensor does not have.
    """
    axes: Axes = {}
    for name, tensor in tensors.items():
        given = declared.get(name, ())
        rank = tensor.dim()
        for axis in given:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise UsageError(f"dynamic_axes: {name!r} has rank {rank}, so it has no axis {axis!r}; correct it.")
            from_front = axis % rank
            label = given[axis] if isinstance(given, Mapping) else default_label(name, from_front)
            axes.setdefault(name, {})[from_front] = label
    return axes


def default_label(name: str, axis: int) -> str:
    """Return the label for a dynamic axis of tensor `name` that the user did not label, such as `audio_0`."""
    return f"{name}_{axis}"


def check_names(declared: DynamicAxes, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Raise `UsageError` if two inputs or outputs share a name, or if `dynamic_axes` names an unknown tensor."""
    known = [*inputs, *outputs]
    for name in known:
        if known.count(name) > 1:
            raise UsageError(f"two tensors are named {name!r}; tell them apart in input_names or output_names.")
    for name in declared:
        if name not in known:
            raise UsageError(f"dynamic_axes: there is no input or output {name!r}; {suggest(name, known)}")


def _named_tensors(entries: Iterable[tuple[Any, Any]], names: Sequence[str], side: str) -> dict[str, Tensor]:
    """Flatten `entries`, which are (name, nested value) pairs, into a dict of uniquely named real tensors.

    The first tensors take the user's `names`, and the rest are named after their entry. `side` is "input" or "output",
    for error messages.
    """
    found = []
    for entry_name, value in entries:
        found += _numbered(str(entry_name), real_tensors(value))
    if not found:
        raise UsageError(
            f"the module has no {side} that is a tensor, or a tuple, list or dict of tensors; ONNX needs at least one."
        )
    if isinstance(names, str) or len(names) > len(found):
        raise UsageError(f"{side}_names is {names!r}; give a list with one name per {side} ({len(found)} in all).")

    named = {}
    for position, (default_name, tensor) in enumerate(found):
        name = names[position] if position < len(names) else default_name
        named[name] = tensor
    if len(named) < len(found):
        raise UsageError(f"two {side}s have the same name; tell them apart in {side}_names.")
    return named


def real_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in a nested value. A complex tensor is returned as a real one with a last axis of size 2."""
    tensors = []
    for leaf in pytree.tree_leaves(value):
        if not isinstance(leaf, Tensor):
            continue
        if leaf.is_complex():
            leaf = torch.view_as_real(leaf.resolve_conj())
        tensors.append(leaf)
    return tensors


def _numbered(name: str, tensors: list[Tensor]) -> list[tuple[str, Tensor]]:
    """Pair each tensor with a name: `name` for a single tensor, or `name_0`, `name_1` and so on for several."""
    if len(tensors) == 1:
        return [(name, tensors[0])]
    return [(f"{name}_{number}", tensor) for number, tensor in enumerate(tensors)]
