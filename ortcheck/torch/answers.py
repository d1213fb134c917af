"""Collects what an exported file must match: its dynamic axes, and the PyTorch outputs for each sample."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ortcheck.compare.metrics.tolerance import given_in
from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError, suggest
from ortcheck.torch import child_process, dynamic_shapes, edges, more_values
from ortcheck.torch.call import Axes, Call, DynamicAxes, axes_of, check_names
from ortcheck.torch.samples import TorchRunner, TorchSample, example_sizes
from ortcheck.torch.search import ExportError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Interface:
    """The user's names and dynamic axes for the model's inputs and outputs, as `torch.onnx.export` takes them."""

    input_names: Sequence[str]
    output_names: Sequence[str]
    dynamic_axes: DynamicAxes
    dynamic_shapes: Any


@dataclass(frozen=True)
class Expected:
    """The samples and dynamic axes that an exported file must match, as collected from PyTorch."""

    call: Call
    """The call that PyTorch ran, in which a trailing dict in `args` may have become keyword arguments."""
    axes: Axes
    at_each_size: list[TorchSample]
    """The ordinary samples: the example first, and then one for each other size that was tried."""
    edge_cases: edges.Edges

    @property
    def samples(self) -> list[TorchSample]:
        """All samples that the exported file must match, including the edge-case samples."""
        return self.at_each_size + self.edge_cases.samples

    @property
    def notes(self) -> list[str]:
        """The notes for the report that list the compared samples, and any axes or outputs that were not covered."""
        notes = [f"Compared with PyTorch on {'; '.join(sample.name for sample in self.samples)}."]
        for label, size in _unvaried_axes(self.at_each_size).items():
            notes.append(
                f"Axis {label!r} was checked only at size {size}; use `dim` to give other sizes that PyTorch accepts."
            )
        encoders = [part for part in self.call.module.modules() if isinstance(part, torch.nn.TransformerEncoder)]
        if any(getattr(encoder, "use_nested_tensor", False) for encoder in encoders):
            notes.append(
                "PyTorch ran without the fast path of nn.TransformerEncoder, which gives zeros at padded positions. "
                "The file computes those positions as in training."
            )
        return notes + self.edge_cases.notes


def collect_expected(
    call: Call, interface: Interface, dim: Mapping[str, int | Sequence[int]], settings: Settings
) -> Expected:
    """Run the module in PyTorch, in child processes, and return the samples and axes that an export must match.

    `dim` holds the sizes that the user chose for some axes. A dict at the end of the call's `args` is first tried as
    keyword arguments, as `torch.onnx.export` reads it.
    """
    if by_keywords := call.with_last_dict_as_keywords():
        with contextlib.suppress(UsageError):  # the module may want the dict itself, whatever its keys
            return _collect(by_keywords, interface, dim, settings)
    return _collect(call, interface, dim, settings)


def _collect(call: Call, interface: Interface, dim: Mapping[str, int | Sequence[int]], settings: Settings) -> Expected:
    """Run the module for exactly this `call`, and return the samples and axes that an export must match."""
    example = call.example(_input_names(call, interface))
    shapes = dynamic_shapes.read(_by_position(call, interface.dynamic_shapes), call, example)
    declared = {**interface.dynamic_axes, **shapes.axes}
    runner = TorchRunner(call, example, axes_of(declared, example), interface.output_names, shapes.ranges)
    try:
        samples = child_process.run(partial(runner.collect, _wanted_sizes(dim, runner)), settings.timeout)
    except child_process.StoppedError as error:
        raise ExportError(f"{type(call.module).__name__} {error} in PyTorch itself, before any export.") from None
    check_names(declared, list(example), list(samples[0].outputs))
    logger.info("PyTorch ran %s on %d samples", type(call.module).__name__, len(samples))

    axes = axes_of(declared, samples[0].inputs | samples[0].outputs)
    # A `Dim.AUTO` axis becomes static if PyTorch accepted no other size for it.
    static = shapes.optional & _unvaried_axes(samples).keys()
    axes = {name: _without(labels, static) for name, labels in axes.items()}
    samples = [replace(sample, sizes=_without_keys(sample.sizes, static)) for sample in samples]
    return Expected(call, axes, samples, _collect_edge_cases(runner, samples, settings))


def _input_names(call: Call, interface: Interface) -> Sequence[str]:
    """Return the names to give the model's inputs, or an empty sequence to use the default names.

    The inputs of a traced module are numbered by default. If the user gave no `input_names` and `dynamic_axes` uses the
    module's parameter names, those names are returned.
    """
    scripted_names = call.scripted_names()
    if not interface.input_names and any(name in interface.dynamic_axes for name in scripted_names):
        return scripted_names
    return interface.input_names


def _by_position(call: Call, spec: Any) -> Any:
    """Convert a `dynamic_shapes` dict for a traced module into a list in argument order. Return any other `spec` as is.

    A traced module has no Python signature, so its arguments cannot be looked up by name.
    """
    if isinstance(spec, Mapping) and set(spec) <= set(call.scripted_names()):
        return [spec.get(name) for name in call.scripted_names()]
    return spec


def _wanted_sizes(dim: Mapping[str, int | Sequence[int]], runner: TorchRunner) -> dict[str, list[int]]:
    """Return the user's `dim` argument with a list of sizes per axis, or raise `UsageError` for an unknown axis."""
    labels = example_sizes(runner.example, runner.axes)
    wanted = {}
    for label, sizes in dim.items():
        if label not in labels:
            raise UsageError(f"dim: no input has a dynamic axis {label!r}; {suggest(label, labels)}")
        wanted[label] = [sizes] if isinstance(sizes, int) else list(sizes)
    return wanted


def _collect_edge_cases(runner: TorchRunner, samples: list[TorchSample], settings: Settings) -> edges.Edges:
    """Collect the samples with zeros, and then samples with other values for the outputs that have not yet changed."""
    edge_runner = edges.EdgeRunner(runner, samples[0], has_own_tolerance=given_in(settings) is not None)
    zeros = _in_child(partial(edges.collect, edge_runner), "all-zero inputs", settings)
    collect_more = partial(more_values.collect, edge_runner, [*samples, *zeros.samples])
    more = _in_child(collect_more, "other input values", settings)
    return edges.Edges(zeros.samples + more.samples, zeros.notes + more.notes, more.maybe_frozen)


def _in_child(collect: Callable[[], edges.Edges], what: str, settings: Settings) -> edges.Edges:
    """Call `collect` in a child process. If that process crashes or times out, return only a note that names `what`."""
    try:
        return child_process.run(collect, settings.timeout)
    except child_process.StoppedError as error:
        return edges.Edges(notes=[f"The model was not compared on {what}, because PyTorch {error}."])


def _unvaried_axes(samples: list[TorchSample]) -> dict[str, int]:
    """Return the label and size of each dynamic axis that has the same size in all samples."""
    sizes = samples[0].sizes
    return {label: size for label, size in sizes.items() if all(sample.sizes[label] == size for sample in samples)}


def _without(labels: dict[int, str], static: set[str]) -> dict[int, str]:
    """Return a tensor's axis `labels` without the axes whose label is in `static`."""
    return {axis: label for axis, label in labels.items() if label not in static}


def _without_keys(sizes: dict[str, int], static: set[str]) -> dict[str, int]:
    return {label: size for label, size in sizes.items() if label not in static}
