"""Finds more input values for a module whose samples are too weak to reveal a wrong export.

The example may be a dummy, such as an image of zeros or a mask of ones, on which a trace takes a shortcut.
The samples may also leave an output empty or unchanged, as random values do to a label, a threshold or a padding mask.
A file that returned a constant there would match PyTorch.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ortcheck.compare.evidence import repeats
from ortcheck.torch import edges, noise, observers
from ortcheck.torch.samples import TorchSample, is_constant, with_noise

Tensors = dict[str, Tensor]

# Another sign or a larger scale crosses most thresholds. The mildest change comes first, as it is the most realistic.
_FACTORS = (-1, 10, -10, 100, -100)
_MIN_SEQUENCE_LENGTH = 4  # a shorter axis is more likely to hold settings, such as the height and width of an image


def collect(runner: edges.EdgeRunner, samples: Sequence[TorchSample]) -> edges.Edges:
    """Run the module on other input values, and return the samples that exercise more than `samples` do."""
    example = runner.example
    floats = edges.data_inputs(example)
    found: list[TorchSample] = []

    def add(name: str, inputs: Tensors, outputs: Tensors) -> None:
        if sample := runner.sample(name, inputs, outputs):
            found.append(sample)

    base, base_name = example.inputs, "the example"
    pixels = [name for name in edges.id_inputs(example) if base[name].dtype == torch.uint8]
    constant = [name for name in (*floats, *pixels) if is_constant(base[name])]
    if constant and (randomized := _randomized(runner, constant)):
        base, base_name = randomized, "random values"
        # A float input with a dynamic axis already has random values in the samples of other sizes.
        at_each_size = [sample for sample in samples if not sample.edge]
        if any(all(is_constant(sample.inputs[name]) for sample in at_each_size) for name in constant):
            found += _ordinary_sample(runner, base_name, base)

    for name, tensor in base.items():
        if _is_constant_sequence(tensor):
            inputs = base | {name: _with_other_second_half(tensor)}
            add(f"the second half of {name} changed", inputs, runner.outputs(inputs))

    for change, inputs in _changed_inputs(base, floats, edges.id_inputs(example)):
        unchanged = _unchanged_outputs([*samples, *found])
        if not unchanged:
            break
        # Other outputs are not compared here, because ONNX Runtime's functions are less exact on large values.
        changed = {}
        for name, value in runner.outputs(inputs).items():
            if name in unchanged and value.numel() and not _repeats(unchanged[name], value):
                changed[name] = value
        if changed and not runner.adds_nan(inputs):
            add(f"{base_name} {change}", inputs, changed)

    unchanged = _unchanged_outputs([*samples, *found])
    via_python = observers.outputs_via_python(runner.runner.outputs, example.inputs) if unchanged else set()
    return edges.Edges(found, maybe_frozen=frozenset(via_python.intersection(unchanged)))


def _ordinary_sample(runner: edges.EdgeRunner, name: str, inputs: Tensors) -> list[TorchSample]:
    """Return a list with one sample for `inputs`, or an empty list if every output depends on the ties of a sort.

    Unlike an edge case, the sample keeps an output in which rounding flips some labels, as the check allows for that.
    """
    outputs = runner.outputs(inputs)
    tied = noise.tied(partial(runner.runner.outputs, inputs), outputs)
    outputs = {key: value for key, value in outputs.items() if key not in tied}
    stable = runner.sample(name, inputs, outputs)
    margins = stable.margins if stable else {}
    return [TorchSample(runner.example.sizes, inputs, outputs, name, margins)] if outputs else []


def _is_constant_sequence(tensor: Tensor) -> bool:
    """Return True for a batch of sequences that holds one value, such as a mask of ones or ids that are all zero."""
    return tensor.dim() >= 2 and tensor.shape[-1] >= _MIN_SEQUENCE_LENGTH and is_constant(tensor)


def _with_other_second_half(tensor: Tensor) -> Tensor:
    """Return a constant `tensor` with the second half of its last axis set to 0, or to 1 if it is 0 already.

    Those values are valid as ids and in masks, and a mask then looks like that of a padded sequence.
    """
    changed = tensor.clone()
    changed[..., tensor.shape[-1] // 2 :] = 0 if tensor.any() else 1
    return changed


def _randomized(runner: edges.EdgeRunner, names: Sequence[str]) -> Tensors | None:
    """Return the example's inputs with random values in the named ones, or None if the module rejects those."""
    best, most_outputs = None, 0
    for is_signed in (True, False):
        random = torch.Generator().manual_seed(0)
        inputs = dict(runner.example.inputs)
        for name in names:
            tensor = inputs[name]
            if tensor.is_floating_point():
                inputs[name] = with_noise(tensor, random, is_signed=is_signed)
            else:
                inputs[name] = torch.randint(256, tensor.shape, generator=random).to(tensor)
        count = len(runner.outputs(inputs))
        if count == len(runner.example.outputs):
            return inputs
        if count > most_outputs:
            best, most_outputs = inputs, count
    return best


def _changed_inputs(inputs: Tensors, floats: Sequence[str], ids: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
    """Yield copies of `inputs` in which the named `floats` are scaled or the `ids` padded, each with a description."""
    if floats:
        for factor in _FACTORS:
            yield f"times {factor}", inputs | {name: inputs[name] * factor for name in floats}
    if ids:
        yield "padded with zeros", inputs | {name: edges.zero_second_half(inputs[name]) for name in ids}


def _unchanged_outputs(samples: Sequence[TorchSample]) -> Tensors:
    """Return the outputs that are empty on every sample or the same on several, each with its value.

    An integer or boolean output counts after one sample too, since it may be a mask or a count that the trace froze.
    """
    unchanged = {}
    for name, example_value in samples[0].outputs.items():
        values = [sample.outputs[name] for sample in samples if name in sample.outputs]
        filled = [value for value in values if value.numel()]
        needed = 2 if example_value.is_floating_point() else 1
        if not filled:
            unchanged[name] = example_value
        elif len(filled) >= needed and all(_repeats(filled[0], value) for value in filled[1:]):
            unchanged[name] = filled[0]
    return unchanged


def _repeats(one: Tensor, other: Tensor) -> bool:
    return repeats(one.cpu().double().numpy(), other.cpu().double().numpy())
