"""PyTorch's answers on silence, where a lost epsilon or a frozen branch shows and random values do not."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ortcheck.compare.metrics.difference import VISIBLE
from ortcheck.torch import noise
from ortcheck.torch.reference import Reference, TorchSample

_MAX_ELEMENTS_OF_SETTING = 4
_LOOSE = 0.1  # a margin of this share of the peak leaves little of the comparison


def _half_silent(tensor: Tensor) -> Tensor:
    """Like a recording that was padded: the second half of the longest axis is zero."""
    length = max(tensor.shape)
    axis = tensor.shape.index(length)
    return tensor.index_fill(axis, torch.arange(length // 2, length, device=tensor.device), 0)


# Not faint or huge values: there the runtime's approximations differ from PyTorch's, which no exporter can help.
_EDGES: dict[str, Callable[[Tensor], Tensor]] = {"silence": torch.zeros_like, "half silence": _half_silent}


@dataclass
class Edges:
    """The edge samples on which PyTorch has an answer, and what the user should know of the others."""

    samples: list[TorchSample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def collect(reference: Reference, example: TorchSample, *, has_own_tolerance: bool) -> Edges:
    """Run the module on the example with its data made silent in each way."""
    reference.call.module.eval()
    edges = Edges()
    data = _data_inputs(example)
    for edge, change in _EDGES.items():
        inputs = example.inputs | {name: change(example.inputs[name]) for name in data}
        if all(torch.equal(inputs[name], example.inputs[name]) for name in data):
            continue
        outputs = _answers(reference, inputs, example)
        margins = noise.margins(partial(reference.outputs, inputs), outputs) if outputs else {}
        untested = [name for name in example.outputs if name not in margins]
        if untested:
            edges.notes.append(f"On {edge}, PyTorch has no finite and stable {_listed(untested)} to compare with.")
        loose = [name for name in margins if margins[name] > _LOOSE * _peak_of(name, outputs, example)]
        if loose:
            edges.notes.append(f"On {edge}, rounding decides PyTorch's {_listed(loose)}, so the comparison is loose.")
        if not has_own_tolerance:  # outputs that are all but zero give no scale to measure by
            margins = {name: max(margins[name], VISIBLE * _peak_of(name, outputs, example)) for name in margins}
        if margins:
            edges.samples.append(
                TorchSample(example.sizes, inputs, {name: outputs[name] for name in margins}, edge, margins)
            )
    return edges


def _data_inputs(example: TorchSample) -> list[str]:
    """The floats that are neither masks nor lengths, nor settings such as a temperature beside larger inputs."""
    floats = {}
    for name, tensor in example.inputs.items():
        is_structure = "mask" in name.lower() or ("len" in name.lower() and tensor.dim() <= 1)
        if tensor.is_floating_point() and tensor.dim() and not is_structure:
            floats[name] = tensor
    large = [name for name, tensor in floats.items() if tensor.numel() > _MAX_ELEMENTS_OF_SETTING]
    return large or list(floats)


def _answers(reference: Reference, inputs: dict[str, Tensor], example: TorchSample) -> dict[str, Tensor]:
    """The outputs that are as finite as the example's."""
    try:
        outputs = reference.outputs(inputs)
    except Exception:  # a real limit of the model, which the file need not exceed
        return {}
    if outputs.keys() != example.outputs.keys():
        return {}
    return {
        name: output
        for name, output in outputs.items()
        if output.isfinite().all() or not example.outputs[name].isfinite().all()
    }


def _peak_of(name: str, outputs: dict[str, Tensor], example: TorchSample) -> float:
    """Zero for labels, which must be equal."""
    if not outputs[name].is_floating_point():
        return 0
    return max(noise.peak(outputs[name]), noise.peak(example.outputs[name]))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))
