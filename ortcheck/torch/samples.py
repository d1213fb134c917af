"""Runs the module in PyTorch to get the expected outputs, at the example's size and at other sizes.

An export can turn a dynamic size into a constant without any error, and then works only at the example's size. So each
dynamic axis is also tried at two other sizes, with input values that are derived from the example.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ortcheck.errors import UsageError
from ortcheck.torch import source_location
from ortcheck.torch.call import Axes, Call, default_label

AxisSizes = dict[str, int]
"""The size of each dynamic axis, by its label."""
_MAX_BATCH_SIZE = 8  # an axis up to this size is treated as a batch axis, and a longer one as a length
_MAX_SHRINKING = 0.01  # reducing floats by up to 1% separates repeated values, and keeps them close to the example's
_COMMON_STEPS = (1, 8, 16, 32, 64)  # a model may need a size that is a multiple of one of these


@dataclass(frozen=True)
class TorchSample:
    """One set of inputs, with the sizes of its dynamic axes and the outputs that PyTorch computes for it."""

    sizes: AxisSizes
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    edge: str = ""
    """The name of the edge case that the inputs test, such as "silence". Empty for an ordinary sample."""
    margins: dict[str, float] = field(default_factory=dict)
    """The absolute error that is allowed for each output of the exported file. Only edge-case samples have any."""

    @property
    def name(self) -> str:
        """The sample's name in reports, such as `batch=2, length=31` or `silence`."""
        sizes = ", ".join(f"{label}={size}" for label, size in self.sizes.items())
        return self.edge or sizes or "the example"


