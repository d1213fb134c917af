"""Computes the PyTorch outputs for edge-case samples, in which the float inputs are all zero or half zero.

The samples are named "silence" and "half silence". They reveal export faults that random values do not, such as a
dropped epsilon or a data-dependent branch of which the trace recorded only one side.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.torch import noise, observers
from ortcheck.torch.samples import TorchRunner, TorchSample

_MAX_ELEMENTS_OF_SETTING = 4  # an input this small is treated as a setting, such as a temperature, not as data
_LOOSE_MARGIN = 0.1  # allowing an error of over 10% of the largest value makes a comparison weak enough for a note


def zero_second_half(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` with the second half of its longest axis set to zero, like a padded recording."""
    length = max(tensor.shape)
    axis = tensor.shape.index(length)
    return tensor.index_fill(axis, torch.arange(length // 2, length, device=tensor.device), 0)


# Very small and very large values are no edge cases. On those, ONNX Runtime's approximations of functions differ
# from PyTorch's, which no exporter can change.
_EDGES: dict[str, Callable[[Tensor], Tensor]] = {"silence": torch.zeros_like, "half silence": zero_second_half}


@dataclass
class Edges:
    """The edge-case samples to compare on, and notes on the outputs that can be compared only loosely or not at all."""

    samples: list[TorchSample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    maybe_frozen: frozenset[str] = frozenset()
    """The outputs that no sample changes, and that depend on the inputs through a Python value."""


@dataclass(frozen=True)
class EdgeRunner:
    """A runner that turns unusual values for the example's inputs into samples, each with the error that it allows."""

    runner: TorchRunner
    example: TorchSample
    has_own_tolerance: bool
    """Whether the user gave `atol` or `rtol`."""

    def outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the module on `inputs`, and return the outputs that can be compared with an exported file's.

        An output with a NaN or infinity is left out, unless the example's output has one too. So are integer and
        boolean outputs after a NaN inside the module, as runtimes rank a NaN differently. The result is empty if
        PyTorch raises an exception or returns other output names than for the example.
        """
        self.runner.call.module.eval()
        try:
            outputs = self.runner.outputs(inputs)
        except Exception:  # PyTorch rejects these inputs, so the exported file need not support them
            return {}
        if outputs.keys() != self.example.outputs.keys():
            return {}
        floats = {name: output for name, output in outputs.items() if output.is_floating_point()}
        if len(floats) < len(outputs) and self.adds_nan(inputs):
            outputs = floats
        return {
            name: output
            for name, output in outputs.items()
            if output.isfinite().all() or not self.example.outputs[name].isfinite().all()
        }

    def adds_nan(self, inputs: dict[str, Tensor]) -> bool:
        """Return True if some operation of the module gives a NaN on `inputs`, and none does on the example."""
        return observers.gives_nan(partial(self.runner.outputs, inputs)) and not self._example_gives_nan

    @cached_property
    def _example_gives_nan(self) -> bool:
        return observers.gives_nan(partial(self.runner.outputs, self.example.inputs))

    def sample(self, name: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> TorchSample | None:
        """Return a sample with those `outputs` that rounding does not change completely, or None if there are none.

        Each output gets an allowed error from its measured rounding noise. Unless the user gave a tolerance, that is at
        least the default fraction of the output's largest value.
        """
        margins = noise.margins(partial(self.runner.outputs, inputs), outputs) if outputs else {}
        if not margins:
            return None
        if not self.has_own_tolerance:
            # The scale includes the example's output, as a tolerance relative to almost zero would be too strict.
            margins = {key: max(margins[key], VISIBLE * _output_scale(key, outputs, self.example)) for key in margins}
        return TorchSample(self.example.sizes, inputs, {key: outputs[key] for key in margins}, name, margins)


def collect(runner: EdgeRunner) -> Edges:
    """Run the module with the example's float data set to zero, fully and by half, and return samples and notes.

    An output that is not finite, or that rounding changes completely, is left out with a note.
    """
    example = runner.example
    edges = Edges()
    data = data_inputs(example)
    for edge, change in _EDGES.items():
        inputs = example.inputs | {name: change(example.inputs[name]) for name in data}
        if all(torch.equal(inputs[name], example.inputs[name]) for name in data):
            continue
        outputs = runner.outputs(inputs)
        sample = runner.sample(edge, inputs, outputs)
        margins = sample.margins if sample else {}
        on_sample = f"On {edge} (a sample with zeros in the float inputs)"
        untested = [name for name in example.outputs if name not in margins]
        if untested:
            edges.notes.append(
                f"{on_sample}, PyTorch gives no finite and stable result for {_listed(untested)}, "
                "so that comparison was skipped."
            )
        loose = [name for name in margins if margins[name] > _LOOSE_MARGIN * _output_scale(name, outputs, example)]
        if loose:
            edges.notes.append(
                f"{on_sample}, PyTorch's result for {_listed(loose)} depends strongly on rounding, "
                "so the comparison is loose."
            )
        if sample:
            edges.samples.append(sample)
    return edges


def data_inputs(example: TorchSample) -> list[str]:
    """Return the names of the float inputs that hold data, as opposed to masks, lengths or scalars.

    An input of a few elements is treated as a setting and left out too, unless there is no larger float input.
    """
    floats = {name: tensor for name, tensor in _content(example).items() if tensor.is_floating_point()}
    large = [name for name, tensor in floats.items() if tensor.numel() > _MAX_ELEMENTS_OF_SETTING]
    return large or list(floats)


def id_inputs(example: TorchSample) -> list[str]:
    """Return the names of the integer inputs that hold data such as token ids, and not masks, lengths or settings."""
    return [
        name
        for name, tensor in _content(example).items()
        if not tensor.is_floating_point() and tensor.dtype != torch.bool and tensor.numel() > _MAX_ELEMENTS_OF_SETTING
    ]


def _content(example: TorchSample) -> dict[str, Tensor]:
    """Return the example's inputs without the masks, lengths and scalars."""
    content = {}
    for name, tensor in example.inputs.items():
        is_structure = "mask" in name.lower() or ("len" in name.lower() and tensor.dim() <= 1)
        if tensor.dim() and not is_structure:
            content[name] = tensor
    return content


def _output_scale(name: str, outputs: dict[str, Tensor], example: TorchSample) -> float:
    """Return the largest absolute value of output `name`, over both `outputs` and the example's outputs.

    Returns 0 for an output that is not floating point, because such an output must match exactly.
    """
    if not outputs[name].is_floating_point():
        return 0
    return max(noise.max_abs(outputs[name]), noise.max_abs(example.outputs[name]))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
