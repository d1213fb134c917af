"""PyTorch's own answers, at the example's size and at other sizes of each dynamic axis."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ortcheck.errors import UsageError
from ortcheck.torch import culprit
from ortcheck.torch.call import Axes, Call, default_label

Sizes = dict[str, int]
_SMALL = 8  # up to here an axis is taken for a batch


@dataclass(frozen=True)
class Sample:
    sizes: Sizes
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]

    @property
    def name(self) -> str:
        return ", ".join(f"{label}={size}" for label, size in self.sizes.items()) or "the example"


@dataclass
class Reference:
    call: Call
    example: dict[str, Tensor]
    axes: Axes
    output_names: Sequence[str]
    samples: list[Sample] = field(default_factory=list)

    def collect(self, wanted: Mapping[str, Sequence[int]]) -> list[Sample]:
        """The example comes first. `wanted` holds the sizes that the user chose for some axes."""
        self.call.module.eval()
        sizes = example_sizes(self.example, self.axes)
        try:
            self.samples = [self._run(sizes, self.example)]
        except UsageError:
            raise
        except Exception as error:
            why = culprit.describe(error, self.call.module)
            raise UsageError(f"the module fails on args in PyTorch itself: {why}; correct that first.") from None
        together: Sizes = {}
        for label, size in sizes.items():
            ladders = [[other] for other in wanted[label]] if label in wanted else _ladders(size)
            for ladder in ladders:
                changes = [dict.fromkeys(labels, other) for labels in self._groups(label) for other in ladder]
                change = self._first_accepted(changes)
                if label in wanted and not change:
                    raise UsageError(f"dim: PyTorch itself rejects {label}={ladder[0]}; choose another size.")
                together = change | together
        self._first_accepted([together])
        return self.samples

    def _groups(self, label: str) -> list[list[str]]:
        """Which axes to change with this one, in order of preference.

        Axes of one size may have to agree, as those of ids and their mask do, and PyTorch does not always object when
        they differ. Where the user gave no names to tell by, those in the same position change together.
        """
        sizes = self.samples[0].sizes
        twins = [other for other in sizes if sizes[other] == sizes[label]]
        unnamed = {default_label(name, axis): axis for name, labels in self.axes.items() for axis in labels}
        aligned = [other for other in twins if label in unnamed and unnamed.get(other) == unnamed[label]]
        return [aligned or [label], twins]

    def _first_accepted(self, changes: Iterable[Sizes]) -> Sizes:
        example, rejected = self.samples[0], []
        for change in changes:
            sizes = example.sizes | change
            if any(sample.sizes == sizes for sample in self.samples):
                return change
            if sizes in rejected:
                continue
            rejected.append(sizes)
            try:
                sample = self._run(sizes, self._resized(sizes))
            except Exception:  # a real limit of the model, which the file need not exceed
                continue
            if sample.outputs.keys() == example.outputs.keys() and (_is_finite(sample) or not _is_finite(example)):
                self.samples.append(sample)
                return change
        return {}

    def _run(self, sizes: Sizes, inputs: dict[str, Tensor]) -> Sample:
        with torch.no_grad():  # on copies, as a module may write to its inputs
            outputs = self.call.outputs([tensor.clone() for tensor in inputs.values()], self.output_names)
            return Sample(sizes, _copies(inputs), _copies(outputs))

    def _resized(self, sizes: Sizes) -> dict[str, Tensor]:
        """Values come from the example, so that ids and masks stay valid."""
        random, old = torch.Generator().manual_seed(len(self.samples)), self.samples[0].sizes
        inputs = {}
        for name, tensor in self.example.items():
            for axis, label in self.axes.get(name, {}).items():
                tensor = tensor.index_select(axis, torch.arange(sizes[label], device=tensor.device) % old[label])
            if tensor.is_floating_point() and name in self.axes and "mask" not in name.lower():
                tensor = _varied(tensor, random)
            elif "len" in name.lower() and tensor.dim() <= 1 and tensor.numel():
                measured = next((label for label in old if old[label] == tensor.max()), None)
                tensor = (tensor * sizes[measured] // old[measured]).clamp(min=1) if measured else tensor
            inputs[name] = tensor
        return inputs


def example_sizes(example: dict[str, Tensor], axes: Axes) -> Sizes:
    sizes: Sizes = {}
    for name, labels in axes.items():
        for axis, label in labels.items():
            size = example[name].shape[axis]
            if sizes.setdefault(label, size) != size:
                raise UsageError(f"dynamic_axes: {label!r} is both {sizes[label]} and {size} in args; use two names.")
    return sizes


def _ladders(size: int) -> list[list[int]]:
    """Two other sizes are wanted, each the first of its list that PyTorch accepts.

    Odd sizes lead, because they leave partial windows. The rest suit a model that needs a multiple, a minimum or a
    maximum.
    """
    if size <= _SMALL:
        return [[size + 2, size * 2, size * 3], [1 if size > 1 else 2, max(size - 1, 2), size * 4]]
    steps = (1, 8, 16, 32, 64, size // 2, size)
    larger = [size * 3 // 2 | 1, *(size + step for step in steps)]
    smaller = [size * 2 // 3 | 1, *(size - step for step in steps if step < size), size * 3]
    return [larger, smaller]


def _varied(tensor: Tensor, random: torch.Generator) -> Tensor:
    """Repeated rows, or an example of zeros, would hide most faults."""
    if tensor.numel() and tensor.min() == tensor.max():
        return tensor + torch.randn(tensor.shape, generator=random).to(tensor)
    return tensor.flatten()[torch.randperm(tensor.numel(), generator=random)].reshape(tensor.shape)


def _is_finite(sample: Sample) -> bool:
    return all(output.isfinite().all() for output in sample.outputs.values())


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}
