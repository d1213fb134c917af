"""PyTorch's own answers, at the example's size and at other sizes of each dynamic axis."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ortcheck.errors import UsageError
from ortcheck.torch import culprit
from ortcheck.torch.call import Axes, Call, default_label

AxisSizes = dict[str, int]
"""The size of each dynamic axis, by its label."""
_LARGEST_BATCH = 8  # an axis up to this size is taken for a batch
_MAX_SHRINKING = 0.01
_COMMON_STEPS = (1, 8, 16, 32, 64)  # a model may need a multiple of one of these


@dataclass(frozen=True)
class TorchSample:
    """The inputs at some sizes of the dynamic axes, and what PyTorch makes of them."""

    sizes: AxisSizes
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    edge: str = ""
    """What is unusual about its values, if anything is."""
    margins: dict[str, float] = field(default_factory=dict)
    """For an edge sample, how far each output of a file may be from PyTorch's."""

    @property
    def name(self) -> str:
        """Such as `batch=2, length=31`, or `silence`."""
        sizes = ", ".join(f"{label}={size}" for label, size in self.sizes.items())
        return self.edge or sizes or "the example"


@dataclass
class Reference:
    """Runs the module in PyTorch, to collect the samples that an exported file must match."""

    call: Call
    example: dict[str, Tensor]
    axes: Axes
    output_names: Sequence[str]
    ranges: Mapping[str, range] = field(default_factory=dict)
    """The sizes that the user allows some axes."""
    samples: list[TorchSample] = field(default_factory=list)

    def collect(self, wanted: Mapping[str, Sequence[int]]) -> list[TorchSample]:
        """Every sample, the example first. `wanted` holds the sizes that the user chose for some axes."""
        self.call.module.eval()
        sizes = example_sizes(self.example, self.axes)
        try:
            self.samples = [self._run(sizes, self.example)]
        except UsageError:
            raise
        except Exception as error:
            why = culprit.describe(error, self.call.module)
            raise UsageError(f"the module fails on args in PyTorch itself: {why}; correct that first.") from None

        # First one axis at a time, and then all at once, each at the first other size that it took.
        all_at_once: AxisSizes = {}
        for label, size in sizes.items():
            if label in wanted:
                changes = [self._add_wanted_size(label, other) for other in wanted[label]]
            else:
                choices = [self._allowed(label, candidates) for candidates in _candidate_sizes(size)]
                changes = [self._add_other_size(label, candidates) for candidates in choices]
            for change in changes:
                all_at_once = change | all_at_once
        self._add_first_accepted([all_at_once])
        return self.samples

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the module once."""
        with torch.no_grad():  # on copies, as a module may write to its inputs
            return _copies(self.call.outputs([tensor.clone() for tensor in inputs.values()], self.output_names))

    def _allowed(self, label: str, candidates: list[int]) -> list[int]:
        """For each candidate the next size in the axis's range, unless that is the example's."""
        if label not in self.ranges:
            return candidates
        allowed = self.ranges[label]
        sizes = []
        for candidate in candidates:
            steps = math.ceil((candidate - allowed.start) / allowed.step)
            sizes.append(allowed[min(max(steps, 0), len(allowed) - 1)])
        return [size for size in sizes if size != self.samples[0].sizes[label]]

    def _add_wanted_size(self, label: str, size: int) -> AxisSizes:
        change = self._add_other_size(label, [size])
        if not change:
            raise UsageError(f"dim: PyTorch itself rejects {label}={size}; choose another size.")
        return change

    def _add_other_size(self, label: str, candidates: Sequence[int]) -> AxisSizes:
        """Add a sample in which this axis has the first of these sizes that PyTorch accepts."""
        changes = []
        for labels in self._axes_to_change_with(label):
            for size in candidates:
                changes.append(dict.fromkeys(labels, size))
        return self._add_first_accepted(changes)

    def _axes_to_change_with(self, label: str) -> list[list[str]]:
        """Groups of axes that hold this one, in order of preference.

        Axes of one size may have to agree, as those of ids and their mask do, and PyTorch does not always object when
        they differ. Where the user gave no names to tell by, those in the same position change together.
        """
        sizes = self.samples[0].sizes
        same_size = [other for other in sizes if sizes[other] == sizes[label]]
        unnamed_positions = {}
        for name, labels in self.axes.items():
            for axis in labels:
                unnamed_positions[default_label(name, axis)] = axis
        if label not in unnamed_positions:
            return [[label], same_size]
        same_position = [other for other in same_size if unnamed_positions.get(other) == unnamed_positions[label]]
        return [same_position, same_size]

    def _add_first_accepted(self, changes: Iterable[AxisSizes]) -> AxisSizes:
        """Add a sample for the first change of the example's sizes that works. Returns that change, or an empty one."""
        example = self.samples[0]
        tried = []
        for change in changes:
            sizes = example.sizes | change
            if any(sample.sizes == sizes for sample in self.samples):
                return change
            if sizes in tried:
                continue
            tried.append(sizes)
            try:
                sample = self._run(sizes, self._resized(sizes))
            except Exception:  # a real limit of the model, which the file need not exceed
                continue
            if _is_like(sample, example):
                self.samples.append(sample)
                return change
        return {}

    def _run(self, sizes: AxisSizes, inputs: dict[str, Tensor]) -> TorchSample:
        return TorchSample(sizes, _copies(inputs), self.outputs(inputs))

    def _resized(self, sizes: AxisSizes) -> dict[str, Tensor]:
        """Values come from the example, so that ids and masks stay valid."""
        random = torch.Generator().manual_seed(len(self.samples))
        old_sizes = self.samples[0].sizes
        inputs = {}
        for name, tensor in self.example.items():
            for axis, label in self.axes.get(name, {}).items():
                wrapping_around = torch.arange(sizes[label], device=tensor.device) % old_sizes[label]
                tensor = tensor.index_select(axis, wrapping_around)
            holds_data = tensor.is_floating_point() and name in self.axes and "mask" not in name.lower()
            holds_lengths = "len" in name.lower() and tensor.dim() <= 1 and tensor.numel() > 0
            if holds_data:
                tensor = _varied(tensor, random)
            elif holds_lengths:
                tensor = _rescaled_lengths(tensor, old_sizes, sizes)
            inputs[name] = tensor
        return inputs


