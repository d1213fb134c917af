"""Chooses how much of a model to run on a target. Emulation is over a hundred times slower than the host."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from ortcheck.checks.task import Task
from ortcheck.compare.rounding import precision
from ortcheck.graph import walk
from ortcheck.graph.model import Model
from ortcheck.isolate.distinct_blocks import DistinctBlocks, with_real_inputs
from ortcheck.results import Origin
from ortcheck.runtime.targets import ARM64, WEB, Machine
from ortcheck.runtime.trial import Sample
from ortcheck.variants.session import QUANTIZED_OPERATORS

_MAX_CHEAP_ELEMENTS = 2_000_000  # of all samples together, for a model with small weights to get them all
_GENERATED_SAMPLES = 2
_CONTEXT = 2  # two nodes count as copies if they, and their neighbours up to this distance, are alike
_MAX_SHARE_KEPT = 0.8  # if more of the nodes are distinct, cutting the model saves too little


def samples_for(task: Task, machine: Machine) -> list[Sample]:
    """Return the samples to run on a target: all of them if that is cheap.

    Otherwise they are the user's samples, one for each requested size, and one or two small generated ones.
    """
    is_slow = machine.emulated_cpu or machine.name == WEB
    if not is_slow or _is_cheap(task):
        return task.samples
    chosen = [sample for sample in task.usual_samples if sample.origin is Origin.GIVEN]
    generated = sorted((sample for sample in task.usual_samples if sample not in chosen), key=_elements)
    if len(generated) > _GENERATED_SAMPLES and _elements(generated[0]) < _elements(generated[1]):
        generated.append(generated.pop(0))  # the very smallest may be a single token, which tests little
    is_slowest = machine.name == ARM64 and precision.has_halves(task.model)  # qemu's float16 is five times slower again
    chosen += generated[: 1 if is_slowest else _GENERATED_SAMPLES]
    for size in task.sampling.named_sizes:
        if not any(map(size.is_in, chosen)):
            chosen += list(filter(size.is_in, generated))[:1]
    return chosen


def _is_cheap(task: Task) -> bool:
    return not task.sampling.is_costly and sum(map(_elements, task.samples)) <= _MAX_CHEAP_ELEMENTS


def _elements(sample: Sample) -> int:
    return sum(value.size for value in sample.values.values() if isinstance(value, np.ndarray))


def distinct_blocks(task: Task, machine: Machine, samples: Sequence[Sample]) -> DistinctBlocks | None:
    """Cut one copy of each repeated block out of the model, with its real inputs on the host for each sample.

    Return None if the model is cheap to run whole, has too little repetition, or must be run whole.
    """
    model = task.model
    if not machine.emulated_cpu or _is_cheap(task) or _has_faults_of_value(model, machine):
        return None
    nodes = _first_copies(model)
    if len(nodes) > _MAX_SHARE_KEPT * len(model.index.working):
        return None
    blocks = with_real_inputs(task.runtime, model, samples, nodes)
    # As a whole model, it lets levels that give the same graph share one run.
    return blocks and replace(blocks, model=replace(blocks.model, is_whole=True))


def _has_faults_of_value(model: Model, machine: Machine) -> bool:
    """Return True if the machine can overflow or saturate on this model, which depends on each block's values."""
    if machine.name == ARM64:
        return precision.has_halves(model)
    return not model.operators.isdisjoint(QUANTIZED_OPERATORS)


def _first_copies(model: Model) -> set[int]:
    """Return the positions of the first node of each kind, and of its neighbours, which a fusion may need."""
    index = model.index
    constants = walk.constants(model.proto)

    def operand(name: str) -> Hashable:
        tensor = constants.get(name)
        if tensor is None and name in index.constant:  # a weight that is dequantized or transposed first
            return tuple(map(operand, index.reads[index.producer[name]])) if name in index.producer else None
        return tensor and (tuple(tensor.dims), tensor.data_type)

    kinds: dict[int, int] = {}
    for position in index.working:
        node = index.nodes[position]
        attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
        kinds[position] = hash((node.op_type, attributes, *map(operand, node.input)))
    for _ in range(_CONTEXT):
        around = {position: index.neighbours([position]) & kinds.keys() for position in kinds}
        kinds = {
            position: hash((kind, *sorted(kinds[other] for other in around[position])))
            for position, kind in kinds.items()
        }
    first = {kind: position for position, kind in reversed(kinds.items())}
    return index.neighbours(list(first.values())) & kinds.keys()
