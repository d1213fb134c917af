"""Finds more input values for a module whose samples are too weak to reveal a wrong export.

The samples may leave an output empty or unchanged, as random values do to a label, a threshold or a padding mask.
A file that returned a constant there would match PyTorch.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ortcheck.compare.evidence import repeats
from ortcheck.torch import edges
from ortcheck.torch.samples import TorchSample

Tensors = dict[str, Tensor]

# Another sign or a larger scale crosses most thresholds. The mildest change comes first, as it is the most realistic.
_FACTORS = (-1, 10, -10, 100, -100)


def collect(runner: edges.EdgeRunner, samples: Sequence[TorchSample]) -> edges.Edges:
    """Run the module on other input values, and return the samples that exercise more than `samples` do."""
    example = runner.example
    floats = edges.data_inputs(example)
    found = edges.Edges()

    base, base_name = example.inputs, "the example"
    if floats and all(base[name].unique().numel() == 1 for name in floats):
        base, base_name = _with_noise(base, floats), "random values"
        # Samples of other sizes already have random values.
        is_static = all(sample.sizes == example.sizes for sample in samples)
        if is_static and (sample := runner.sample(base_name, base, runner.outputs(base))):
            found.samples.append(sample)

    for change, inputs in _changed_inputs(base, floats, edges.id_inputs(example)):
        unchanged = _unchanged_outputs([*samples, *found.samples])
        if not unchanged:
            break
        # Other outputs are not compared here, because ONNX Runtime's functions are less exact on large values.
        changed = {}
        for name, value in runner.outputs(inputs).items():
            if name in unchanged and value.numel() and not _repeats(unchanged[name], value):
                changed[name] = value
        if sample := runner.sample(f"{base_name} {change}", inputs, changed):
            found.samples.append(sample)
    return found


def _with_noise(inputs: Tensors, floats: Sequence[str]) -> Tensors:
    """Return `inputs` with standard normal noise added to the named float tensors."""
    random = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(inputs[name].shape, generator=random).to(inputs[name]) for name in floats}
    return inputs | {name: inputs[name] + noise[name] for name in floats}


def _changed_inputs(inputs: Tensors, floats: Sequence[str], ids: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
    """Yield copies of `inputs` in which the named `floats` are scaled or the `ids` padded, each with a description."""
    if floats:
        for factor in _FACTORS:
            yield f"times {factor}", inputs | {name: inputs[name] * factor for name in floats}
    if ids:
        yield "padded with zeros", inputs | {name: edges.zero_second_half(inputs[name]) for name in ids}


def _unchanged_outputs(samples: Sequence[TorchSample]) -> Tensors:
    """Return the outputs that are empty on every sample or the same on several, each with its value."""
    unchanged = {}
    for name, example_value in samples[0].outputs.items():
        values = [sample.outputs[name] for sample in samples if name in sample.outputs]
        filled = [value for value in values if value.numel()]
        if not filled:
            unchanged[name] = example_value
        elif len(filled) > 1 and all(_repeats(filled[0], value) for value in filled[1:]):
            unchanged[name] = filled[0]
    return unchanged


def _repeats(one: Tensor, other: Tensor) -> bool:
    return repeats(one.cpu().double().numpy(), other.cpu().double().numpy())
