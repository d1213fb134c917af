"""Gathers all that an exported file is held to: its dynamic axes, and PyTorch's answers on each sample."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ortcheck.compare.metrics.tolerance import given_in
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError, suggest
from ortcheck.torch import child_process, dynamic_shapes, edges
from ortcheck.torch.call import Axes, Call, DynamicAxes, axes_of, check_names
from ortcheck.torch.reference import Reference, TorchSample, example_sizes
from ortcheck.torch.search import ExportError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Interface:
    """What the user says of the file's inputs and outputs, as `torch.onnx.export` takes it."""

    input_names: Sequence[str]
    output_names: Sequence[str]
    dynamic_axes: DynamicAxes
    dynamic_shapes: Any


@dataclass(frozen=True)
class Answers:
    """PyTorch's side of the comparison."""

    call: Call
    """As it was read."""
    axes: Axes
    at_each_size: list[TorchSample]
    """The example first."""
    on_edges: edges.Edges

    @property
    def samples(self) -> list[TorchSample]:
        """Every sample that the file must match."""
        return self.at_each_size + self.on_edges.samples

    @property
    def notes(self) -> list[str]:
        """What the comparison covers, and what it does not."""
        notes = [f"Compared with PyTorch on {'; '.join(sample.name for sample in self.samples)}."]
        for label, size in _unvaried(self.at_each_size).items():
            notes.append(f"Axis {label!r} was checked only at {size}; name other sizes that PyTorch accepts with dim.")
        return notes + self.on_edges.notes


def ask_pytorch(
    call: Call, interface: Interface, dim: Mapping[str, int | Sequence[int]], settings: Settings
) -> Answers:
    """Run the module, in child processes. `dim` has the sizes that the user chose for some axes."""
    if by_keywords := call.with_last_dict_as_keywords():
        with contextlib.suppress(UsageError):  # the module may want the dict itself, whatever its keys
            return _ask(by_keywords, interface, dim, settings)
    return _ask(call, interface, dim, settings)


def _ask(call: Call, interface: Interface, dim: Mapping[str, int | Sequence[int]], settings: Settings) -> Answers:
    example = call.example(_input_names(call, interface))
    shapes = dynamic_shapes.read(_by_position(call, interface.dynamic_shapes), call, example)
    declared = {**interface.dynamic_axes, **shapes.axes}
    reference = Reference(call, example, axes_of(declared, example), interface.output_names, shapes.ranges)
    try:
        samples = child_process.run(partial(reference.collect, _wanted_sizes(dim, reference)), settings.timeout)
    except child_process.StoppedError as error:
        raise ExportError(f"{type(call.module).__name__} {error} in PyTorch itself, before any export.") from None
    check_names(declared, list(example), list(samples[0].outputs))
    logger.info("PyTorch ran %s on %d samples", type(call.module).__name__, len(samples))

    axes = axes_of(declared, samples[0].inputs | samples[0].outputs)
    static = shapes.optional & _unvaried(samples).keys()
    axes = {name: _without(labels, static) for name, labels in axes.items()}
    samples = [replace(sample, sizes=_without_keys(sample.sizes, static)) for sample in samples]
    return Answers(call, axes, samples, _on_edges(reference, samples[0], settings))


def _input_names(call: Call, interface: Interface) -> Sequence[str]:
    """The inputs of a traced module are numbered, unless `dynamic_axes` calls them by their parameters."""
    scripted_names = call.scripted_names()
    if not interface.input_names and any(name in interface.dynamic_axes for name in scripted_names):
        return scripted_names
    return interface.input_names


def _by_position(call: Call, spec: Any) -> Any:
    """`dynamic_shapes` for a traced module, whose arguments have no names in Python."""
    if isinstance(spec, Mapping) and set(spec) <= set(call.scripted_names()):
        return [spec.get(name) for name in call.scripted_names()]
    return spec


def _wanted_sizes(dim: Mapping[str, int | Sequence[int]], reference: Reference) -> dict[str, list[int]]:
    labels = example_sizes(reference.example, reference.axes)
    wanted = {}
    for label, sizes in dim.items():
        if label not in labels:
            raise UsageError(f"dim: no input has a dynamic axis {label!r}; {suggest(label, labels)}")
        wanted[label] = [sizes] if isinstance(sizes, int) else list(sizes)
    return wanted


def _on_edges(reference: Reference, example: TorchSample, settings: Settings) -> edges.Edges:
    collect = partial(edges.collect, reference, example, has_own_tolerance=given_in(settings) is not None)
    try:
        return child_process.run(collect, settings.timeout)
    except child_process.StoppedError as error:
        return edges.Edges(notes=[f"Not compared on silence, as PyTorch {error} there."])


def _unvaried(samples: list[TorchSample]) -> dict[str, int]:
    """The axes that have one size in all samples."""
    sizes = samples[0].sizes
    return {label: size for label, size in sizes.items() if all(sample.sizes[label] == size for sample in samples)}


def _without(labels: dict[int, str], static: set[str]) -> dict[int, str]:
    return {axis: label for axis, label in labels.items() if label not in static}


def _without_keys(sizes: dict[str, int], static: set[str]) -> dict[str, int]:
    return {label: size for label, size in sizes.items() if label not in static}
