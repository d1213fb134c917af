"""Computes the PyTorch outputs for edge-case samples, in which the float inputs are all zero or half zero.

The samples are named "silence" and "half silence". They reveal export faults that random values do not, such as a
dropped epsilon or a data-dependent branch of which the trace recorded only one side.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.torch import noise
from ortcheck.torch.samples import TorchRunner, TorchSample

_MAX_ELEMENTS_OF_SETTING = 4  # a float input this small is treated as a setting, such as a temperature, not as data
_LOOSE_MARGIN = 0.1  # allowing an error of over 10% of the largest value makes a comparison weak enough for a note


def _zero_second_half(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` with the second half of its longest axis set to zero, like a padded recording."""
    length = max(tensor.shape)
    axis = tensor.shape.index(length)
    return tensor.index_fill(axis, torch.arange(length // 2, length, device=tensor.device), 0)


# Very small and very large values are not tested. On those, ONNX Runtime's approximations of functions differ from
# PyTorch's, which no exporter can change.
_EDGES: dict[str, Callable[[Tensor], Tensor]] = {"silence": torch.zeros_like, "half silence": _zero_second_half}


@dataclass
class Edges:
    """The edge-case samples to compare on, and notes on the outputs that can be compared only loosely or not at all."""

    samples: list[TorchSample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def collect(runner: TorchRunner, example: TorchSample, *, has_own_tolerance: bool) -> Edges:
    """Run the module with the example's float data set to zero, fully and by half, and return samples and notes.

    Each output gets an allowed error from its measured rounding noise. An output that is not finite, or that rounding
    changes completely, is left out with a note. `has_own_tolerance` says that the user gave `atol` or `rtol`; otherwise
    the allowed error is at least the default fraction of the output's largest value.
    """
    runner.call.module.eval()
    edges = Edges()
    data = _data_inputs(example)
    for edge, change in _EDGES.items():
        inputs = example.inputs | {name: change(example.inputs[name]) for name in data}
        if all(torch.equal(inputs[name], example.inputs[name]) for name in data):
            continue
        outputs = _usable_outputs(runner, inputs, example)
        margins = noise.margins(partial(runner.outputs, inputs), outputs) if outputs else {}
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
        if not has_own_tolerance:
            # The scale includes the example's output, as a tolerance relative to almost zero would be too strict.
            margins = {name: max(margins[name], VISIBLE * _output_scale(name, outputs, example)) for name in margins}
        if margins:
            comparable = {name: outputs[name] for name in margins}
            edges.samples.append(TorchSample(example.sizes, inputs, comparable, edge, margins))
    return edges


def _data_inputs(example: TorchSample) -> list[str]:
    """Return the names of the float inputs that hold data, as opposed to masks, lengths or scalars.

    An input of a few elements is treated as a setting and left out too, unless there is no larger float input.
    """
    floats = {}
    for name, tensor in example.inputs.items():
        is_structure = "mask" in name.lower() or ("len" in name.lower() and tensor.dim() <= 1)
        if tensor.is_floating_point() and tensor.dim() and not is_structure:
            floats[name] = tensor
    large = [name for name, tensor in floats.items() if tensor.numel() > _MAX_ELEMENTS_OF_SETTING]
    return large or list(floats)


def _usable_outputs(runner: TorchRunner, inputs: dict[str, Tensor], example: TorchSample) -> dict[str, Tensor]:
    """Run the module on `inputs`, and return the outputs that can be compared with an exported file's.

    An output with a NaN or infinity is left out, unless the example's output has one too. The result is empty if
    PyTorch raises an exception or returns other output names than for the example.
    """
    try:
        outputs = runner.outputs(inputs)
    except Exception:  # PyTorch rejects these inputs, so the exported file need not support them
        return {}
    if outputs.keys() != example.outputs.keys():
        return {}
    return {
        name: output
        for name, output in outputs.items()
        if output.isfinite().all() or not example.outputs[name].isfinite().all()
    }


def _output_scale(name: str, outputs: dict[str, Tensor], example: TorchSample) -> float:
    """Return the largest absolute value of output `name`, over both `outputs` and the example's outputs.

    Returns 0 for an output that is not floating point, because such an output must match exactly.
    """
    if not outputs[name].is_floating_point():
        return 0
    return max(noise.max_abs(outputs[name]), noise.max_abs(example.outputs[name]))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
