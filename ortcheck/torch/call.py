"""The user's call of a module, in ONNX's terms: named real tensors in, named real tensors out."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ortcheck.errors import UsageError, suggest
from ortcheck.torch.remedies import Treatment

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Axes = dict[str, dict[int, str]]
"""For each tensor, the names of its dynamic axes."""


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def example(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Arguments that are not tensors are not inputs: they stay constant."""
        parameters: list[str] = []
        with contextlib.suppress(ValueError):  # a scripted module has no signature
            found = inspect.signature(self.module.forward).parameters.values()
            parameters = [parameter.name for parameter in found if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        parameters += [f"input_{k}" for k in range(len(parameters), len(self.args))]
        arguments = [*zip(parameters, self.args, strict=False), *self.kwargs.items()]
        return _named([item for name, value in arguments for item in _tensors(name, value)], names, "input")

    def outputs(self, inputs: Sequence[Tensor], names: Sequence[str] = ()) -> dict[str, Tensor]:
        leaves, layout = pytree.tree_flatten((self.args, self.kwargs))
        slots = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        for slot, tensor in zip(slots, inputs, strict=True):
            leaves[slot] = torch.view_as_complex(tensor) if leaves[slot].is_complex() else tensor
        args, kwargs = pytree.tree_unflatten(leaves, layout)
        result = self.module(*args, **kwargs)
        entries = result.items() if isinstance(result, Mapping) else [("output", result)]
        return _named([item for name, value in entries for item in _tensors(str(name), value)], names, "output")


class Flat(nn.Module):
    """What the exporters are given. It shares the module's members, so nodes and weights keep their names."""

    def __init__(self, call: Call, treatment: Treatment) -> None:
        super().__init__()
        self._call, self._treatment = call, treatment
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = getattr(call.module, table)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with self._treatment.applied():
            return tuple(self._call.outputs(tensors).values())


def axes_of(declared: DynamicAxes, tensors: Mapping[str, Tensor]) -> Axes:
    """The part of `dynamic_axes` that is about these tensors, with every axis named and counted from the front."""
    axes: Axes = {}
    for name, tensor in tensors.items():
        given, rank = declared.get(name, ()), tensor.dim()
        for axis in given:
            if not isinstance(axis, int) or not -rank <= axis < rank:
                raise UsageError(f"dynamic_axes: {name!r} has {rank} axes, so no axis {axis!r}; correct it.")
            label = given[axis] if isinstance(given, Mapping) else default_label(name, axis % rank)
            axes.setdefault(name, {})[axis % rank] = label
    return axes


def default_label(name: str, axis: int) -> str:
    return f"{name}_{axis}"


def check_names(declared: DynamicAxes, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    known = [*inputs, *outputs]
    if twice := next((name for name in known if known.count(name) > 1), None):
        raise UsageError(f"two tensors are named {twice!r}; tell them apart in input_names or output_names.")
    if unknown := next((name for name in declared if name not in known), None):
        raise UsageError(f"dynamic_axes: there is no input or output {unknown!r}; {suggest(unknown, known)}")


def _tensors(name: str, value: Any) -> list[tuple[str, Tensor]]:
    found = [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    found = [torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor for tensor in found]
    return [(name if len(found) == 1 else f"{name}_{k}", tensor) for k, tensor in enumerate(found)]


def _named(found: list[tuple[str, Tensor]], names: Sequence[str], side: str) -> dict[str, Tensor]:
    if not found:
        raise UsageError(f"the module has no {side} that is a tensor, or a tuple, list or dict of them; give it one.")
    if isinstance(names, str) or len(names) > len(found):
        raise UsageError(f"{side}_names is {names!r}; give a list with a name for each of the {len(found)} {side}s.")
    named = {names[k] if k < len(names) else name: tensor for k, (name, tensor) in enumerate(found)}
    if len(named) < len(found):
        raise UsageError(f"two {side}s have the same name; tell them apart in {side}_names.")
    return named