@dataclass
class TorchRunner:
    """A runner that calls the module in PyTorch to collect the samples that an exported file must match."""

    call: Call
    example: dict[str, Tensor]
    axes: Axes
    output_names: Sequence[str]
    ranges: Mapping[str, range] = field(default_factory=dict)
    """The allowed sizes of each axis that has a range in `dynamic_shapes`, by label."""
    samples: list[TorchSample] = field(default_factory=list)

    def collect(self, wanted: Mapping[str, Sequence[int]]) -> list[TorchSample]:
        """Run the module on the example and at other sizes of each dynamic axis, and return all the samples.

        The example comes first. `wanted` holds the sizes that the user chose for some axes; other axes get sizes
        automatically. Raises `UsageError` if PyTorch fails on the example or rejects a size in `wanted`.
        """
        self.call.module.eval()
        sizes = example_sizes(self.example, self.axes)
        try:
            self.samples = [self._run(sizes, self.example)]
        except UsageError:
            raise
        except Exception as error:
            why = source_location.describe(error, self.call.module)
            raise UsageError(f"the module fails on args in PyTorch itself: {why}; correct that first.") from None

        # Change one axis at a time, and then all axes together, each to the first other size that PyTorch accepted.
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
        """Run the module once on `inputs` without gradients, and return copies of its outputs by name."""
        with torch.no_grad():  # on copies, as a module may write to its inputs
            return _copies(self.call.outputs([tensor.clone() for tensor in inputs.values()], self.output_names))

    def _allowed(self, label: str, candidates: list[int]) -> list[int]:
        """Round each candidate size up to the next size in the axis's allowed range, and drop the example's own size.

        A candidate above the range becomes the largest allowed size. An axis without a range keeps all candidates.
        """
        if label not in self.ranges:
            return candidates
        allowed = self.ranges[label]
        sizes = []
        for candidate in candidates:
            steps = math.ceil((candidate - allowed.start) / allowed.step)
            sizes.append(allowed[min(max(steps, 0), len(allowed) - 1)])
        return [size for size in sizes if size != self.samples[0].sizes[label]]

    def _add_wanted_size(self, label: str, size: int) -> AxisSizes:
        """Add a sample with axis `label` at a size that the user chose, and return the axis sizes that were changed.

        Raises `UsageError` if PyTorch rejects the size.
        """
        change = self._add_other_size(label, [size])
        if not change:
            raise UsageError(f"dim: PyTorch itself rejects {label}={size}; choose another size.")
        return change

    def _add_other_size(self, label: str, candidates: Sequence[int]) -> AxisSizes:
        """Add a sample in which axis `label` has the first of the `candidates` sizes that PyTorch accepts.

        Returns the new size of each axis that was changed, or an empty dict if PyTorch accepts no candidate.
        """
        changes = []
        for labels in self._axes_to_change_with(label):
            for size in candidates:
                changes.append(dict.fromkeys(labels, size))
        return self._add_first_accepted(changes)

    def _axes_to_change_with(self, label: str) -> list[list[str]]:
        """Return the groups of axes to try resizing together with axis `label`, in order of preference.

        Each group includes `label`. Axes of equal size may have to stay equal, as those of token ids and their mask do,
        and PyTorch does not always raise when they differ. So an axis that the user labeled is first resized alone, but
        an unlabeled axis is first resized with the unlabeled axes of the same size and index. The fallback is all axes
        of the same size.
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
        """Try each change of the example's axis sizes in turn, and add a sample for the first that PyTorch accepts.

        Returns the accepted change, or an empty dict if there is none. No sample is added twice.
        """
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
                sample = self._run(sizes, self._resized(sizes, is_signed=True))
                if not _has_usable_outputs(sample, example):
                    sample = self._run(sizes, self._resized(sizes, is_signed=False))
            except Exception:  # PyTorch rejects this size, so the exported file need not support it
                continue
            if _has_usable_outputs(sample, example):
                self.samples.append(sample)
                return change
        return {}

    def _run(self, sizes: AxisSizes, inputs: dict[str, Tensor]) -> TorchSample:
        return TorchSample(sizes, _copies(inputs), self.outputs(inputs))

    def _resized(self, sizes: AxisSizes, *, is_signed: bool) -> dict[str, Tensor]:
        """Build inputs whose dynamic axes have the given `sizes`, by repeating or truncating the example's values.

        Reusing the example's values keeps token ids and masks valid. Float data is then shuffled, and an input that
        holds sequence lengths is scaled with its axis. `is_signed` is passed to `with_noise` for constant data.
        """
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
                tensor = _varied(tensor, random, is_signed=is_signed)
            elif holds_lengths:
                tensor = _rescaled_lengths(tensor, old_sizes, sizes)
            inputs[name] = tensor
        return inputs


def example_sizes(example: dict[str, Tensor], axes: Axes) -> AxisSizes:
    """Return the size of each dynamic axis in the example, or raise `UsageError` if one label has two sizes."""
    sizes: AxisSizes = {}
    for name, labels in axes.items():
        for axis, label in labels.items():
            size = example[name].shape[axis]
            if sizes.setdefault(label, size) != size:
                raise UsageError(
                    f"dynamic_axes: axis {label!r} has both size {sizes[label]} and size {size} in args; "
                    "give the two axes different names."
                )
    return sizes


def _candidate_sizes(size: int) -> list[list[int]]:
    """Return two lists of other sizes to try for an axis that has `size` in the example.

    The caller tests the first size of each list that PyTorch accepts. For a length, odd sizes come first, because they
    leave a partial last window in pooling and strided convolutions. The later sizes suit a model that needs a multiple
    of some number, or has a minimum or maximum size.
    """
    if size <= _MAX_BATCH_SIZE:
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
    """Scale a tensor of sequence lengths in proportion to the dynamic axis that those lengths refer to.

    That axis is the one whose old size equals the largest length. If there is none, the lengths are unchanged.
    """
    for label, old_size in old_sizes.items():
        if old_size == lengths.max():
            return (lengths * new_sizes[label] // old_size).clamp(min=1)
    return lengths


def is_constant(tensor: Tensor) -> bool:
    """Return True if the tensor has elements, and they are all equal."""
    return tensor.numel() > 0 and bool(tensor.min() == tensor.max())


def with_noise(tensor: Tensor, random: torch.Generator, *, is_signed: bool) -> Tensor:
    """Return `tensor` plus normal noise or, for a module that takes a logarithm or a root, its absolute value."""
    noise = torch.randn(tensor.shape, generator=random).to(tensor)
    return tensor + (noise if is_signed else noise.abs())


def _varied(tensor: Tensor, random: torch.Generator, *, is_signed: bool) -> Tensor:
    """Return `tensor` with its values shuffled and slightly changed, or with random noise added if it is constant.

    Repeated rows, or an example that is all zeros, would hide most faults.
    """
    if is_constant(tensor):
        return with_noise(tensor, random, is_signed=is_signed)
    order = torch.randperm(tensor.numel(), generator=random)
    shuffled = tensor.flatten()[order].reshape(tensor.shape)
    # Repeated values would be ties, which a sort may break either way. Whole numbers may be labels, so they are kept.
    shrunk = shuffled * (1 - _MAX_SHRINKING * torch.rand(tensor.shape, generator=random).to(tensor))
    return torch.where(shuffled == shuffled.round(), shuffled, shrunk)


def _has_usable_outputs(sample: TorchSample, example: TorchSample) -> bool:
    """Return True if `sample` has the same output names as `example`, and no NaN or infinity unless `example` does."""
    if sample.outputs.keys() != example.outputs.keys():
        return False
    return _is_finite(sample) or not _is_finite(example)


def _is_finite(sample: TorchSample) -> bool:
    return all(output.isfinite().all() for output in sample.outputs.values())


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