def example_sizes(example: dict[str, Tensor], axes: Axes) -> AxisSizes:
    """The size that each dynamic axis has in the example."""
    sizes: AxisSizes = {}
    for name, labels in axes.items():
        for axis, label in labels.items():
            size = example[name].shape[axis]
            if sizes.setdefault(label, size) != size:
                raise UsageError(f"dynamic_axes: {label!r} is both {sizes[label]} and {size} in args; use two names.")
    return sizes


def _candidate_sizes(size: int) -> list[list[int]]:
    """Two other sizes are wanted, each the first of its list that PyTorch accepts.

    Odd sizes lead, because they leave partial windows. The rest suit a model that needs a multiple, a minimum or a
    maximum.
    """
    if size <= _LARGEST_BATCH:
        larger = [size + 2, size * 2, size * 3]
        smallest_other = 1 if size > 1 else 2
        return [larger, [smallest_other, max(size - 1, 2), size * 4]]

    larger = [_made_odd(size * 3 // 2)]
    smaller = [_made_odd(size * 2 // 3)]
    for step in (*_COMMON_STEPS, size // 2, size):
        larger.append(size + step)
        if step < size:
            smaller.append(size - step)
    smaller.append(size * 3)  # for a model that takes nothing smaller
    return [larger, smaller]


def _made_odd(number: int) -> int:
    return number | 1


def _rescaled_lengths(lengths: Tensor, old_sizes: AxisSizes, new_sizes: AxisSizes) -> Tensor:
    """Lengths of sequences follow the axis that they measure, which is the one as long as the longest."""
    for label, old_size in old_sizes.items():
        if old_size == lengths.max():
            return (lengths * new_sizes[label] // old_size).clamp(min=1)
    return lengths


def _varied(tensor: Tensor, random: torch.Generator) -> Tensor:
    """Repeated rows, or an example of zeros, would hide most faults."""
    if tensor.numel() and tensor.min() == tensor.max():
        return tensor + torch.randn(tensor.shape, generator=random).to(tensor)
    order = torch.randperm(tensor.numel(), generator=random)
    shuffled = tensor.flatten()[order].reshape(tensor.shape)
    # Repeated values would be ties, which a sort may break either way. Whole numbers may be labels, and stay.
    shrunk = shuffled * (1 - _MAX_SHRINKING * torch.rand(tensor.shape, generator=random).to(tensor))
    return torch.where(shuffled == shuffled.round(), shuffled, shrunk)


def _is_like(sample: TorchSample, example: TorchSample) -> bool:
    """Whether the module still works at this size: it has the same outputs, and as finite as the example's."""
    if sample.outputs.keys() != example.outputs.keys():
        return False
    return _is_finite(sample) or not _is_finite(example)


def _is_finite(sample: TorchSample) -> bool:
    return all(output.isfinite().all() for output in sample.outputs.values())


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
